"""Distribution and distance metrics of a synthetic table. Values have shape (rows, columns), without PII columns."""

import itertools
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy.stats import ks_2samp
from torch import Tensor

from flowzoo.data.datasets import get_fixed_permutation
from flowzoo.evaluation.metrics.pairwise import find_nearest_points
from flowzoo.evaluation.metrics.scores import CPU, ReferenceFeatures, compare_sets

MAX_CATEGORY_RANK, PAIR_BIN_COUNT, MAX_COLUMN_PAIRS = 250, 10, 500


@dataclass(frozen=True)
class TableFeatureEncoder:
    """Encodes rows with the training rows' statistics: numeric scales, and each category's frequency rank."""

    train_values: np.ndarray
    is_numeric: np.ndarray  # one boolean per column

    @cached_property
    def category_ranks(self) -> dict[int, np.ndarray]:
        """For each categorical column's index, the frequency rank of each category code."""
        indices = np.flatnonzero(~self.is_numeric).tolist()
        counts = {index: np.bincount(encode_categories(self.train_values[:, index])) for index in indices}
        return {index: np.argsort(-column_counts, kind="stable").argsort() for index, column_counts in counts.items()}

    def rank_categories(self, values: np.ndarray, max_rank: int = MAX_CATEGORY_RANK) -> np.ndarray:
        """Replace categories with their frequency rank, clipped to `max_rank`. A missing value is a category."""
        values = values.copy()
        for index, ranks in self.category_ranks.items():
            codes = encode_categories(values[:, index]).clip(max=len(ranks))
            values[:, index] = np.append(ranks, len(ranks))[codes].clip(max=max_rank)
        return values

    @cached_property
    def mean_and_scale(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean, and twice the standard deviation, of each numeric column."""
        numeric_values = np.ma.masked_invalid(self.train_values[:, self.is_numeric])
        return numeric_values.mean(0).filled(0), 2 * np.ma.masked_equal(numeric_values.std(0), 0).filled(1)

    def embed_rows(self, values: np.ndarray) -> Tensor:
        """Return points whose squared distance is the number of differing categories + Σ (difference / 2 std)²."""
        mean, scale = self.mean_and_scale
        ranked_values = self.rank_categories(values)
        one_hot_columns = [
            (ranked_values[:, index, None] == np.arange(min(len(ranks), MAX_CATEGORY_RANK) + 1)) * np.float32(0.5**0.5)
            for index, ranks in self.category_ranks.items()
        ]
        standardized = np.nan_to_num((values[:, self.is_numeric] - mean) / scale).clip(-1e6, 1e6).astype(np.float32)
        return torch.from_numpy(np.hstack([standardized, *one_hot_columns]))

    def discretize_rows(self, values: np.ndarray) -> np.ndarray:
        """Return each value's bin index: its decile, or its rank among the most frequent categories."""
        bins = self.rank_categories(values, PAIR_BIN_COUNT + 1)
        for index in np.flatnonzero(self.is_numeric):
            observed = np.sort(self.train_values[~np.isnan(self.train_values[:, index]), index])
            edge_indices = np.arange(1, PAIR_BIN_COUNT) * len(observed) // PAIR_BIN_COUNT
            edges = observed[edge_indices] if len(observed) else observed
            column = values[:, index]
            bins[:, index] = np.where(np.isnan(column), PAIR_BIN_COUNT, np.searchsorted(edges, column))
        return bins.astype(int)


def encode_categories(column: np.ndarray) -> np.ndarray:
    """Return integer codes: 0 for a missing value, and otherwise the category index + 1."""
    return np.nan_to_num(column + 1).astype(int)


def compute_total_variation(codes: np.ndarray, reference_codes: np.ndarray) -> float:
    """Return the total-variation distance between two samples of integer codes."""
    code_count = max(codes.max(), reference_codes.max()) + 1
    first, second = (np.bincount(sample, minlength=code_count) / len(sample) for sample in (codes, reference_codes))
    return float(abs(first - second).sum() / 2)


def compute_ks_statistic(column: np.ndarray, reference_column: np.ndarray) -> float:
    """Return the two-sample Kolmogorov–Smirnov statistic. A missing value sorts below all others."""
    samples = (np.where(np.isnan(values), -np.inf, values) for values in (column, reference_column))
    return float(ks_2samp(*samples, method="asymp").statistic)  # The unused p-value is cheapest with this method.


def compute_shape_errors(rows: np.ndarray, encoder: TableFeatureEncoder) -> list[float]:
    """Return each column's Kolmogorov–Smirnov or total-variation distance to the training rows."""
    return [
        compute_ks_statistic(column, train_column)
        if is_numeric
        else compute_total_variation(encode_categories(column), encode_categories(train_column))
        for column, train_column, is_numeric in zip(rows.T, encoder.train_values.T, encoder.is_numeric, strict=True)
    ]


def compute_pair_error(rows: np.ndarray, encoder: TableFeatureEncoder) -> dict[str, float]:
    """Return the mean total-variation distance between the contingency tables of pairs of columns."""
    pairs, bin_count = list(itertools.combinations(range(rows.shape[1]), 2)), PAIR_BIN_COUNT + 2
    binned_tables = [encoder.discretize_rows(values).T.copy() for values in (rows, encoder.train_values)]
    errors = [
        compute_total_variation(*(columns[first] * bin_count + columns[second] for columns in binned_tables))
        for first, second in (pairs[index] for index in get_fixed_permutation(len(pairs))[:MAX_COLUMN_PAIRS])
    ]
    return {"pair_error": float(np.mean(errors))} if errors else {}


def compute_precision_and_recall(rows: Tensor, real: Tensor, k: int) -> dict[str, float]:
    """Return the k-NN precision and recall of embedded rows."""
    scores = compare_sets(rows, ReferenceFeatures(real), k, CPU)[1]
    return {name: scores[name] for name in ("precision", "recall")}


def compute_nearest_distances(queries: Tensor, points: Tensor) -> np.ndarray:
    """Return each query's distance to its nearest point, rounded so that equal distances tie."""
    return find_nearest_points(queries, points, CPU)[0].double().numpy().round(5)


def compute_proximity_metrics(
    rows: Tensor, train_distances: np.ndarray, train: Tensor, validation: Tensor, validation_distances: np.ndarray
) -> dict[str, float]:
    """Compare the distances of `rows` to training rows and to validation rows, with one real row per entity.

    `train_distances` and `validation_distances` are from `rows` and from validation rows to the nearest training row.
    """
    from sklearn.metrics import roc_auc_score

    to_members, to_non_members = (
        compute_nearest_distances(rows, train[: len(validation)]),
        compute_nearest_distances(rows, validation[: len(train)]),
    )
    is_member = np.repeat([True, False], [len(train), len(validation)])
    return {
        "closer_to_train": float((to_members < to_non_members).mean() + (to_members == to_non_members).mean() / 2),
        "near_copies": float((train_distances <= np.quantile(validation_distances, 0.05)).mean()),
        "membership": float(roc_auc_score(is_member, -compute_nearest_distances(torch.cat([train, validation]), rows))),
    }
