"""Plugin solvers, paths, couplings, codecs and generators in recipes, on the command line and in stored models."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import flowzoo
from flowzoo import FlowzooError
from tests.support.runs import format_overrides

PLUGIN = Path(__file__).parents[1] / "support/plugins/components.py"
ENTRIES = {
    "solvers": "ralston",
    "paths": "power",
    "couplings": "identity",
    "codec_types": "log",
    "generator_types": "gaussian",
    "datasets": "positive",
    "training_methods": "fit-mean",
}
SETTINGS = {"data.path": "data.npy", "network.width": 16, "network.depth": 1, "train.steps": 2, "eval": None}


def unregister_plugin():
    for registry, name in ENTRIES.items():
        getattr(flowzoo, registry)._entries.pop(name, None)


@pytest.fixture(autouse=True)
def gaussian_data():
    np.save("data.npy", np.random.default_rng(0).normal(size=(2000, 1)))
    yield
    unregister_plugin()


@pytest.fixture
def train_with_plugin(cli):
    def train_run(overrides):
        arguments = format_overrides(SETTINGS | overrides)
        status, _, stderr = cli("train", "tensors", *arguments, "--plugin", PLUGIN, "--out", "run")
        assert status == 0, stderr
        unregister_plugin()
        return json.loads(Path("run/model/config.json").read_text())

    return train_run


@pytest.fixture
def sample_with_plugin(cli):
    """Assert that sampling without the plugin fails with `message`, then sample with it."""

    def sample_run(message, *options):
        status, _, stderr = cli("sample", "run", "--out", "samples.npy", *options)
        assert status == 1 and message in stderr and "--plugin" in stderr and not Path("samples.npy").exists()
        status, _, stderr = cli("sample", "run", "-n", 1000, "--out", "samples.npy", "--plugin", PLUGIN, *options)
        assert status == 0, stderr
        return np.load("samples.npy")

    return sample_run


def test_plugin_solver_is_selected_by_recipe_and_flag(train_with_plugin, sample_with_plugin):
    assert train_with_plugin({"sample.solver": "ralston", "sample.steps": 8})["sampling"]["solver"] == "ralston"
    samples = sample_with_plugin("no solver named 'ralston'", "--solver", "ralston")
    model = flowzoo.load("run")
    assert next(model.stream_samples(1)).nfe == 16
    np.testing.assert_allclose(samples, model.sample(1000, solver="dopri5"), atol=1e-3)


def test_plugin_path_stores_its_options_and_trains(train_with_plugin, sample_with_plugin):
    np.save("data.npy", np.random.default_rng(0).normal([[-3]] * 1000 + [[3]] * 1000, 0.1))
    path = {"name": "power", "exponent": 2}
    config = train_with_plugin({"method.path": path, "train.steps": 200, "train.lr": 0.02, "network.width": 32})
    assert config["generator"]["path"] == path
    assert (abs(abs(sample_with_plugin("no path named 'power'")) - 3) < 1).mean() > 0.8
    flowzoo.save(flowzoo.load("run"), "copy")
    point = flowzoo.load("copy").generator.path.interpolate(torch.zeros(1, 1), torch.ones(1, 1), torch.tensor([0.5]))
    assert (point.x_t.item(), point.dx_t.item()) == (0.25, 1.0)


def test_invalid_plugin_path_option_is_rejected():
    flowzoo.load_plugin(PLUGIN)
    with pytest.raises(FlowzooError, match=r"Did you mean 'method\.path\.exponent'"):
        flowzoo.train("tensors", SETTINGS | {"method.path": {"name": "power", "exponnet": 2}})


def test_plugin_coupling_is_used_in_training_and_not_needed_for_sampling(train_with_plugin):
    config = train_with_plugin({"method.coupling": "identity", "train.steps": 30})
    assert config["generator"]["coupling"] == "identity"
    model = flowzoo.load("run")
    # Under the independent coupling, the velocity of Gaussian data at t = 0 is −x.
    assert model.generator(torch.tensor([[2.0]]), torch.zeros(1), {}).abs().item() < 0.05
    assert model.sample(1000).std() == pytest.approx(1, abs=0.1)


def test_plugin_codec_stores_its_tensor_and_filters_samples(train_with_plugin, sample_with_plugin):
    np.save("data.npy", np.linspace(0.5, 2, 200)[:, None])
    assert train_with_plugin({"data.name": "positive", "data.holdout": 0})["space"]["codec"] == {"kind": "log"}
    samples = sample_with_plugin("no codec named 'log'")
    # The nearly untrained flow is log-normal, so about a quarter of its candidates exceed 2.
    assert samples.shape == (1000, 1) and samples.min() > 0 and 1.9 < samples.max() <= 2


def test_plugin_generator_trains_saves_and_loads(train_with_plugin, sample_with_plugin):
    np.save("data.npy", np.exp(np.random.default_rng(0).normal(-2, 1, size=(2000, 1))))
    overrides = {"data.name": "positive", "method": {"name": "fit-mean", "std": 0.1}, "train.steps": 150}
    overrides |= {"train.lr": 0.02, "sample.solver": None, "sample.steps": None}
    assert train_with_plugin(overrides)["generator"] == {"kind": "gaussian", "std": 0.1}
    flowzoo.load_plugin(PLUGIN)
    flowzoo.generator_types._entries.pop("gaussian")
    logarithms = np.log(sample_with_plugin("no generator named 'gaussian'"))
    assert logarithms.mean() == pytest.approx(-2, abs=0.2) and logarithms.std() == pytest.approx(0.1, abs=0.01)
