"""Distillation, reflow and MeanFlow reach the data distribution."""

import numpy as np
import pytest

import flowzoo
from flowzoo import FlowzooError
from tests.support.runs import TINY

pytestmark = pytest.mark.slow
SHORT_RUN = {"train.steps": 12, "train.batch_size": 16, "method.teacher_steps": 4, "eval": None}


@pytest.fixture(scope="module")
def toy_teacher(tmp_path_factory):
    settings = {"network.width": 48, "network.depth": 2, "train.steps": 500, "eval": None}
    return flowzoo.train("two-gaussians", settings, out=tmp_path_factory.mktemp("runs") / "toy")


def assert_recovers_both_modes(run):
    x = flowzoo.load(run).sample(4000)
    right = x[:, 0] > 0
    assert right.mean() == pytest.approx(0.7, abs=0.04) and (np.abs(x[:, 0]) < 0.7).mean() < 0.08
    for mode, center in ((x[right], 2), (x[~right], -2)):
        np.testing.assert_allclose(mode.mean(0), [center, 0], atol=0.25)
        np.testing.assert_allclose(mode.std(0), 0.5, atol=0.2)


@pytest.mark.parametrize("objective", ["uid", "realuid", "sid", "dmd"])
def test_objective_recovers_both_modes_without_warm_start(toy_teacher, objective):
    settings = {"method.objective": objective, "method.warm_start": 0, "train.steps": 350, "train.batch_size": 128}
    settings |= {"train.lr": 1e-3, "method.fake_lr": 5e-3, "method.fake_steps": 3, "method.times": "uniform"}
    assert_recovers_both_modes(flowzoo.train("distill", settings, teacher=toy_teacher, eval=None))


@pytest.mark.parametrize("overrides", [{}, {"method.latent": 5}, {"method.objective": "realuid"}], ids=str)
def test_default_distillation_recovers_both_modes(toy_teacher, overrides):
    settings = {"train.steps": 400, "train.batch_size": 128, "eval": None}
    assert_recovers_both_modes(flowzoo.train("distill", settings | overrides, teacher=toy_teacher))


def test_mean_flow_recovers_both_modes_in_one_step():
    settings = {"data.name": "two-gaussians", "network": {"name": "mlp", "width": 64, "depth": 2}, "eval": None}
    assert_recovers_both_modes(flowzoo.train("meanflow", settings | {"train.steps": 1500, "train.batch_size": 256}))


def test_reflow_reduces_one_step_error(toy_teacher):
    run = flowzoo.train("reflow", {"train.steps": 300, "train.batch_size": 128, "eval": None}, teacher=toy_teacher)
    teacher = flowzoo.load(toy_teacher)
    errors = [
        np.square(m.sample(500, solver="euler", steps=1) - teacher.sample(500)) for m in (flowzoo.load(run), teacher)
    ]
    assert errors[0].mean() < 0.1 * errors[1].mean()


def test_continuous_conditions_are_distilled():
    target = np.random.default_rng(0).uniform(0, 10, (500, 1))
    teacher = flowzoo.train("tensors", TINY | {"train.steps": 600, "eval": None}, data=(target * [1, -1], target))
    model = flowzoo.load(flowzoo.train("distill", SHORT_RUN | {"train.steps": 120}, teacher=teacher))
    np.testing.assert_allclose(model.sample(100, condition=np.array([8.0])).mean(0), [8, -8], atol=1)
    with pytest.raises(FlowzooError, match="needs a condition"):
        model.sample(1)


@pytest.fixture(scope="module")
def unlabeled_teacher(tmp_path_factory):
    """Train on images with a bright left half, or with probability 0.3 a bright right half."""
    random, side = np.random.default_rng(0), np.arange(18) < 9
    images = np.where(side ^ (random.random((600, 1, 1)) < 0.3), 200, 50) + random.integers(-9, 9, (600, 6, 18))
    settings = {"network": {"name": "mlp", "width": 64, "depth": 1}, "train.steps": 300, "eval": None}
    out = tmp_path_factory.mktemp("runs") / "halves"
    return flowzoo.train("images", settings, data=images.astype(np.uint8)[..., None], out=out)


def test_router_prevents_interpolation_between_modes(unlabeled_teacher):
    def compute_contrast(run):
        images = flowzoo.load(run).sample(2000).astype(float)
        return images[:, :, :9].mean((1, 2, 3)) - images[:, :, 9:].mean((1, 2, 3))

    settings = {"train.steps": 400, "method.warm_start": 1, "eval": None}
    routed, baseline = (
        compute_contrast(flowzoo.train("distill", settings | {"method.modes": modes}, teacher=unlabeled_teacher))
        for modes in (2, 0)
    )
    assert (np.abs(routed) < 100).mean() < 0.01 and (np.abs(baseline) < 100).mean() > 0.03
    assert (routed > 0).mean() == pytest.approx((compute_contrast(unlabeled_teacher) > 0).mean(), abs=0.04)
