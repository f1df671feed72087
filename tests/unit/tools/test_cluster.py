"""`flowzoo data cluster` and `data.labels`."""

import csv
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import flowzoo
from flowzoo import FlowzooError
from tests.support.runs import TINY


def test_cluster_labels_train_a_conditional_flow(cli):
    rng = np.random.default_rng(0)
    for index in range(40):
        label = "top" if index < 30 else "side"
        image = rng.integers(0, 40, (8, 8)) + 200 * (np.indices((8, 8))[int(label == "side")] < 4)
        Path(f"set/={label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.astype(np.uint8)).save(f"set/={label}/{index}.png")
    status, output, _ = cli("data", "cluster", "set", "--clusters", 2, "--features", "pixels", "--out", "labels.csv")
    assert status == 0 and "accuracy 1.000, ARI 1.000, AMI 1.000" in output
    rows = list(csv.reader(Path("labels.csv").read_text().splitlines()))
    assert rows[:2] == [["item", "label"], ["./=side/30.png", "c1"]] and len(list(Path("labels-sheets").iterdir())) == 2
    keys = TINY | {"data.path": "set", "data.labels": "labels.csv", "data.holdout": 0, "train.steps": 1, "eval": None}
    space = flowzoo.load(flowzoo.train("images", keys)).space
    assert (space.labels, space.label_counts) == (("c0", "c1"), (30, 10))
    Image.new("L", (8, 8)).save("set/new.png")
    with pytest.raises(FlowzooError, match=r"no label for new\.png"):
        flowzoo.train("images", keys)


def test_cluster_accuracy_is_stable_across_seeds():
    digits = flowzoo.datasets.get("digits")(holdout=0).train_dataset
    data = digits.values[:300], digits.labels[:300]
    for seed in range(6):
        assert flowzoo.cluster(data, 10, features="pixels", seed=seed)["scores"]["accuracy"] > 0.85


def test_cluster_rejects_more_clusters_than_distinct_images():
    images = np.zeros((5, 8, 8), np.uint8)
    with pytest.raises(FlowzooError, match="image count, 5, got 6"):
        flowzoo.cluster(images, 6)
    with pytest.raises(FlowzooError, match="the 1 distinct images, got 2"):
        flowzoo.cluster(images, 2, features="pixels")


def test_cluster_label_file_must_match_the_dataset_size():
    Path("labels.csv").write_text("item;label\n" + "".join(f"{row}.0;c{row % 2}\n" for row in range(6)))
    assert flowzoo.ImageData(np.zeros((6, 4, 4), np.uint8), labels="labels.csv").space.label_counts == (3, 3)
    with pytest.raises(FlowzooError, match="items are 0 to 3"):
        flowzoo.ImageData(np.zeros((4, 4, 4), np.uint8), labels="labels.csv").format_summary()
