"""The Fréchet loss (arXiv 2604.28190), as a regression on the optimal-transport map between two Gaussians."""

import torch
from torch import Tensor

from flowzoo.config.schema import PositiveFloat, PositiveInt, ProperFraction
from flowzoo.methods.distillation.objectives.feature_objective import FeatureBatch, FeatureObjective
from flowzoo.utils.registry import objectives

MIN_LABEL_WEIGHT = 1e-20


def compute_matrix_power(matrix: Tensor, exponent: float) -> Tensor:
    """Return a power of the symmetric positive definite `matrix`."""
    eigenvalues, eigenvectors = torch.linalg.eigh(matrix)
    power: Tensor = (eigenvectors * eigenvalues.clamp_min(1e-12) ** exponent) @ eigenvectors.T
    return power


def compute_moments(features: Tensor, labels: Tensor, label_count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the row means of 1[label = c], of 1[label = c]·φ, and of φφᵀ."""
    # `index_add` is not deterministic on a GPU.
    membership = (torch.arange(label_count, device=labels.device)[:, None] == labels).to(features) / len(features)
    return membership.sum(1), membership @ features, features.T @ features / len(features)


@objectives.register("frechet")
class Frechet(FeatureObjective):
    """Minimizes the Fréchet distance between running moments of the generated features and those of real data.

    Each label has its own mean, and all share one covariance.

    Args:
        decay: The decay of the running moments in each step.
        ridge: Added to the diagonal of both covariances.
        refresh_every: Steps between the eigendecompositions that update the transport map.
    """

    label_weights: Tensor
    label_sums: Tensor
    second_moment: Tensor
    transport: Tensor

    def __init__(
        self, decay: ProperFraction = 0.97, ridge: PositiveFloat = 1e-3, refresh_every: PositiveInt = 10
    ) -> None:
        super().__init__()
        self.decay, self.ridge, self.refresh_every = decay, ridge, refresh_every

    @property
    def moments(self) -> tuple[Tensor, Tensor, Tensor]:
        """The running averages of `compute_moments` over generated batches."""
        return self.label_weights, self.label_sums, self.second_moment

    def create_state(self, feature_count: int, label_count: int) -> None:
        self.register_buffer("label_weights", torch.zeros(label_count))
        self.register_buffer("label_sums", torch.zeros(label_count, feature_count))
        self.register_buffer("second_moment", torch.zeros(feature_count, feature_count))
        self.register_buffer("transport", torch.eye(feature_count))

    def fit_real_features(self, features: Tensor, labels: Tensor) -> None:
        """Start the running moments at the real ones, so that the covariance has full rank from the first step."""
        weights, sums, _ = real_moments = compute_moments(features, labels, len(self.label_weights))
        self.real_means = sums / weights.clamp_min(MIN_LABEL_WEIGHT)[:, None]
        self.real_root = compute_matrix_power(self.compute_covariance(*real_moments), 0.5)
        if not self.label_weights.any():
            for moment, real_moment in zip(self.moments, real_moments, strict=True):
                moment.copy_(real_moment)

    def compute_covariance(self, *moments: Tensor) -> Tensor:
        """Return the covariance within labels, with the ridge. It is float64 on the CPU, since MPS has no float64."""
        weights, sums, second_moment = (moment.cpu().double() for moment in moments)
        covariance = second_moment - sums.T @ (sums / weights.clamp_min(MIN_LABEL_WEIGHT)[:, None])
        return covariance + self.ridge * torch.eye(len(covariance))

    def prepare_step(self, step: int) -> None:
        """Set T = S·(S Σ S)^(−½)·S, where S² is the real covariance and Σ the generated one."""
        if step % self.refresh_every == 0:
            root, covariance = self.real_root, self.compute_covariance(*self.moments)
            if covariance.isfinite().all():  # Otherwise the loss reports the divergence.
                self.transport.copy_((root @ compute_matrix_power(root @ covariance @ root, -0.5) @ root).float())

    def compute_drift(self, batch: FeatureBatch) -> Tensor:
        """Update the moments, and return μ_real + T(φ − μ) − φ, which is proportional to −∂FD/∂φ."""
        features, labels = batch.generated, batch.labels
        for moment, update in zip(self.moments, compute_moments(features, labels, len(self.real_means)), strict=True):
            moment.lerp_(update, 1 - self.decay)
        means = self.label_sums[labels] / self.label_weights[labels, None]
        return self.real_means[labels] + (features - means) @ self.transport - features
