"""DDP and FSDP runs match single-device runs."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import flowzoo
from flowzoo import FlowzooError
from tests.support.processes import find_free_port, load_run_state, run_job
from tests.support.runs import TINY, format_overrides, load_weights
from tests.support.sharding import GRADIENT_RECORDER_PLUGIN
from tests.support.short_runs import LAST_CHECKPOINT, SHORT_RUN

pytestmark = pytest.mark.distributed


@pytest.mark.slow
def test_two_torchrun_nodes_resume_and_evaluate_a_single_device_run():
    settings = SHORT_RUN | {"eval": {"n": 64, "every": 20}, "train.decay": 0, "train.warmup": 0}
    uninterrupted = flowzoo.train("moons", settings | {"train.steps": 40})
    flowzoo.train("moons", settings | {"train.steps": 20}, out="run")
    launch = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    command = [
        f"--master-port={find_free_port()}",
        "-m",
        "flowzoo",
        "train",
        "run/recipe.yaml",
        "train.steps=40",
        "--out=run",
    ]
    nodes = [
        subprocess.Popen([*launch, f"--node-rank={rank}", *command], stderr=subprocess.PIPE, text=True)
        for rank in (0, 1)
    ]
    first_stderr, second_stderr = (node.communicate(timeout=200)[1] for node in nodes)
    assert [node.returncode for node in nodes] == [0, 0], first_stderr + second_stderr
    assert "Resuming from step 20" in first_stderr and "Resuming" not in second_stderr
    torch.testing.assert_close(
        load_weights(LAST_CHECKPOINT), load_weights(uninterrupted / "checkpoints/last.ckpt"), atol=1e-4, rtol=0
    )
    assert flowzoo.load("run").metadata.scores == pytest.approx(flowzoo.load(uninterrupted).metadata.scores, abs=1e-3)


@pytest.mark.parametrize("strategy", ["ddp", pytest.param("fsdp", marks=pytest.mark.slow)])
def test_two_rank_gradient_equals_single_rank_gradient(strategy):
    Path("record_gradients.py").write_text(GRADIENT_RECORDER_PLUGIN)
    settings = SHORT_RUN | {"train.steps": 3, "train.optimizer": "adamw", "train.micro_batch": 12}
    arguments = ["train", "quickstart", *format_overrides(settings), "--plugin", "record_gradients.py"]
    run_job(*arguments)
    expected, element_count = torch.load("gradient-0.pt")
    run_job(*arguments, f"trainer.strategy={strategy}", ranks=2)
    actual, local_element_count = torch.load("gradient-1.pt")
    torch.testing.assert_close(actual, expected, atol=1e-6, rtol=1e-4)
    assert local_element_count == element_count if strategy == "ddp" else local_element_count <= element_count / 2


@pytest.mark.slow
def test_fsdp_run_matches_an_unsharded_run_and_resumes_across_strategies():
    settings = TINY | {
        "network.name": "conv",
        "network.norm": "batch-channel",
        "train.optimizer": "adamw",
        "train.decay": 0,
    }
    settings |= {"eval.n": 32, "eval.every": 4, "sample.steps": 2, "train.warmup": 0}
    uninterrupted = flowzoo.train("quickstart", settings | {"train.steps": 12})
    arguments = ["train", "quickstart", *format_overrides(settings), "--out", "run"]
    assert "Warning" not in run_job(*arguments, "train.steps=4", "trainer.strategy=fsdp", ranks=2)
    run_job(*arguments, "train.steps=8")
    run_job(*arguments, "train.steps=12", "trainer.strategy=fsdp", ranks=2)
    torch.testing.assert_close(load_run_state("run")[:3], load_run_state(uninterrupted)[:3], atol=1e-4, rtol=0)
    torch.testing.assert_close(load_weights("run"), load_weights(uninterrupted), atol=1e-4, rtol=0)
    with pytest.raises(FlowzooError, match="optimizer=adamw"):
        flowzoo.train("moons", SHORT_RUN | {"trainer.strategy": "fsdp"})
