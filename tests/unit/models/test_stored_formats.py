"""Models of every stored format must load and reproduce their samples. Loading must execute no code."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import flowzoo
from flowzoo import FlowzooError
from flowzoo.models.card import format_card
from flowzoo.models.directory import read_model_directory
from flowzoo.models.serialization import FORMAT_VERSION
from flowzoo.zoo.catalog import SHIPPED_DIRECTORY, ZOO
from tests.support.paths import STORED
from tests.support.stored import compute_model_output

STORED_CONFIGS = sorted(STORED.glob("*/*/config.json"))


def assert_outputs_close(actual, expected):
    if expected.dtype.kind == "U":  # Rounding on another CPU may change a last digit.
        assert actual.shape == expected.shape and (actual == expected).mean() > 0.95
    else:
        np.testing.assert_allclose(actual.astype(float), expected, atol=1 if expected.dtype == np.uint8 else 1e-3)


@pytest.mark.parametrize("config", STORED_CONFIGS, ids=lambda path: path.parent.name)
def test_stored_model_reproduces_stored_samples(config, monkeypatch):
    monkeypatch.chdir(config.parent.parent)  # Its pretrained components have relative paths.
    assert_outputs_close(compute_model_output(config.parent), np.load(config.with_name("samples.npy")))


@pytest.mark.parametrize("config", STORED_CONFIGS, ids=lambda path: path.parent.name)
def test_regenerated_card_matches_stored_card(config):
    expected = config.with_name("README.md").read_text("utf-8").replace("parameters:   ", "stored values:")
    assert format_card(read_model_directory(config.parent)).startswith(
        expected.rstrip()
    )  # Older usage lines omit --condition.


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_stored_run_resumes_from_recipe_and_checkpoint(version):
    shutil.copytree(STORED / f"format-{version}/run", "run")
    assert_outputs_close(
        compute_model_output(flowzoo.train("run/recipe.yaml", {"train.steps": 20}, out="run")),
        np.load("run/samples.npy"),
    )


def test_shipped_models_sample_offline_and_total_under_15_mb(cli):
    for name in (name for name, entry in ZOO.items() if not entry.hub):
        assert cli("sample", name, "-n", 4, "--out", "rows.csv" if "adult" in name else "grid.png")[0] == 0
        card_text = cli("show", name)[1]
        assert all(f"{field}:" in card_text for field in ("credit", "licence", "recipe", "scores", "protocol"))
    assert sum(path.stat().st_size for path in SHIPPED_DIRECTORY.rglob("*")) < 15e6


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("ran").absolute(),)


def test_loading_checkpoint_model_or_recipe_executes_no_code():
    shutil.copytree(STORED / "format-1/run", "run")
    torch.save({"flowzoo": Payload()}, "run/checkpoints/last.ckpt")
    torch.save({"ema_model": Payload()}, "weights.pt")
    shutil.copytree(STORED / "format-1/conv", "model")
    config = json.loads(Path("model/config.json").read_text())
    Path("model/config.json").write_text(json.dumps(config | {"network": {"name": "os.mkdir", "path": "ran"}}))
    Path("bad.yaml").write_text("seed: !!python/object/apply:os.mkdir [ran]")
    for model in ("run", "weights.pt", "model"):
        with pytest.raises(FlowzooError):
            flowzoo.load(model)
    for recipe in ("bad.yaml", "run/recipe.yaml"):
        with pytest.raises(FlowzooError):
            flowzoo.train(recipe, out="run")
    assert not Path("ran").exists()
