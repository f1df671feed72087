"""How the memorization check changes the model that a run keeps."""

import csv
from dataclasses import replace

import numpy as np
import pytest
import torch

import flowzoo
from flowzoo.evaluation.memorization_check import MemorizationCheck
from flowzoo.generators.velocity_field import VelocityField
from flowzoo.models.checkpoint import read_selected_model
from tests.support.runs import TINY

VALUES = np.random.default_rng(0).normal(size=(20, 8))


def train_tiny_model(overrides):
    defaults = TINY | {"train.steps": 40, "train.batch_size": 64, "sample.steps": 1, "sample.solver": "euler"}
    return flowzoo.train("tensors", defaults | overrides, data=VALUES)


def patch_generator_to_copy(monkeypatch):
    encoded = flowzoo.TensorData(VALUES).encoded_examples
    monkeypatch.setattr(
        VelocityField, "generate", lambda self, noise, *_: encoded[torch.arange(len(noise)) % len(encoded)]
    )


@pytest.mark.parametrize("evaluation", [{"eval.every": 40}, {"eval": None}])
@pytest.mark.parametrize(("first_copying_check", "expected_step"), [(3, 32), (0, 40)])
def test_run_keeps_last_model_without_copies(monkeypatch, capsys, evaluation, first_copying_check, expected_step):
    def check_samples(self, samples, ranks):
        fractions.append(0.9 if len(fractions) >= first_copying_check else 0.0)
        result = original_check(self, samples, ranks)
        return replace(result, scores=result.scores | {"near_copies": fractions[-1]})

    fractions, original_check = [], MemorizationCheck.check_samples
    monkeypatch.setattr(MemorizationCheck, "check_samples", check_samples)
    run = train_tiny_model(evaluation | {"data.holdout": 0})
    with (run / "metrics.csv").open() as file:
        assert [int(row["step"]) for row in csv.DictReader(file) if row["near_copies"]] == [8, 16, 32, 40]
    assert flowzoo.load(run).metadata.step == expected_step
    assert "90% of the samples are near copies" in capsys.readouterr().err


def test_resumed_run_without_evaluation_restores_fallback_model(monkeypatch):
    run = train_tiny_model({"eval": None})
    assert flowzoo.load(run).metadata.step == 40
    assert "CopyCheckCallback" in torch.load(run / "checkpoints/last.ckpt", weights_only=True)["callbacks"]
    patch_generator_to_copy(monkeypatch)
    flowzoo.train(run / "recipe.yaml", {"train.steps": 42}, out=run)
    assert flowzoo.load(run).metadata.step == read_selected_model(run / "checkpoints/last.ckpt")["step"] == 32


def test_run_without_evaluation_reports_copies(monkeypatch, capsys):
    patch_generator_to_copy(monkeypatch)
    run = train_tiny_model({"eval": None, "train.steps": 2})
    assert "100% of the samples are near copies" in capsys.readouterr().err
    assert "100.0%" in (run / "report.html").read_text()


def test_soup_reports_copies(monkeypatch, capsys):
    base_run = train_tiny_model({"eval": None, "train.steps": 1})
    overrides = {"eval": None, "train.steps": 1, "train.batch_size": 8}
    runs = [flowzoo.train("finetune", overrides | {"seed": seed}, init=base_run, data=VALUES) for seed in (0, 1)]
    patch_generator_to_copy(monkeypatch)
    capsys.readouterr()
    flowzoo.soup(*runs, out="soup", method="uniform")
    assert "100% of the samples are near copies" in capsys.readouterr().err
