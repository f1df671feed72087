"""Building a DataModule through the modality registry, and inheriting its `data` section."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import flowzoo
from flowzoo import FlowzooError
from flowzoo.config.schema import DataConfig
from flowzoo.modalities.factory import build_datamodule
from flowzoo.modalities.inheritance import inherit_data

IMAGES = np.random.default_rng(0).integers(256, size=(10, 4, 4, 3), dtype=np.uint8)
FRAME = pd.DataFrame({"x": np.linspace(0, 1, 10) ** 2})
IMAGE_SECTION = {"path": "old", "holdout": 0.2, "size": 14, "fit": "pad", "flip": True, "labels": "labels.csv"}
TABLE_SECTION = {"path": "old.csv", "holdout": "test.csv", "target": "age", "entity_column": "id", "sheet": "2024"}


@pytest.mark.parametrize(("source", "modality"), [(IMAGES, "image"), (IMAGES / 255, "array"), (FRAME, "table")])
def test_modality_is_inferred_from_data_in_memory(source, modality):
    datamodule = build_datamodule(source, holdout=0.3)
    assert datamodule.space.modality == modality
    assert (len(datamodule.train_dataset), len(datamodule.validation_dataset)) == (7, 3)


@pytest.mark.parametrize(
    ("source", "overrides", "message"),
    [
        (FRAME, {"size": 8}, "Unknown key 'data.size' for the data set 'table'"),
        (IMAGES, {"target": "x"}, "Unknown key 'data.target' for the data set 'images'"),
        (IMAGES / 255, {"labels": "labels.csv"}, "data.labels: Input should be a valid boolean"),
        ({}, {}, "needs data"),
    ],
)
def test_key_of_another_modality_is_rejected(source, overrides, message):
    with pytest.raises(FlowzooError, match=message):
        build_datamodule(source, **overrides)


def load_parent(name, data_section):
    model = flowzoo.load(name, device="cpu")
    return replace(model, metadata=replace(model.metadata, data=data_section))


@pytest.mark.parametrize(
    ("name", "section", "is_teacher", "expected"),
    [
        ("fashion-mnist-flow", IMAGE_SECTION, True, IMAGE_SECTION),
        ("fashion-mnist-flow", IMAGE_SECTION, False, {"name": "images", "size": (28, 28), "channels": 1, "fit": "pad"}),
        ("adult-flow", TABLE_SECTION, True, {"target": "age", "entity_column": "id"}),
        ("adult-flow", TABLE_SECTION, False, {"target": "age"}),
    ],
)
def test_new_data_inherits_only_annotated_keys(name, section, is_teacher, expected):
    parent = load_parent(name, section)
    inherited = inherit_data(DataConfig(path="new"), parent, is_teacher)
    assert inherited.model_dump(exclude_none=True) == expected | {"path": "new"}
    assert inherit_data(DataConfig(), parent, is_teacher).model_dump(exclude_none=True) == section


def test_fixed_key_cannot_change():
    parent = load_parent("adult-flow", {})
    assert inherit_data(DataConfig(path="new", min_count=5), parent, False).min_count == 5
    with pytest.raises(FlowzooError, match=r"data\.min_count cannot change: the init model has 5, got 2"):
        inherit_data(DataConfig(path="new", min_count=2), parent, False)
