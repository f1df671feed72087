"""End-to-end training runs through `flowzoo.train`."""

import csv
import json
import os
import re
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock

import flowzoo
from flowzoo import FlowzooError
from tests.support.faults import inject_before_step, raise_memory_error
from tests.support.oracles import make_smooth_images
from tests.support.runs import TINY, load_weights

SHORT_RUN = TINY | {"train.steps": 30, "train.save_every": 10, "eval": None}


def read_metrics(run):
    return list(csv.DictReader((Path(run) / "metrics.csv").read_text().splitlines()))


def test_run_directory_contains_best_model_and_self_contained_report(digits_run):
    files = {path.relative_to(digits_run).as_posix() for path in digits_run.rglob("*")}
    expected = {"recipe.yaml", "checkpoints/last.ckpt", "checkpoints/step-200.ckpt", "samples/step-100.png"}
    assert files >= expected | {"model/model.safetensors", "model/README.md"}
    evaluated_rows = [row for row in read_metrics(digits_run) if row["fd"]]
    assert [row["step"] for row in evaluated_rows] == ["100", "200"] and all(
        row["precision"] and row["recall"] for row in evaluated_rows
    )
    assert float(evaluated_rows[1]["fd"]) < float(evaluated_rows[0]["fd"])
    assert json.loads((digits_run / "model/config.json").read_text())["step"] == 200
    report = (digits_run / "report.html").read_text()
    assert report.count("data:image/png") >= 5 and not re.search("https?:|<script", report)


def test_earlier_best_model_is_kept_when_training_degrades(monkeypatch):
    inject_before_step(monkeypatch, 20, lambda method: method.generator.net.output.bias.data.add_(50))
    run = flowzoo.train("moons", SHORT_RUN | {"eval": {"n": 64, "every": 20}})
    assert flowzoo.load(run).metadata.step == 20
    torch.testing.assert_close(load_weights(run), load_weights(run / "checkpoints/step-20.ckpt"))


def test_earlier_model_is_kept_only_if_later_kid_exceeds_tolerance(monkeypatch):
    kids = iter([0.010, 0.013, 0.016, 0.030])
    monkeypatch.setattr(
        "flowzoo.evaluation.metrics.scores.compute_pairwise_metrics", lambda *_: {"kid": next(kids), "kid_std": 0.002}
    )
    run = flowzoo.train("moons", SHORT_RUN | {"train.steps": 20, "eval": {"n": 64, "every": 5}})
    assert flowzoo.load(run).metadata.step == 10


@pytest.mark.slow
def test_run_too_short_for_metrics_is_evaluated_after_extension():
    settings = TINY | {"train.batch_size": 256, "sample.steps": 2}
    assert "fd" not in read_metrics(flowzoo.train("moons", settings | {"train.steps": 5}, out="run"))[0]
    assert "fd" in flowzoo.load(flowzoo.train("moons", settings | {"train.steps": 100}, out="run")).metadata.scores


def test_report_of_2d_data_plots_flow_and_escapes_html():
    report = (flowzoo.train("moons", SHORT_RUN, out="<img src=x>") / "report.html").read_text()
    assert 'alt="Trajectories"' in report and 'alt="The field at' in report and "<img src=x>" not in report


def test_crashed_run_resumes_bit_identically(monkeypatch):
    settings = SHORT_RUN | {"network.dropout": 0.1, "eval": {"n": 64, "every": 10}, "sample.steps": 2}
    uninterrupted = flowzoo.train("quickstart", settings)
    with monkeypatch.context() as patch:
        inject_before_step(patch, 17, raise_memory_error)
        with pytest.raises(MemoryError):
            flowzoo.train("quickstart", settings, out="resumed")
    assert flowzoo.load("resumed/checkpoints/last.ckpt").metadata.step == 10
    flowzoo.train("quickstart", settings, out="resumed")
    for part in ("model", "checkpoints/last.ckpt"):
        torch.testing.assert_close(load_weights(f"resumed/{part}"), load_weights(uninterrupted / part), atol=0, rtol=0)
    actual, expected = ([row | {"seconds": 0} for row in read_metrics(run)] for run in ("resumed", uninterrupted))
    assert actual == expected


def test_sigterm_saves_checkpoint_and_run_resumes_bit_identically(monkeypatch):
    with monkeypatch.context() as patch:
        inject_before_step(patch, 13, lambda _: os.kill(os.getpid(), signal.SIGTERM))
        with pytest.raises(SystemExit) as stop:
            flowzoo.train("quickstart", SHORT_RUN, out="resumed")
    assert stop.value.code == 143 and flowzoo.load("resumed").metadata.step == 14
    resumed = flowzoo.train("quickstart", SHORT_RUN, out="resumed")
    uninterrupted = flowzoo.train("quickstart", SHORT_RUN)
    torch.testing.assert_close(load_weights(resumed), load_weights(uninterrupted), atol=0, rtol=0)


def test_evaluation_and_micro_batches_do_not_change_weights():
    def train_weights(overrides):
        return load_weights(flowzoo.train("quickstart", SHORT_RUN | overrides) / "checkpoints/last.ckpt")

    baseline = train_weights({})
    torch.testing.assert_close(train_weights({"eval": {"n": 64, "every": 7}}), baseline, atol=0, rtol=0)
    torch.testing.assert_close(train_weights({"train.micro_batch": 5}), baseline, atol=1e-4, rtol=0)
    assert not train_weights({"seed": 1})["net.input.weight"].equal(baseline["net.input.weight"])


