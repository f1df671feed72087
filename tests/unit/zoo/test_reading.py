import json
import shutil
from pathlib import Path

import pytest

import flowzoo
from flowzoo import FlowzooError
from flowzoo.zoo.reading import read_config, read_generator_kind
from tests.support.paths import STORED


def test_read_config_needs_neither_weights_nor_plugin():
    path = Path(shutil.copytree(STORED / "format-1/conv", "saved"), "config.json")
    path.write_text(json.dumps(config := json.loads(path.read_text()) | {"generator": {"kind": "from-plugin"}}))
    path.with_name("model.safetensors").write_bytes(b"")
    assert read_config("saved") == config and read_generator_kind("saved") == "from-plugin"
    with pytest.raises(FlowzooError, match="cannot be read"):
        flowzoo.load("saved")


def test_read_config_falls_back_to_checkpoint_and_omits_tensors():
    run = shutil.copytree(STORED / "format-1/run", "run")
    shutil.rmtree(Path(run, "model"), ignore_errors=True)
    for name in (run, "run/checkpoints/last.ckpt"):
        config = json.loads(json.dumps(read_config(name)))
        assert config["generator"]["kind"] == "flow" and config["step"] == flowzoo.load(name).metadata.step


def test_read_config_resolves_zoo_name():
    assert read_generator_kind("adult-itgan") == "it-gan" and "Becker" in read_config("adult-itgan")["credit"]
