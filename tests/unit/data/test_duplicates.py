"""Duplicates in splits and references, constant columns, and published subsampling."""

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

import flowzoo
from flowzoo import TensorData
from flowzoo.data.datasets import get_fixed_permutation
from flowzoo.evaluation.features.base import FeatureExtractor
from flowzoo.evaluation.metrics.pairwise import find_distinct_points
from flowzoo.evaluation.metrics.scores import ReferenceFeatures, compute_feature_metrics
from tests.support.oracles import make_smooth_images

POINTS = np.random.default_rng(0).normal(size=(200, 4))
NEIGHBOR_SCORES = ("precision", "recall", "density", "coverage")


def get_split_values(data):
    return [split.get_examples(slice(None))[0] for split in data.splits]


def test_duplicates_stay_in_one_split_and_version_1_splits_by_row():
    values = POINTS[np.arange(500) % 200]
    train, validation = get_split_values(TensorData(values))
    assert cdist(validation, train).min() > 0 and len(train) + len(validation) == 500
    assert len(np.unique(validation, axis=0)) == 20
    version_1_data = TensorData(values)
    version_1_data.version = 1
    assert version_1_data.validation_dataset.rows.tolist() == sorted(np.random.RandomState(0).permutation(500)[:50])


def test_fingerprint_without_duplicates_is_equal_in_both_versions():
    current, version_1_data = TensorData(POINTS), TensorData(POINTS)
    version_1_data.version = 1
    assert current.compute_fingerprint() == version_1_data.compute_fingerprint()


def test_group_split_keeps_training_example_of_every_label():
    labels = np.minimum(np.arange(200) % 100, 60)
    train, _ = TensorData((POINTS[np.arange(200) % 100], labels), holdout=0.5).splits
    assert min(train.label_counts) > 0


def test_point_masses_are_split_by_row():
    rng = np.random.default_rng(0)
    for values in (rng.integers(10, size=(600, 1)), rng.integers(10, size=(600, 2))):
        assert [len(split) for split in TensorData(values).splits] == [540, 60]
    for split in get_split_values(TensorData(np.concatenate([POINTS, np.zeros((200, 4))]))):
        assert (split == 0).mean() == pytest.approx(0.5, abs=0.15)


def test_training_examples_are_dropped_from_holdout_file():
    np.save("validation.npy", POINTS[140:])
    assert (get_split_values(TensorData(POINTS[:150], holdout="validation.npy"))[1] == POINTS[150:]).all()


def test_neighbor_metrics_deduplicate_reference(capsys):
    real, generated = make_smooth_images(60, (6, 6), 0), make_smooth_images(60, (6, 6), 1)
    expected, actual = (flowzoo.evaluate(generated, data=x, features="pixels") for x in (real, real.repeat(4, 0)))
    assert all(actual[name] == expected[name] > 0 for name in NEIGHBOR_SCORES)
    assert actual["protocol"]["n_real_knn"] == 60 and "180 of the 240" in capsys.readouterr().err
    assert "precision" not in flowzoo.evaluate(generated, data=real[:2].repeat(30, 0), features="pixels")


def test_features_that_differ_by_rounding_are_duplicates():
    points = torch.from_numpy(np.random.default_rng(0).normal(size=(50, 64))).float()
    assert sorted((find_distinct_points(torch.cat([points, points * (1 + 1e-6)])) % 50).tolist()) == list(range(50))


@pytest.mark.parametrize("error", [1000, 1e30])
def test_error_in_constant_column_affects_metrics(error):
    real = POINTS * [1, 1, 1, 0]
    scores = flowzoo.evaluate(POINTS * [1, 1, 1, error], data=real)
    assert scores["fd"] > 5e5 and scores["precision"] < 0.02 and scores["near_copies"] < 0.02
    assert flowzoo.evaluate(real, data=real)["fd"] == pytest.approx(0, abs=1e-6)


def test_neighbor_limit_subsamples_both_sets_to_equal_size():
    features, generated, real = FeatureExtractor(), POINTS[:90] * 1.3, POINTS[90:]
    features.max_neighbor_count = 50
    scores = compute_feature_metrics(
        torch.tensor(generated).float(), ReferenceFeatures(torch.tensor(real).float()), features, k=5
    )
    generated, real = (points[get_fixed_permutation(len(points))[:50]] for points in (generated, real))
    is_inside = cdist(generated, real) < np.sort(cdist(real, real))[:, 5]
    expected = is_inside.any(1).mean(), is_inside.sum(1).mean() / 5, is_inside.any(0).mean()
    assert (scores["precision"], scores["density"], scores["coverage"]) == pytest.approx(expected)
