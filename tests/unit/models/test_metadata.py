import json
import shutil
from pathlib import Path

import pytest

import flowzoo
from flowzoo import ModelMetadata
from flowzoo.zoo.catalog import SHIPPED_DIRECTORY
from tests.support.paths import STORED


def test_load_and_save_preserve_known_and_unknown_config_keys():
    path = Path(shutil.copytree(SHIPPED_DIRECTORY / "fashion-mnist-1step", "original"), "config.json")
    unknown = {"added_later": {"values": [1, None]}, "extra": None}
    path.write_text(json.dumps(config := json.loads(path.read_text()) | unknown))
    model = flowzoo.load("original")
    assert model.metadata.extra == unknown and model.metadata.scores == config["scores"]
    flowzoo.save(model, "copy")
    saved = json.loads(Path("copy/config.json").read_text())
    assert {key for key in config if saved[key] != config[key]} <= {"generator", "space"}  # These gain defaults.


def test_every_key_of_stored_models_is_a_field():
    directories = [*SHIPPED_DIRECTORY.iterdir(), STORED / "format-1/run"]
    assert [flowzoo.load(directory).metadata.extra for directory in directories] == [{}] * len(directories)


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ({}, None),
        ({"training_rows": "a"}, 1),
        ({"training_rows": None}, 1),
        ({"training_rows": "a", "data_version": 2}, 2),
    ],
)
def test_data_version_defaults_to_1_for_trained_models_and_survives_round_trip(stored, expected):
    assert ModelMetadata.from_dict(ModelMetadata.from_dict(stored).to_dict()).data_version == expected


def test_merge_replaces_keys_without_mutating_original():
    original = ModelMetadata(step=1, minutes=2.0, protocol={"k": 3})
    assert original.merge_stored_keys({"step": 5, "protocol": None}) == ModelMetadata(step=5, minutes=2.0)
    assert original == ModelMetadata(step=1, minutes=2.0, protocol={"k": 3})
