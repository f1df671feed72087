"""Flow-matching recipes, trained until they reach a known result."""

import numpy as np
import pytest
import torch

import flowzoo
from tests.support.oracles import build_two_gaussians
from tests.support.runs import TINY

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("path", "prediction"), [("straight", "velocity"), ("cosine", "data")])
def test_learned_velocity_matches_closed_form(path, prediction):
    settings = {"method.path": path, "method.prediction": prediction, "network.width": 64, "network.depth": 2}
    model = flowzoo.load(flowzoo.train("two-gaussians", settings | {"train.steps": 700, "eval": None}), device="cpu")
    exact, codec = build_two_gaussians(path=path), model.space.codec
    # Standardization scales the axes differently, so each axis is compared with a separate 1-D mixture.
    x0, t = torch.randn(4000, 2, generator=torch.Generator().manual_seed(0)), torch.linspace(0, 0.9, 4000)
    x1 = codec.encode(flowzoo.datasets.get("two-gaussians")().splits[1].get_examples(np.arange(4000) % 2000)[0])
    x, expected = model.generator.path.interpolate(x0, x1, t)[0], []
    for axis in range(2):
        mixture = build_two_gaussians(path=path)
        mixture.means.data = ((exact.means.data - torch.tensor(codec.mean)) / torch.tensor(codec.scale))[:, [axis]]
        mixture.std = 0.5 / codec.scale[axis]
        expected.append(mixture(x[:, [axis]], t).detach())
    expected = torch.cat(expected, dim=1)
    assert (model.generator(x, t, {}) - expected).square().mean() < 0.01  # in units of the data's variance


def test_optimal_transport_coupling_straightens_paths():
    def compute_one_step_error(coupling):
        settings = TINY | {"network.width": 32, "train.steps": 200, "train.batch_size": 64, "method.coupling": coupling}
        model = flowzoo.load(flowzoo.train("two-gaussians", settings | {"eval": None}))
        return np.square(model.sample(500, steps=1, solver="euler") - model.sample(500)).mean()

    assert compute_one_step_error("optimal-transport") < 0.3 * compute_one_step_error("independent")


def test_array_samples_keep_units_and_follow_conditions():
    rng = np.random.default_rng(0)
    conditions, sign = rng.uniform(100, 200, (2000, 1)), rng.choice(["up", "down"], 2000)
    x = np.stack([1e6 + conditions[:, 0], np.where(sign == "up", 1e-4, -1e-4), np.full(2000, 0.1)], axis=1)
    settings = TINY | {"network.width": 32, "train.steps": 400, "train.batch_size": 64, "eval.n": 64}
    model = flowzoo.load(flowzoo.train("tensors", settings, data=(x[:, None], sign, conditions)))
    samples = model.sample(200, label="down", condition=np.array([120.0]))
    assert samples.shape == (200, 1, 3) and samples.dtype == np.float64 and (samples[..., 2] == 0.1).all()
    assert np.median(samples[..., 0]) == pytest.approx(1e6 + 120, abs=5)
    assert np.median(samples[..., 1]) == pytest.approx(-1e-4, rel=0.1)


def test_model_that_memorizes_small_dataset_is_not_selected():
    points = np.random.default_rng(0).normal(size=(80, 12))
    settings = {"train.steps": 1200, "train.batch_size": 64, "train.lr": 0.01, "data.holdout": 0.5, "sample.steps": 16}
    run = flowzoo.train("tensors", settings, data=points, network={"width": 64}, eval={"n": 128, "every": 60})

    def compute_median_distance(model):
        return np.median(np.linalg.norm(flowzoo.load(model).sample(200)[:, None] - points, axis=2).min(1))

    assert compute_median_distance(run / "checkpoints/last.ckpt") < 1 and compute_median_distance(run) > 2
    assert "found to copy the training set" in (run / "report.html").read_text()