def test_larger_budget_resumes_and_other_changes_are_rejected(capsys):
    np.save("x.npy", np.arange(100.0))
    settings = SHORT_RUN | {"data.path": "x.npy", "trainer.log_every_n_steps": 1, "train.keep": 2}
    flowzoo.train("tensors", settings, out="run")
    flowzoo.train("run/recipe.yaml", out="run")
    assert "already finished" in capsys.readouterr().err
    for key, value in [("train.lr", 0.1), ("train.steps", 20), ("seed", 1)]:
        with pytest.raises(FlowzooError, match=f"{key}: was"):
            flowzoo.train("tensors", settings | {key: value}, out="run")
    flowzoo.train("tensors", settings | {"train.steps": 100}, out="run")
    lrs = [float(row["lr"]) for row in read_metrics("run")]
    assert len(lrs) == 100 and lrs[30] < lrs[32] < lrs[40] == 3e-3 > 10 * lrs[-1]
    assert {path.name for path in Path("run/checkpoints").iterdir()} == {"last.ckpt", "step-90.ckpt", "step-100.ckpt"}
    np.save("x.npy", np.arange(1.0, 101.0))
    with pytest.raises(FlowzooError, match="data has changed"):
        flowzoo.train("tensors", settings | {"train.steps": 200}, out="run")


def test_time_budget_ends_the_run():
    run = flowzoo.train("moons", TINY | {"train.minutes": 0.02, "eval": None})
    progress = torch.load(run / "checkpoints/last.ckpt")["flowzoo"]["clock"]
    assert progress["seconds_before"] < 1.2 <= progress["seconds"]  # The last step crossed the limit.


def test_non_finite_loss_stops_run_and_keeps_last_finite_checkpoint(monkeypatch):
    inject_before_step(monkeypatch, 14, lambda method: method.generator.net.input.bias.data.fill_(torch.nan))
    with pytest.raises(FlowzooError, match="non-finite"):
        flowzoo.train("moons", SHORT_RUN, out="run")
    model = flowzoo.load("run/checkpoints/last.ckpt")
    assert model.metadata.step == 10 and np.isfinite(model.sample(8)).all()


def test_locked_or_non_empty_directory_is_rejected(digits_run):
    shutil.copytree(digits_run, "occupied", ignore=shutil.ignore_patterns("*.ckpt"))
    with pytest.raises(FlowzooError, match="not empty"):
        flowzoo.train("moons", SHORT_RUN, out="occupied")
    with FileLock("busy/.lock"), pytest.raises(FlowzooError, match="Another run"):
        flowzoo.train("moons", SHORT_RUN, out="busy")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"network.widht": 8}, "Did you mean 'network.width'"),
        ({"network.width": 0}, "network.width"),
        ({"method.pth": "cosine"}, "Did you mean 'method.path'"),
        ({"method.path": "curved"}, "no path named 'curved'"),
        ({"trainer.device": 2}, "Did you mean 'trainer.devices'"),
        ({"trainer.max_steps": 2}, "Use train.steps"),
        ({"eval": {}}, "weights of 'resnet18.a1_in1k' cannot be"),
        ({"eval": {"features": "inception", "weights": "gone.pth"}}, "gone.pth does not exist"),
        ({"eval": {"features": "resnet1"}}, "no features named"),
        ({"sample.guidance": 2}, "Guidance needs"),
    ],
)
def test_invalid_recipe_fails_before_run_directory_is_created(overrides, message, monkeypatch):
    def raise_offline_error(*_, **__):
        raise OSError("no route")

    monkeypatch.setattr("timm.create_model", raise_offline_error)
    with pytest.raises(FlowzooError, match=message):
        flowzoo.train("images", SHORT_RUN | overrides, data=make_smooth_images(40, (16, 16), 0))
    assert not Path("runs").exists()


@pytest.mark.parametrize("network", [{"name": "conv"}, {"name": "transformer"}, {"name": "unet", "widths": [8, 8]}])
def test_image_network_trains_in_mixed_precision_on_fewer_images_than_batch_size(network):
    settings = {"network": network, "train.steps": 3, "train.batch_size": 6, "sample.steps": 1, "eval": None}
    images = make_smooth_images(4, (6, 10), 0)
    run = flowzoo.train("images", settings | {"trainer.precision": "bf16-mixed"}, data=images)
    assert flowzoo.load(run).sample(2).shape == (2, 6, 10, 3)
    float32_run = flowzoo.train("images", settings | {"trainer.precision": "32"}, data=images)
    assert float(read_metrics(run)[-1]["loss"]) == pytest.approx(float(read_metrics(float32_run)[-1]["loss"]), rel=0.05)


def test_init_loads_model_weights(digits_run):
    run = flowzoo.train("quickstart", {"train.steps": 1, "train.lr": 1e-9, "eval": None}, init=digits_run)
    torch.testing.assert_close(load_weights(run), load_weights(digits_run))
    with pytest.raises(FlowzooError, match="path is straight"):
        flowzoo.train("quickstart", {"method.path": "cosine"}, init=digits_run)
