"""IT-GAN learns a table."""

from pathlib import Path

import pandas as pd
import pytest
import torch

import flowzoo
from tests.support.runs import load_weights
from tests.support.tables import make_people_table

pytestmark = pytest.mark.slow
REAL_ROWS = make_people_table()[["city", "age", "base", "claims", "member", "name"]]
SMALL = {"network.size": 16, "method.widths": [64, 32], "method.critic_widths": [32, 32], "train.batch_size": 128}


def test_itgan_converges_keeps_best_model_and_resumes_exactly():
    def run_training():
        settings = {
            "train.steps": 400,
            "train.save_every": 350,
            "eval.every": 100,
            "eval.n": 500,
            "data.target": "member",
        }
        return flowzoo.train("itgan", SMALL | settings | {"trainer.accelerator": "cpu"}, data=REAL_ROWS, out="run")

    model, evaluations = flowzoo.load(run_training()), pd.read_csv("run/metrics.csv").dropna(subset="utility")
    assert model.metadata.step == evaluations.step[evaluations.utility.idxmax()] and evaluations.utility.max() > 0.75
    rows = model.sample(300, where={"member": True})
    assert rows.dtypes.equals(REAL_ROWS.dtypes) and len(rows) == 300 and rows.member.all()
    uninterrupted = load_weights("run/checkpoints/last.ckpt")
    Path("run/checkpoints/step-350.ckpt").replace("run/checkpoints/last.ckpt")
    torch.testing.assert_close(load_weights(run_training() / "checkpoints/last.ckpt"), uninterrupted, atol=0, rtol=0)
