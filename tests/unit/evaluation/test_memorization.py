"""The definition of a near copy."""

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from sklearn.datasets import make_moons

import flowzoo
from flowzoo.data.datasets import ArrayDataset
from flowzoo.evaluation import memorization
from flowzoo.evaluation.metrics import pairwise
from tests.support.memorization import build_index, measure_near_copies


def test_nearest_neighbors_match_brute_force_across_tiles(monkeypatch):
    monkeypatch.setattr(pairwise, "BLOCK_SIZE", 16)
    points = torch.from_numpy(np.random.default_rng(0).normal(size=(50, 5))).float()
    expected = cdist(points, points).argsort(1)[:, 1:10]
    actual = pairwise.find_nearest_neighbors(points, points, 9, torch.device("cpu"), torch.arange(50))
    assert (actual.numpy() == expected).all()


@pytest.mark.parametrize(("count", "width"), [(3, 16), (12, 8), (400, 16), (100, 3000)])
@pytest.mark.parametrize("duplicate_noise_std", [None, 0, 0.01])
def test_perturbed_copies_are_flagged_but_new_and_scaled_samples_are_not(count, width, duplicate_noise_std):
    rng = np.random.default_rng(0)
    originals, new = rng.normal(size=(count, width)), rng.normal(size=(200, width))
    train = originals
    if duplicate_noise_std is not None:
        repeated = originals[: count // 3]
        train = np.concatenate([originals, repeated + duplicate_noise_std * rng.normal(size=repeated.shape)])
    perturbed, means = originals + 0.02 * rng.normal(size=originals.shape), 0 * new + train.mean(0)
    exact, near, *novel = measure_near_copies(build_index(train), originals, perturbed, new, new / 2, means)
    assert (exact, near) == (1, 1) and max(novel) < 0.12


@pytest.mark.parametrize("width", [1, 2])
def test_false_positive_rate_is_five_percent_in_low_dimensions(width):
    train, new = (make_moons(count, noise=0.06, random_state=count)[0][:, :width] for count in (3000, 1000))
    assert measure_near_copies(build_index(train), new)[0] == pytest.approx(0.05, abs=0.03)


def test_copies_are_flagged_in_data_with_many_small_clusters():
    rng = np.random.default_rng(0)
    centers = rng.normal(size=(50, 16))[rng.integers(50, size=800)]
    train, new = np.split(centers + 0.1 * rng.normal(size=centers.shape), 2)
    perturbed = train + 0.03 * rng.normal(size=train.shape)
    assert cdist(perturbed, train).min(1).max() < np.quantile(cdist(new, train).min(1), 0.05)
    copies, novel, collapsed = measure_near_copies(build_index(train), perturbed, new, centers)
    assert copies > 0.9 and novel < 0.1 and collapsed < memorization.MAX_NEAR_COPIES


def test_one_hot_rows_count_as_point_masses():
    train, new = np.eye(50)[np.random.default_rng(0).integers(50, size=(2, 400))]
    scores = build_index(train).score_samples(ArrayDataset.from_arrays(new, ""))[0]
    assert scores["point_mass_fraction"] > 0.95 and not memorization.is_copying(scores)


def test_training_duplicates_in_holdout_do_not_hide_copies():
    rng = np.random.default_rng(1)
    train, holdout = rng.normal(size=(100, 8)), rng.normal(size=(40, 8))
    holdout[:3], copies = train[:3], train + 0.001 * rng.normal(size=train.shape)
    for validation in (holdout, holdout[:2], None):
        scores = flowzoo.evaluate(copies, data=train, holdout=validation)
        assert scores["near_copies"] == 1 and scores["novelty"] < 0.01
