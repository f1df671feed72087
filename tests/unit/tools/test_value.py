"""`flowzoo data value` and `data.drop_worst`."""

import numpy as np
import pandas as pd
import pytest

import flowzoo
from flowzoo import FlowzooError
from flowzoo.config.loading import load_recipe
from flowzoo.runs.build import build_training_run


def test_value_ranks_flipped_labels_lowest_and_drop_worst_removes_them(cli):
    digits, rng = flowzoo.datasets.get("digits")(holdout=0).train_dataset, np.random.default_rng(0)
    flipped, labels = rng.choice(1797, 180, replace=False), digits.labels.copy()
    labels[flipped] = (labels[flipped] + rng.integers(1, 10, 180)) % 10
    np.savez("digits.npz", digits.values, labels)
    assert cli("data", "value", "digits.npz", "--out", "values.csv")[0] == 0
    values = pd.read_csv("values.csv")
    assert list(values) == ["item", "value"] and np.isin(flipped, values.item[:180]).mean() >= 0.9
    for overrides in ({}, {"data.values": "values.csv"}):
        keys = {"data.path": "digits.npz", "data.holdout": 0, "data.drop_worst": 0.1, "eval": None}
        run = build_training_run(load_recipe("images", keys | overrides))
        assert (
            set(run.datamodule.train_dataset.rows) == set(values.item[180:])
            and sum(run.method.space.label_counts) == 1617
        )
    assert "does not exist yet" in cli("data", "value", "digits.npz", "--out", "values.csv")[2]


@pytest.mark.parametrize("method", ["knn", "tmc", "gradient"])
def test_value_is_negative_for_mislabeled_rows(method):
    x = np.random.default_rng(0).normal(size=(200, 2)).round(3)
    frame = pd.DataFrame(
        {"a": x[:, 0], "b": x[:, 1], "y": np.where((x[:, 0] > 0) ^ (np.arange(200) < 20), "yes", "no")}
    )
    values = flowzoo.value(frame, target="y", method=method)
    assert np.mean([values[str(row)] for row in range(20)]) < 0 < np.mean([values[str(row)] for row in range(20, 200)])


def test_value_rejects_unlabeled_data():
    images = np.zeros((5, 8, 8), np.uint8)
    with pytest.raises(FlowzooError, match="labels"):
        flowzoo.value(images)
    with pytest.raises(FlowzooError, match="`target`"):
        flowzoo.value(pd.DataFrame({"a": range(20), "b": range(20)}) % 3)


def test_value_is_equal_for_duplicates_and_zero_without_target():
    frame = pd.DataFrame({"a": ["x", "y", "z"] * 40, "y": ["p", "q", "q", "p", "q", None] * 20})
    values = flowzoo.value(frame, target="y")
    assert len(set(values.values())) == 4 and values["5"] == 0 < values["0"] == values["3"]
