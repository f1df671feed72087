"""Methods, paths and couplings that a plugin defines with public imports only."""

from pathlib import Path

import numpy as np
import pytest
import torch
from pandas import read_csv

import flowzoo
from flowzoo.utils.registry import load_plugin
from tests.support.lightning_trainer import PointNet, build_loader, build_trainer
from tests.support.runs import TINY, load_weights

PLUGIN = """
import torch
import flowzoo

def compute_flow_loss(field, x0, x1, t):
    return (field(torch.lerp(x0, x1, t[:, None]), t, {}) - (x1 - x0)).square().mean(1)

@flowzoo.training_methods.register("test-automatic")
class Automatic(flowzoo.Method):
    def compute_loss(self, batch, rng):
        x0, t = rng.sample_normal(batch.x.shape[1:]), self.draw_times(rng)
        self.log("time_mean", t.mean())
        return compute_flow_loss(self.generator, x0, batch.x, t)

@flowzoo.training_methods.register("test-manual")
class Manual(flowzoo.Method):
    def train_on(self, batch, draws):
        x0, t = draws.sample_normal(batch.x.shape[1:]), self.draw_times(draws)
        self.log("time_mean", t.mean())
        self.update(lambda *inputs: compute_flow_loss(self.generator, *inputs), batch, x0, batch.x, t)

@flowzoo.training_methods.register("test-early-times")
class EarlyTimes(flowzoo.FlowMatching):
    def draw_times(self, draws):
        t = super().draw_times(draws) ** 2
        self.log("time_mean", t.mean())
        return t

@flowzoo.couplings.register("test-scaled")
class ScaledCoupling(flowzoo.Coupling):
    def __init__(self, scale: float = 1.0):
        self.scale = scale

    def __call__(self, x0, x1, condition):
        return self.scale * x1

@flowzoo.paths.register("test-double-speed")
class DoubleSpeedPath(flowzoo.Path):
    def compute_coefficients(self, t):
        return 1 - t, t, -2.0, 2.0
"""
SETTINGS = TINY | {"train.steps": 6, "train.optimizer": "adamw", "eval": None}


@pytest.fixture(autouse=True)
def register_plugin(temporary_working_directory, monkeypatch):
    for registry in (flowzoo.training_methods, flowzoo.couplings, flowzoo.paths):
        for name in registry.list_names():
            registry.get(name)
        monkeypatch.setattr(registry, "_entries", dict(registry._entries))
    Path("plugin.py").write_text(PLUGIN)
    load_plugin(Path("plugin.py"))


@pytest.mark.parametrize("name", ["test-automatic", "test-manual"])
def test_method_subclass_in_recipe_matches_flow_matching(name):
    run = flowzoo.train("moons", SETTINGS | {"method": {"name": name}})
    expected = flowzoo.train("moons", SETTINGS | {"method.prediction": "velocity", "method.times": "uniform"})
    torch.testing.assert_close(load_weights(run), load_weights(expected), atol=1e-5, rtol=0)
    np.testing.assert_allclose(
        flowzoo.load(run).sample(4, steps=4), flowzoo.load(expected).sample(4, steps=4), atol=1e-3
    )
    assert read_csv(run / "metrics.csv").time_mean.mean() == pytest.approx(1 / 2, abs=0.01)


@pytest.mark.parametrize("name", ["test-automatic", "test-manual"])
def test_method_subclass_in_own_trainer_matches_flow_matching(name):
    actual, expected = flowzoo.training_methods.get(name)(PointNet()), flowzoo.FlowMatching(PointNet())
    for method in (actual, expected):
        build_trainer(max_steps=6).fit(method, build_loader())
    np.testing.assert_allclose(actual.sampler().sample(4), expected.sampler().sample(4), atol=1e-4)


def test_draw_times_override_changes_the_time_distribution():
    run = flowzoo.train("moons", SETTINGS | {"method.name": "test-early-times", "method.times": "uniform"})
    assert read_csv(run / "metrics.csv").time_mean.mean() == pytest.approx(1 / 3, abs=0.01)  # E[u²]


def test_plugin_path_and_coupling_are_recipe_values():
    settings = {"method.path": "test-double-speed", "method.coupling": {"name": "test-scaled", "scale": -1}}
    settings |= {"method.prediction": "velocity", "train.lr": 1e-12, "data.holdout": 0}
    run = flowzoo.train("moons", SETTINGS | settings)
    # The network starts at zero and the data has unit variance, so the loss is E[(2·(x1 − (−x1)))²].
    assert read_csv(run / "metrics.csv").loss.mean() == pytest.approx(16, rel=0.15)
    assert flowzoo.load(run).generator.path_spec == "test-double-speed"
