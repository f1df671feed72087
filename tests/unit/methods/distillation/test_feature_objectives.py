"""The drifts of the Fréchet loss and the Sinkhorn divergence, against independent references."""

import numpy as np
import pytest
import torch
from scipy.optimize import linear_sum_assignment

import flowzoo
from flowzoo import FeatureBatch, FlowzooError
from flowzoo.methods.distillation.feature_matching import RealFeatures
from flowzoo.methods.distillation.objectives.combination import build_terms, combine_field_terms
from flowzoo.methods.distillation.objectives.frechet import Frechet
from flowzoo.methods.distillation.objectives.sinkhorn import Sinkhorn
from tests.support.lightning_trainer import POINTS, build_teacher, build_trainer


def sample_normal(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def compute_labeled_frechet_distance(generated, real, labels):
    """Return the mean squared error of the label means, plus the Bures distance of the pooled covariances."""
    membership = torch.nn.functional.one_hot(labels).double()
    means = [membership @ (membership.T @ x / membership.sum(0)[:, None]) for x in (generated, real)]
    first, second = ((x - mean).T @ (x - mean) / len(x) for x, mean in zip((generated, real), means, strict=True))
    root_trace = torch.linalg.eigvals(first @ second).real.sqrt().sum()
    return (means[0] - means[1]).square().sum(1).mean() + first.trace() + second.trace() - 2 * root_trace


@pytest.mark.parametrize("label_count", [1, 3])
def test_frechet_drift_is_negative_gradient_of_frechet_distance(label_count):
    labels = torch.arange(60) % label_count
    real, generated = (sample_normal(seed, 60, 4) @ sample_normal(seed + 2, 4, 4) + labels[:, None] for seed in (0, 1))
    objective, batch = Frechet(decay=0, ridge=1e-9), FeatureBatch(generated, real, labels)
    objective.create_state(4, label_count)
    objective.fit_real_features(real, labels)
    objective.compute_drift(batch)
    objective.prepare_step(0)
    features = generated.double().requires_grad_()
    (gradient,) = torch.autograd.grad(compute_labeled_frechet_distance(features, real.double(), labels), features)
    torch.testing.assert_close(objective.compute_drift(batch), -30 * gradient.float(), atol=2e-3, rtol=1e-3)


def test_sinkhorn_drift_approaches_exact_assignment_within_labels():
    (generated, real, independent), labels = sample_normal(0, 3, 12, 5), torch.arange(12) % 2

    def assign_targets(targets):
        costs = torch.cdist(generated, targets).square() + 1e6 * (labels[:, None] != labels)
        return targets[linear_sum_assignment(costs)[1]]

    drift = Sinkhorn(epsilon=1e-3, iterations=3000).compute_drift(FeatureBatch(generated, real, labels, independent))
    torch.testing.assert_close(drift, assign_targets(real) - assign_targets(independent), atol=0.05, rtol=0)


def test_sinkhorn_drift_averages_to_zero_only_for_equal_distributions():
    def compute_mean_expansion(real_std):
        expansions = []
        for seed in range(100):
            generated, real, independent = sample_normal(seed, 3, 32, 8)
            drift = Sinkhorn().compute_drift(FeatureBatch(generated, real_std * real, torch.zeros(32), independent))
            expansions.append((drift * generated).mean())
        return np.mean(expansions)

    assert abs(compute_mean_expansion(1)) < 0.015 and compute_mean_expansion(1.3) > 0.15


def test_sampled_labels_are_grouped_and_have_real_frequencies_and_features():
    labels, generator = torch.tensor([2, 0, 2, 2] * 5), torch.Generator().manual_seed(0)
    real = RealFeatures(labels[:, None].float(), labels)
    batches = torch.stack([real.sample_labels(64, generator) for _ in range(400)])
    assert (batches.view(-1, 32) == batches.view(-1, 32)[:, :1]).all()
    np.testing.assert_allclose(batches.flatten().bincount() / batches.numel(), [0.25, 0, 0.75], atol=0.03)
    features = real.sample_features(batches.flatten(), generator) * real.std + real.mean
    torch.testing.assert_close(features, batches.view(-1, 1).float())


def test_field_objectives_are_summed_with_their_weights():
    sample, x, v = sample_normal(0, 3, 4, 2)
    play = flowzoo.Play(sample, x, v, torch.full((4,), 0.3), lambda x, t: 2 * x, lambda x, t: -x)
    combined = combine_field_terms(build_terms([{"name": "sid", "alpha": 1, "weight": 3}, "dmd", "sinkhorn"]))
    sid, dmd = flowzoo.objectives.get("sid")(alpha=1), flowzoo.objectives.get("dmd")()
    torch.testing.assert_close(combined.generator_loss(play), 3 * sid.generator_loss(play) + dmd.generator_loss(play))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objective": []}, "at least one objective"),
        ({"objective": [{"name": "sid", "weight": 0}]}, "method.objective.weight"),
        ({"objective": ["sid", "realuid"]}, "RealUID defines its own fake field"),
        ({"features": "pixels"}, "need 'frechet' or 'sinkhorn'"),
        ({"objective": "frechet", "features": "resnet18"}, "needs grayscale or RGB pixels"),
        ({"objective": "frechet", "feature_weights": "weights.pt"}, "needs a timm name"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(FlowzooError, match=message):
        flowzoo.Distillation(build_teacher(), **options)


@pytest.mark.parametrize(
    ("objective", "precision"), [("frechet", "32"), pytest.param("sinkhorn", "bf16-mixed", marks=pytest.mark.slow)]
)
def test_student_of_untrained_teacher_learns_moments_of_real_data(objective, precision):
    train = flowzoo.Train(steps=200, lr=0.03, ema=0, optimizer="adamw")
    options = {"name": objective} | ({"decay": 0.5, "refresh_every": 2} if objective == "frechet" else {})
    method = flowzoo.Distillation(build_teacher(), objective=options, features="pixels", warm_start=0, train=train)
    build_trainer(precision=precision, max_epochs=-1).fit(method, flowzoo.TensorData(POINTS.numpy(), holdout=0))
    samples = method.sampler().sample(2000)
    assert method.fake is None and len(method.trainer.optimizers) == 1
    np.testing.assert_allclose([samples.mean(0), samples.std(0)], [POINTS.mean(0), POINTS.std(0)], atol=0.1)
