"""A run that receives SIGKILL resumes to the state of an uninterrupted run."""

from pathlib import Path

import pytest
import torch

from tests.support.processes import kill_repeatedly, load_run_state, run_job
from tests.support.runs import TINY, format_overrides
from tests.support.tables import make_people_table


@pytest.mark.parametrize(
    ("recipe", "ranks"),
    [
        pytest.param("quickstart", 2, marks=[pytest.mark.slow, pytest.mark.distributed]),
        ("distill", 1),
        pytest.param("itgan", 1, marks=pytest.mark.slow),
    ],
)
def test_killed_run_resumes_bit_identically(recipe, ranks, digits_run):
    make_people_table(200).to_csv("people.csv", index=False)
    settings = {
        "quickstart": TINY | {"network.dropout": 0.1, "eval.n": 32, "eval.every": 60, "train.steps": 120},
        "distill": {"teacher": digits_run, "method.warm_start": 0.2, "train.steps": 120, "eval": None},
        "itgan": {"data.path": "people.csv", "train.steps": 60, "train.batch_size": 16, "eval": None},
    }[recipe]
    arguments = ["train", recipe, *format_overrides(settings), "train.save_every=7", "trainer.accelerator=cpu"]
    run_job(*arguments, "--out", "uninterrupted", ranks=ranks)
    assert kill_repeatedly(arguments, "resumed", ranks, kills=2)[0] == 2
    torch.testing.assert_close(load_run_state("resumed"), load_run_state("uninterrupted"), atol=0, rtol=0)
    assert not list(Path("resumed").rglob(".partial*"))
