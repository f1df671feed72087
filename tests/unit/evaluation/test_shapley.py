"""Data Shapley estimators against enumeration of all permutations."""

import itertools

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

from flowzoo.evaluation import shapley

X = torch.randn(10, 2, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


TASK = shapley.ValuationTask(
    X[:6], torch.tensor([0, 1, 2, 0, 1, 0]), X[6:], torch.tensor([0, 1, 0, 2]), torch.full((4,), -1)
)


PERMUTATIONS = torch.tensor(list(itertools.permutations(range(6))))


def compute_brute_force_values(score):
    values, cached_scores = np.zeros(6), {}
    for order in PERMUTATIONS.tolist():
        scores = [
            cached_scores.get(key := tuple(order[:n])) or cached_scores.setdefault(key, score(list(key)))
            for n in range(7)
        ]
        values[order] += np.diff(scores) / len(PERMUTATIONS)
    return values


def compute_knn_score(rows, k=2):
    nearest = torch.cdist(TASK.validation_x, TASK.x[rows]).argsort(1)[:, :k]
    return float((TASK.y[rows][nearest] == TASK.validation_y[:, None]).sum() / k / 4)


def test_knn_shapley_and_leave_one_out_match_brute_force():
    assert shapley.compute_knn_shapley(TASK, k=2).numpy() == pytest.approx(
        compute_brute_force_values(compute_knn_score), abs=1e-6
    )
    score_decreases = [
        compute_knn_score(list(range(6))) - compute_knn_score([*range(row), *range(row + 1, 6)]) for row in range(6)
    ]
    assert shapley.compute_leave_one_out(TASK, k=2).numpy() == pytest.approx(score_decreases, abs=1e-6)


def test_tmc_and_gradient_shapley_match_brute_force():
    def compute_accuracy(weights):
        return float(((TASK.validation_x.numpy() @ weights).argmax(1) == TASK.validation_y.numpy()).mean())

    targets, subsets = np.eye(3)[TASK.y], (rows for n in range(1, 7) for rows in itertools.combinations(range(6), n))
    fitted = {rows: Ridge(fit_intercept=False).fit(TASK.x[list(rows)].numpy(), targets[list(rows)]) for rows in subsets}

    def compute_sgd_accuracy(rows):
        weights = np.zeros((2, 3))
        for row in rows:
            exp_logits = np.exp(TASK.x[row].numpy() @ weights)
            weights -= 0.1 * np.outer(TASK.x[row], exp_logits / exp_logits.sum() - targets[row])
        return compute_accuracy(weights) if rows else 1 / 3

    ridge = compute_brute_force_values(
        lambda rows: compute_accuracy(fitted[tuple(sorted(rows))].coef_.T) if rows else 1 / 3
    )
    assert shapley.compute_tmc_shapley(TASK, PERMUTATIONS, truncate=False).numpy() == pytest.approx(ridge, abs=1e-6)
    assert shapley.compute_gradient_shapley(TASK, PERMUTATIONS).numpy() == pytest.approx(
        compute_brute_force_values(compute_sgd_accuracy), abs=1e-6
    )
