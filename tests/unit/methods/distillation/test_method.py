"""Distillation runs: phases, resuming, initialization and data requirements."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import flowzoo
from flowzoo import FlowzooError
from flowzoo.config.loading import load_recipe
from flowzoo.models.checkpoint import read_checkpoint
from flowzoo.runs.build import build_training_run
from tests.support.faults import inject_before_step, raise_memory_error
from tests.support.lightning_trainer import build_teacher, build_trainer
from tests.support.oracles import make_smooth_images
from tests.support.runs import TINY, load_weights

SHORT_RUN = {"train.steps": 12, "train.batch_size": 16, "method.teacher_steps": 4, "eval": None}


@pytest.fixture(scope="module")
def toy_teacher(tmp_path_factory):
    settings = TINY | {"train.steps": 10, "eval": None}
    return flowzoo.train("two-gaussians", settings, out=tmp_path_factory.mktemp("runs") / "toy")


@pytest.fixture(scope="module")
def unlabeled_teacher(tmp_path_factory):
    settings = TINY | {"network.name": "mlp", "train.steps": 10, "eval": None}
    output_directory = tmp_path_factory.mktemp("runs") / "images"
    return flowzoo.train("images", settings, data=make_smooth_images(64, (6, 18), 0), out=output_directory)


def test_reflowed_teacher_is_distilled_by_regression_only(toy_teacher, capsys):
    run = flowzoo.train("reflow", SHORT_RUN, teacher=toy_teacher)
    header = (flowzoo.train("distill", SHORT_RUN, teacher=run) / "metrics.csv").read_text().splitlines()[0]
    assert "regression alone" in capsys.readouterr().err and "regression_loss" in header and "fake_loss" not in header


def test_each_update_changes_only_its_network(toy_teacher, monkeypatch):
    update, updated_networks = flowzoo.Distillation.update, []

    def record_updates(self, *arguments, **options):
        networks = {"generator": self.generator, "fake": self.fake, "teacher": self.teacher.field}
        before = {name: nn.utils.parameters_to_vector(network.parameters()) for name, network in networks.items()}
        update(self, *arguments, **options)
        updated_networks.append(
            [
                n
                for n, network in networks.items()
                if not nn.utils.parameters_to_vector(network.parameters()).equal(before[n])
            ]
        )

    monkeypatch.setattr(flowzoo.Distillation, "update", record_updates)
    settings = SHORT_RUN | {"train.steps": 3, "method.objective": "uid", "method.warm_start": 0, "method.fake_steps": 2}
    run = flowzoo.train("distill", settings, teacher=toy_teacher)
    assert updated_networks == [["fake"], ["fake"], ["generator"]] * 3
    checkpoint = read_checkpoint(run / "checkpoints/step-3.ckpt")
    assert checkpoint["global_step"] == 3 and {key.split(".")[0] for key in checkpoint["state_dict"]} == {
        "generator",
        "fake",
    }
    assert set(load_weights(run)) == set(load_weights(toy_teacher))


def test_budget_and_batch_size_default_to_teacher_values(digits_run):
    def resolve_budget(minutes, **overrides):
        model = flowzoo.load(digits_run)
        model.metadata.minutes, model.metadata.batch_size = minutes, 48
        flowzoo.save(model, model_directory := f"teacher-{minutes}")
        train = build_training_run(
            load_recipe("distill", {"teacher": model_directory, "eval": None, "train": overrides})
        ).recipe.train
        return train.steps, train.minutes, train.batch_size

    assert [resolve_budget(30), resolve_budget(0.1)] == [(None, 57, 48), (None, 2, 48)]
    assert resolve_budget(5, steps=7, batch_size=8) == (7, None, 8)


@pytest.mark.parametrize("crash_step", [4, 10], ids=["warm-start", "distribution-matching"])
def test_distillation_resumes_exactly(digits_run, monkeypatch, crash_step):
    settings = SHORT_RUN | {
        "method.warm_start": 0.5,
        "method.reuse": 2,
        "train.save_every": 3,
        "method.objective": "realuid",
    }
    with monkeypatch.context() as patch:
        inject_before_step(patch, crash_step, raise_memory_error)
        with pytest.raises(MemoryError):
            flowzoo.train("distill", settings, teacher=digits_run, out="resumed")
    resumed, uninterrupted = (
        flowzoo.train("distill", settings, teacher=digits_run, out=out) for out in ("resumed", "uninterrupted")
    )
    torch.testing.assert_close(load_weights(resumed), load_weights(uninterrupted), atol=0, rtol=0)


def test_larger_budget_extends_warm_start(digits_run):
    for steps in (4, 40):
        run = flowzoo.train("distill", SHORT_RUN | {"train.steps": steps}, teacher=digits_run, out="run")
    history = read_checkpoint(run / "checkpoints/last.ckpt")["flowzoo"]["history"]
    assert max(row["step"] for row in history if "regression_loss" in row) == 30  # 75% of 40


@pytest.mark.slow
def test_report_compares_teacher_with_one_nfe_student(digits_run):
    settings = SHORT_RUN | {"eval": {"n": 64}, "method.guidance": 1.5, "trainer.precision": "bf16-mixed"}
    run = flowzoo.train("distill", settings, teacher=digits_run)
    report = (run / "report.html").read_text()
    assert "Teacher, 100 Euler steps" in report and "Quality against" in report
    teacher, generator = flowzoo.evaluate(digits_run, run, n=64, steps=5)
    assert (teacher["protocol"]["nfe"], generator["protocol"]["nfe"]) == (5, 1)
    assert generator["protocol"]["guidance"] == 1.5 and "multistep" not in report.split("Recipe")[0]
    assert flowzoo.load(run).labels == flowzoo.load(digits_run).labels
    with pytest.raises(FlowzooError, match="has no steps"):
        flowzoo.load(run).sample(1, steps=4)
    with pytest.raises(FlowzooError, match="must be a flow"):
        flowzoo.train("distill", teacher=run)


def test_second_stage_initializes_generator_from_init_and_fake_field_from_teacher(digits_run):
    first = flowzoo.train("distill", SHORT_RUN, teacher=digits_run)
    frozen_settings = {
        "train.steps": 1,
        "train.batch_size": 8,
        "train.lr": 1e-12,
        "method.fake_lr": 1e-12,
        "eval": None,
    }
    second = flowzoo.train(
        "distill-cifar10-stage2",
        frozen_settings | {"data.flip": False, "data.labels": True},
        teacher=digits_run,
        init=first,
    )
    torch.testing.assert_close(load_weights(second), load_weights(first))
    fake = read_checkpoint(second / "checkpoints/last.ckpt")["state_dict"]["fake.net.input.weight"]
    torch.testing.assert_close(fake, load_weights(digits_run)["net.input.weight"])


def test_only_evaluation_and_realuid_require_data():
    np.savez("deleted.npz", np.random.default_rng(0).normal(size=(50, 2)))
    teacher = flowzoo.train("tensors", TINY | {"train.steps": 2, "eval": None}, data="deleted.npz")
    Path("deleted.npz").unlink()
    assert flowzoo.load(flowzoo.train("distill", SHORT_RUN, teacher=teacher)).sample(3).shape == (3, 2)
    for overrides, message in [({"eval": {}}, "eval=null"), ({"method.objective": "realuid"}, "deleted.npz")]:
        with pytest.raises(FlowzooError, match=message):
            flowzoo.train("distill", SHORT_RUN | overrides, teacher=teacher)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (make_smooth_images(40, (8, 8), 0), r"shape is \(8, 8, 3\)"),
        (make_smooth_images(40, (9, 9), 0)[..., :1], r"shape is \(9, 9, 1\)"),
        (make_smooth_images(40, (8, 8), 0)[..., :1], "the data has none"),
        ((make_smooth_images(40, (8, 8), 0)[..., :1], np.arange(40)), "labels 10, .* are not among"),
        (np.zeros((40, 64)), "its kind is"),
    ],
)
def test_data_incompatible_with_teacher_is_rejected(digits_run, data, message):
    with pytest.raises(FlowzooError, match=message):
        flowzoo.train("distill", SHORT_RUN, teacher=digits_run, data=data)
    assert not Path("runs").exists()


@pytest.mark.slow
def test_routed_generator_resumes_exactly_and_initializes_second_stage(unlabeled_teacher, monkeypatch):
    settings = SHORT_RUN | {"method.modes": 4, "train.save_every": 4, "teacher": unlabeled_teacher}
    with monkeypatch.context() as patch:
        inject_before_step(patch, 10, raise_memory_error)
        with pytest.raises(MemoryError):
            flowzoo.train("distill", settings, out="resumed")
    resumed, uninterrupted = (flowzoo.train("distill", settings, out=out) for out in ("resumed", "uninterrupted"))
    torch.testing.assert_close(load_weights(resumed), load_weights(uninterrupted), atol=0, rtol=0)
    second = flowzoo.train(
        "distill", settings | {"method.warm_start": 0, "train.lr": 1e-12, "seed": 1}, init=uninterrupted
    )
    torch.testing.assert_close(load_weights(second), load_weights(uninterrupted))
    with pytest.raises(FlowzooError, match="modes is 4"):
        flowzoo.train("distill", settings | {"method.modes": 0}, init=uninterrupted)


def test_non_finite_teacher_is_reported():
    teacher = build_teacher()
    nn.init.constant_(teacher.generator.net.layers[-1].bias, torch.inf)
    with pytest.raises(FlowzooError, match="teacher's samples are non-finite"):
        build_trainer(max_steps=1).fit(flowzoo.Distillation(teacher), flowzoo.StepData(4))
