"""The feature metrics, against closed forms, brute force and torch-fidelity."""

import numpy as np
import pytest
import scipy.linalg
import torch
from torch_fidelity.metric_kid import kid_features_to_metric
from torch_fidelity.metric_prc import prc_features_to_metric

from flowzoo import FlowzooError, ImageScores
from flowzoo.evaluation.features.base import FeatureExtractor
from flowzoo.evaluation.metrics import pairwise
from flowzoo.evaluation.metrics.scores import CPU, ReferenceFeatures, compute_feature_metrics
from tests.support.oracles import make_smooth_images


def make_points(count, width, seed, shift=0.0):
    """Return points near a 6-dimensional subspace."""
    generator = torch.Generator().manual_seed(seed)
    latents = torch.randn(count, 6, generator=generator) + shift
    noise = 0.3 * torch.rand(count, width, generator=generator)
    return latents @ torch.linspace(-9, 9, 6 * width).sin().view(6, -1) + noise


def compute_scores(generated, real, **options):
    return compute_feature_metrics(generated, ReferenceFeatures(real), FeatureExtractor(), **options)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(pairwise, "BLOCK_SIZE", 200)


@pytest.mark.parametrize(("count", "width"), [(500, 20), (40, 60)])
def test_frechet_distance_matches_the_matrix_square_root_formula(count, width):
    generated, real = make_points(count, width, 0), make_points(300, width, 1, shift=0.5)
    real[:, 3] = 1  # A constant feature makes the covariance singular.
    generated_covariance, real_covariance = (np.cov(points.double().T) for points in (generated, real))
    root_trace = np.sqrt(scipy.linalg.eigvals(generated_covariance @ real_covariance)).real.sum()
    mean_term = float((generated.mean(0) - real.mean(0)).square().sum())
    expected = mean_term + np.trace(generated_covariance + real_covariance) - 2 * root_trace
    assert compute_scores(generated, real)["fd"] == pytest.approx(expected, rel=1e-5)


def test_kid_precision_and_recall_match_torch_fidelity():
    generated, real = make_points(1201, 32, 0, shift=0.3), make_points(1100, 32, 1)
    expected = kid_features_to_metric(generated, real, verbose=False)
    expected |= prc_features_to_metric(generated, real, verbose=False)
    actual = compute_scores(generated, real)
    assert 0.1 < actual["recall"] < 0.99
    for key, expected_key in [("kid", "kernel_inception_distance_mean"), ("precision",) * 2, ("recall",) * 2]:
        assert actual[key] == pytest.approx(expected[expected_key], rel=1e-4)


@pytest.mark.parametrize("offset", [0, 1000])
def test_knn_metrics_match_brute_force_at_any_offset(offset):
    generated, real = make_points(401, 8, 0, shift=0.5) + offset, make_points(330, 8, 1) + offset
    distances, radii = torch.cdist(generated.double(), real.double()), torch.cdist(*[real.double()] * 2).sort().values
    is_inside, actual = distances < radii[:, 5], compute_scores(generated, real, k=5)
    assert actual["density"] == pytest.approx(float(is_inside.sum()) / (5 * 401))
    assert actual["coverage"] == pytest.approx(float(is_inside.any(0).double().mean()))
    assert pairwise.find_nearest_points(generated, real, CPU)[1].equal(distances.argmin(1))


def test_dropping_classes_lowers_recall_and_noise_lowers_precision():
    from sklearn.datasets import load_digits

    x, y = (torch.tensor(array) for array in load_digits(return_X_y=True))
    real, samples, labels = x[::2].float(), x[1::2].float(), y[1::2]
    noise = 3 * torch.randn(samples.shape, generator=torch.Generator().manual_seed(0))
    baseline, dropped, noisy = (
        compute_scores(generated, real) for generated in (samples, samples[labels < 5], samples + noise)
    )
    assert dropped["recall"] < 0.65 * baseline["recall"] and dropped["precision"] > baseline["precision"] - 0.05
    assert noisy["precision"] < 0.5 * baseline["precision"]


@pytest.mark.parametrize(
    ("generated", "message"),
    [
        (make_points(5, 8, 0), "5 samples are too few"),
        (make_points(50, 9, 0), "8 dimensions"),
        (make_points(50, 8, 0) / 0, "samples are non-finite"),
    ],
)
def test_invalid_features_raise(generated, message):
    with pytest.raises(FlowzooError, match=message):
        compute_scores(generated, make_points(50, 8, 1))


def test_image_scores_accumulates_batches_retains_real_features_and_stores_no_network():
    real, generated = (torch.from_numpy(make_smooth_images(60, (4, 4), seed)).permute(0, 3, 1, 2) for seed in (0, 1))
    metric, rng_state = ImageScores(torch.nn.Flatten(), reset_real_features=False), torch.get_rng_state()
    metric.update(real, real=True)
    metric.update(real, real=False)
    metric.reset()
    for batch in generated.split(25):
        metric.update(batch, real=False)
    expected = compute_scores(generated.flatten(1) / 255, real.flatten(1) / 255)
    assert {name: float(value) for name, value in metric.compute().items()} == pytest.approx(expected, rel=1e-5)
    assert not metric.state_dict() and not list(metric.children()) and torch.get_rng_state().equal(rng_state)
    with pytest.raises(FlowzooError, match="uint8"):
        metric.update(generated / 255, real=False)
