"""Data Shapley (arXiv 1904.02868): an example's mean marginal gain in validation score, over all permutations."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from flowzoo.utils.progress import track_progress

NEIGHBOR_COUNT = 10
RIDGE_PENALTY = 1.0
# A permutation is truncated once its score stays within this relative tolerance of the final score for this many steps.
TRUNCATION_TOLERANCE, TRUNCATION_STEP_COUNT = 0.01, 5


@dataclass(frozen=True)
class ValuationTask:
    """Features of shape (examples, features) and class indices of the training and validation examples.

    `train_indices` is each validation example's index in the training set, or -1. An example never validates itself.
    """

    x: Tensor
    y: Tensor
    validation_x: Tensor
    validation_y: Tensor
    train_indices: Tensor

    @property
    def class_count(self) -> int:
        """The number of classes in the training and validation labels."""
        return int(max(self.y.max(), self.validation_y.max())) + 1


def average_neighbor_gains(task: ValuationTask, compute_gains: Callable[[Tensor], Tensor]) -> Tensor:
    """Average `compute_gains(matches)` over the validation set. `matches` marks equal labels, nearest first."""
    values = torch.zeros(len(task.x), dtype=torch.float64)
    batches = torch.arange(len(task.validation_x)).split(max(2**22 // len(task.x), 1))
    for batch in track_progress(batches, len(batches), "Valuing"):
        distances, train_indices = torch.cdist(task.validation_x[batch], task.x), task.train_indices[batch]
        if excludes_self := bool((train_indices >= 0).all()):
            distances[torch.arange(len(batch)), train_indices] = torch.inf
        order = torch.from_numpy(distances.numpy().argsort(1))[:, : len(task.x) - excludes_self]
        matches = (task.y[order] == task.validation_y[batch, None]).double()
        values.index_add_(0, order.flatten(), compute_gains(matches).flatten())
    return values / len(task.validation_x)


def compute_knn_shapley(task: ValuationTask, k: int = NEIGHBOR_COUNT) -> Tensor:
    """Return the exact values for the fraction of the `k` nearest neighbors with the true label (arXiv 1908.08619)."""

    def compute_gains(matches: Tensor) -> Tensor:
        increments = -functional.pad(matches, (0, 1)).diff() / torch.arange(1, matches.shape[1] + 1).clamp_min(k)
        return increments.flip(1).cumsum(1).flip(1)

    return average_neighbor_gains(task, compute_gains)


def compute_leave_one_out(task: ValuationTask, k: int = NEIGHBOR_COUNT) -> Tensor:
    """Return the decrease of the `k`-nearest-neighbor score when each example is removed."""

    def compute_gains(matches: Tensor) -> Tensor:
        replacement = matches[:, k : k + 1] if matches.shape[1] > k else 0
        return (matches - replacement) / k * (torch.arange(matches.shape[1]) < k)

    return average_neighbor_gains(task, compute_gains)


def score_classifiers(weights: Tensor, task: ValuationTask) -> Tensor:
    """Return 1 for each correct validation prediction of linear `weights`, shape (permutations, features, classes)."""
    return ((task.validation_x @ weights).argmax(2) == task.validation_y).double()


def iterate_ridge_scores(task: ValuationTask, permutations: Tensor) -> Iterator[Tensor]:
    """Yield the scores of a ridge classifier after each example of each permutation, using rank-one updates."""
    targets, feature_count = functional.one_hot(task.y, task.class_count).to(task.x), task.x.shape[1]
    inverse = torch.eye(feature_count).to(task.x).repeat(len(permutations), 1, 1) / RIDGE_PENALTY
    weights = task.x.new_zeros(len(permutations), feature_count, task.class_count)
    for indices in permutations.T:
        x = task.x[indices, None]
        direction = inverse @ x.mT
        gain = direction / (1 + x @ direction)
        weights, inverse = weights + gain @ (targets[indices, None] - x @ weights), inverse - gain @ direction.mT
        yield score_classifiers(weights, task)


def iterate_gradient_scores(task: ValuationTask, permutations: Tensor, learning_rate: float = 0.1) -> Iterator[Tensor]:
    """Yield the scores of a softmax classifier after one gradient step on each example of each permutation."""
    targets = functional.one_hot(task.y, task.class_count).to(task.x)
    weights = task.x.new_zeros(len(permutations), task.x.shape[1], task.class_count)
    for indices in permutations.T:
        x = task.x[indices, None]
        weights = weights - learning_rate * x.mT @ ((x @ weights).softmax(2) - targets[indices, None])
        yield score_classifiers(weights, task)


def average_marginal_gains(
    task: ValuationTask, permutations: Tensor, scores: Iterator[Tensor], final_score: float | None = None
) -> Tensor:
    """Average each example's gain over `permutations`. They are truncated near `final_score`, if it is set."""
    values = torch.zeros(len(task.x), dtype=torch.float64)
    previous = values.new_full((len(permutations), len(task.validation_x)), 1 / task.class_count)
    converged_steps = torch.zeros(len(permutations))
    for indices, current in zip(permutations.T, track_progress(scores, len(task.x), "Valuing"), strict=True):
        is_active = converged_steps < TRUNCATION_STEP_COUNT
        gains = ((current - previous) * (task.train_indices != indices[:, None])).mean(1)
        values.index_add_(0, indices, gains * is_active)
        previous = current
        if final_score is not None:
            is_converged = (current.mean(1) - final_score).abs() <= TRUNCATION_TOLERANCE * final_score
            converged_steps = torch.where(is_active, (converged_steps + 1) * is_converged, converged_steps)
            if (converged_steps >= TRUNCATION_STEP_COUNT).all():
                break
    return values / len(permutations)


def sample_permutations(task: ValuationTask, count: int, seed: int) -> Tensor:
    """Return random permutations of the training set, shape (count, examples)."""
    return torch.from_numpy(np.random.default_rng(seed).permuted(np.tile(np.arange(len(task.x)), (count, 1)), axis=1))


def compute_tmc_shapley(task: ValuationTask, permutations: Tensor, truncate: bool = True) -> Tensor:
    """Return truncated Monte Carlo estimates for the accuracy of a ridge classifier."""
    gram = task.x.T @ task.x + RIDGE_PENALTY * torch.eye(task.x.shape[1])
    final_weights = torch.linalg.solve(gram, task.x.T @ functional.one_hot(task.y, task.class_count).to(task.x))
    final_score = float(score_classifiers(final_weights[None], task).mean()) if truncate else None
    return average_marginal_gains(task, permutations, iterate_ridge_scores(task, permutations), final_score)


def compute_gradient_shapley(task: ValuationTask, permutations: Tensor) -> Tensor:
    """Return G-Shapley estimates for the accuracy of a softmax classifier."""
    return average_marginal_gains(task, permutations, iterate_gradient_scores(task, permutations))
