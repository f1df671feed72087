"""The drift of the Sinkhorn divergence (arXiv 2605.11755)."""

import torch
from torch import Tensor

from flowzoo.config.schema import PositiveFloat, PositiveInt
from flowzoo.methods.distillation.objectives.feature_objective import FeatureBatch, FeatureObjective
from flowzoo.utils.registry import objectives


def solve_transport(log_kernel: Tensor, iteration_count: int) -> Tensor:
    """Return the entropic plans for `log_kernel`, (..., n, n), with rows that sum to 1. Columns converge to 1."""
    for _ in range(iteration_count):
        log_kernel = log_kernel.log_softmax(-1).log_softmax(-2)
    return log_kernel.softmax(-1)


@objectives.register("sinkhorn")
class Sinkhorn(FeatureObjective):
    """Moves each sample toward its transport target among real examples, and away from that among other samples.

    Transport stays within a label.

    Args:
        epsilon: The entropic regularization of the cost ½‖g − y‖², relative to the mean squared distance.
        iterations: The number of Sinkhorn iterations.
    """

    needs_independent_batch = True

    def __init__(self, epsilon: PositiveFloat = 0.05, iterations: PositiveInt = 10) -> None:
        super().__init__()
        self.epsilon, self.iterations = epsilon, iterations

    def compute_drift(self, batch: FeatureBatch) -> Tensor:
        """Return T_real(g) − T_independent(g), where T is the barycentric projection of an entropic plan."""
        assert batch.independent is not None
        features, targets = batch.generated, torch.stack([batch.real, batch.independent])
        norms = features.square().sum(1)[:, None] + targets.square().sum(2)[:, None]
        distances = (norms - 2 * features @ targets.mT).clamp_min(0)
        is_same_label = batch.labels[:, None] == batch.labels
        mean_distance = (distances.mean(0) * is_same_label).sum() / is_same_label.sum()
        log_kernel = -distances / (2 * self.epsilon * mean_distance.clamp_min(1e-12))
        projections = solve_transport(log_kernel.masked_fill(~is_same_label, -torch.inf), self.iterations) @ targets
        return projections[0] - projections[1]
