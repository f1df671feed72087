"""Sweeps, and soups of their runs."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import flowzoo
from flowzoo import FlowzooError
from flowzoo.tools.sweep import expand_sweep
from tests.support.runs import load_weights

SHORT = {"train.steps": 20, "eval": None}


@pytest.fixture(scope="module")
def sweep(digits_run, tmp_path_factory):
    directory = tmp_path_factory.mktemp("sweep")
    np.savez(directory / "x.npz", 255 - flowzoo.datasets.get("digits")().train_dataset.values[:400])
    settings = SHORT | {"data.path": directory / "x.npz", "sweep": {"train.lr": [1e-5, 3e-3], "seed": [0, 1]}}
    return flowzoo.train("finetune", settings, init=digits_run, out=directory / "runs"), settings


def list_ranked_runs(directory):
    return [directory / row["run"] for row in json.loads((directory / "sweep.json").read_text())["runs"]]


def test_sweep_ranks_runs_and_skips_finished_runs(sweep, digits_run, capsys):
    directory, settings = sweep
    assert [run.name.split(",")[0] for run in list_ranked_runs(directory)] == ["train.lr=0.003"] * 2 + [
        "train.lr=1e-05"
    ] * 2
    flowzoo.train("finetune", settings, init=digits_run, out=directory)
    assert capsys.readouterr().err.count("already finished") == 4 and (directory / "report.html").exists()


def test_sweep_continues_after_divergence_and_validates_all_recipes_first(cli):
    arguments = ["train", "moons", "train.steps=5", "network.width=8", "eval=null"]
    assert cli(*arguments, "sweep.train.lr=[1e30, 1e-3]", "--out", "a")[0] == 0
    assert json.loads(Path("a/sweep.json").read_text())["diverged"] == ["train.lr=1e+30"]
    status, _, error = cli(*arguments, "sweep={train.lr: [1e-3, -1]}", "--out", "b")
    assert status == 1 and "train.lr" in error and not Path("b").exists()


def test_sweep_sanitizes_directory_names():
    names = list(expand_sweep({"data": {"path": ["../a b", "../a/b"]}}))
    assert len(names) == 2 and not any("/" in name for name in names)


def test_soup_uniform_equals_the_mean_and_reports_correct_angles(sweep, digits_run):
    runs = list_ranked_runs(sweep[0])
    result = flowzoo.soup(sweep[0], out="soup", method="uniform")
    states = [load_weights(run) for run in runs]
    torch.testing.assert_close(
        load_weights("soup"), {name: sum(state[name] for state in states) / 4 for name in states[0]}
    )
    base_state = load_weights(flowzoo.train(runs[0] / "recipe.yaml", {"train.lr": 1e-20, "train.steps": 1}))
    first, second = (
        np.concatenate([(state[name] - base_state[name]).flatten() for name in base_state]) for state in states[:2]
    )
    expected = np.degrees(np.arccos(first @ second / np.linalg.norm(first) / np.linalg.norm(second)))
    assert result["angles"][0][1] == pytest.approx(expected, abs=0.1)


def test_soup_greedy_and_learned_exclude_poor_ingredients(sweep, cli):
    greedy, learned = (flowzoo.soup(sweep[0], out=name, method=name) for name in ("greedy", "learned"))
    assert greedy["score"] <= min(ingredient["score"] for ingredient in greedy["ingredients"])
    for result in (greedy, learned):
        assert sum(ingredient["share"] for ingredient in result["ingredients"][2:]) < 0.1
    status, output, _ = cli("soup", sweep[0], "--out", "by-samples", "-n", 64)
    assert status == 0 and "KID" in output and output.count("°") == 12
    assert flowzoo.load("by-samples").sample(2).shape == (2, 8, 8, 1)


def test_soup_rejects_incompatible_models(sweep, digits_run):
    first, second = list_ranked_runs(sweep[0])[:2]
    other_base = flowzoo.train(first / "recipe.yaml", {"train.steps": 1}, init=second)
    labeled = flowzoo.train("finetune", SHORT | {"train.steps": 1}, init=digits_run)
    for other, message in [
        (digits_run, "not fine-tuned"),
        (other_base, "differ in their base model"),
        (labeled, "labels"),
    ]:
        with pytest.raises(FlowzooError, match=message):
            flowzoo.soup(first, other, out="soup")
    with pytest.raises(FlowzooError, match="exists"):
        flowzoo.soup(first, second, out=first)
    assert not Path("soup").exists()


@pytest.mark.slow
def test_sweep_over_labels_is_ranked_and_soup_rejects_changed_data(digits_run):
    digits = flowzoo.datasets.get("digits")().train_dataset
    np.savez("x.npz", digits.values[:400], digits.labels[:400])
    sweep = {"data.labels": [False, True], "seed": [0, 1]}
    directory = flowzoo.train("finetune", SHORT | {"train.steps": 1}, init=digits_run, data="x.npz", sweep=sweep)
    assert json.loads((directory / "sweep.json").read_text())["criterion"] == "kid"
    np.savez("x.npz", digits.values[:420], digits.labels[:420])
    with pytest.raises(FlowzooError, match="data has changed"):
        flowzoo.soup(*directory.glob("data.labels=True*"), out="soup")
