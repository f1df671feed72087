"""Tokenizers convert variables to what a model learns: a token, and a position in [-1, 1] within that token."""

import warnings
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal, Self

import numpy as np
import pandas as pd

from flowzoo.codecs.table.entity_counts import Entities, count_entities, mark_first_occurrences
from flowzoo.codecs.table.rounding import find_shortest_decimal, infer_step, round_to_step
from flowzoo.codecs.table.segments import CONVENTIONAL_NUMBERS, split_segments

MAX_TOKENS = 256  # vocabulary limit of one categorical tokenizer
BIN_COUNT, MIN_ROWS_PER_BIN, MAX_PIECES_PER_BIN = 32, 20, 16
MAX_POINT_MASSES = 128
MAX_COMPONENTS, MAX_MIXTURE_SAMPLE = 10, 5000
STDS_PER_POSITION = 4


def build_tuple_index(variables: list[np.ndarray]) -> pd.MultiIndex:
    """Return an index of each row's values. NaN becomes infinity, which compares equal to itself."""
    return pd.MultiIndex.from_arrays([np.nan_to_num(variable, nan=np.inf) for variable in variables])


def mark_spikes(counts: np.ndarray, min_count: int) -> np.ndarray:
    """Given the counts of sorted unique values, mark the frequent values that exceed 3 times the local median."""
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(counts, 5, "symmetric"), 11)
    min_spike_count = max(counts.sum() / 300, MIN_ROWS_PER_BIN, min_count)
    return np.asarray(counts >= np.maximum(3 * np.median(windows, axis=1), min_spike_count))


@dataclass(frozen=True, kw_only=True)
class CategoricalTokenizer:
    """Assigns a token to each combination of values of one or more discrete variables.

    Beyond MAX_TOKENS combinations, adjacent ones share a token and the position selects among them.
    """

    kind: Literal["choice"] = "choice"
    variables: list[int]
    combinations: list[list[float | None]]
    row_counts: list[int]  # occurrences of each combination
    ordered: bool = False  # whether the first variable is numeric

    @classmethod
    def fit(
        cls, indices: list[int], variables: list[np.ndarray], ordered: bool, min_count: int, entities: Entities
    ) -> Self:
        """Count the combinations of the variables at `indices`.

        `min_count` applies only to several variables: a single one has no rare level left, and keeps a rare NaN.
        """
        member_values = [variables[index] for index in indices]
        tuples = build_tuple_index(member_values)
        counts = entity_counts = tuples.value_counts(sort=False).sort_index()
        if len(indices) > 1:
            if entities is not None:
                entity_counts = tuples[mark_first_occurrences(entities, *member_values)].value_counts().sort_index()
            counts = counts[entity_counts.to_numpy() >= min_count]
        combinations = [
            [None if value == np.inf else float(value) for value in combination]
            for combination in counts.index.to_frame().to_numpy()
        ]
        return cls(variables=indices, combinations=combinations, row_counts=counts.tolist(), ordered=ordered)

    @cached_property
    def values(self) -> np.ndarray:
        """The combinations, of shape (combinations, variables), with NaN for a missing value."""
        return np.array(self.combinations, dtype=float)

    @cached_property
    def combination_edges(self) -> np.ndarray:
        """The cumulative row counts of the combinations, starting at 0."""
        return np.cumsum([0, *self.row_counts])

    @cached_property
    def tokens(self) -> np.ndarray:
        """The token of each combination."""
        if len(self.row_counts) <= MAX_TOKENS:
            return np.arange(len(self.row_counts))
        edges = self.combination_edges
        return np.unique(edges[:-1] * MAX_TOKENS // edges[-1], return_inverse=True)[1]

    @cached_property
    def token_edges(self) -> np.ndarray:
        """The cumulative row counts of the tokens, starting at 0."""
        return np.cumsum([0, *np.bincount(self.tokens, self.row_counts)])

    def build_vocabulary(self) -> dict[str, Any]:
        """Return this tokenizer's entry of `TableCodec.vocabulary`."""
        counts = np.diff(self.token_edges)
        ranks = list(range(len(counts))) if self.ordered else None
        return {"counts": counts.tolist(), "ranks": ranks, "spans": (np.bincount(self.tokens) > 1).tolist()}

    def encode(self, variables: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's token and position, given all variables of the table."""
        member_values = [variables[index] for index in self.variables]
        indices = build_tuple_index(list(self.values.T)).get_indexer(build_tuple_index(member_values))
        # An unknown combination maps to the first one whose first value is equal or greater.
        first_values, is_unknown = np.nan_to_num(self.values[:, 0], nan=np.inf), indices < 0
        indices[is_unknown] = np.searchsorted(
            first_values[:-1], np.nan_to_num(member_values[0][is_unknown], nan=np.inf)
        )
        tokens = self.tokens[indices]
        midpoints = (self.combination_edges[indices] + self.combination_edges[indices + 1]) / 2
        return tokens, 2 * (midpoints - self.token_edges[tokens]) / np.diff(self.token_edges)[tokens] - 1

    def decode(self, tokens: np.ndarray, positions: np.ndarray) -> list[np.ndarray]:
        """Return the values of each of `self.variables`."""
        fractions = np.clip((positions + 1) / 2, 0, 1 - 1e-9)
        ranks = self.token_edges[tokens] + fractions * np.diff(self.token_edges)[tokens]
        return list(self.values[np.searchsorted(self.combination_edges, ranks, "right") - 1].T)

    def match_tokens(self, variable: int, value: float) -> np.ndarray:
        """Return a mask of the tokens that can decode `variable` to `value`."""
        values = self.values[:, self.variables.index(variable)]
        return np.bincount(self.tokens, np.isnan(values) if np.isnan(value) else values == value) > 0


@dataclass(frozen=True, kw_only=True)
class NumericTokenizer(ABC):
    """Tokenizes one numeric variable. The tokens are its point masses, then its bins, then NaN if it occurs."""

    variables: list[int]
    point_masses: list[float]  # frequent values and sentinels, which are reproduced exactly
    bins: list[list[float]]  # the parameters of each bin, which the subclass defines
    counts: list[int]  # rows per token
    low: float
    high: float
    step: float
    bin_bounds: list[tuple[float, float]] = field(default_factory=list)  # segment bounds; default (low, high)

    @classmethod
    def fit(
        cls,
        index: int,
        values: np.ndarray,
        min_count: int,
        entities: Entities = None,
        conventional: np.ndarray = CONVENTIONAL_NUMBERS,
    ) -> Self:
        """Fit the `values` of variable `index`. Sentinels in `conventional` are exempt from `min_count`."""
        is_known, step = ~np.isnan(values), infer_step(values)
        segmentation = split_segments(values, min_count, step, entities, conventional)
        unique_values, is_frequent = segmentation.unique_values, segmentation.is_frequent
        is_point_mass = is_frequent & cls.mark_point_masses(segmentation.row_counts, is_frequent, min_count)
        point_masses = unique_values[is_point_mass | segmentation.is_sentinel]
        is_exact = np.isin(values, point_masses)
        is_interpolated = is_known & ~is_exact
        if entities is not None:  # A value that only one entity repeats must not become a knot or a component.
            is_interpolated &= mark_first_occurrences(entities, values) | np.isin(values, unique_values[is_frequent])
        total_count = int(is_interpolated.sum() + is_exact.sum())
        bins, bin_bounds = list[list[float]](), list[tuple[float, float]]()
        for (minimum, maximum), bounds in zip(segmentation.ranges, segmentation.bounds, strict=True):
            rows = is_interpolated & (values >= minimum) & (values <= maximum)
            if count_entities(entities, rows) >= min_count:
                segment = values[rows]
                sorted_entities = np.arange(len(segment)) if entities is None else entities[rows][segment.argsort()]
                bins += cls.fit_bins(np.sort(segment).clip(*bounds), sorted_entities, total_count, min_count, step)
                bin_bounds += [bounds] * (len(bins) - len(bin_bounds))
        ends = [*(end for bounds in segmentation.bounds for end in bounds), *segmentation.sentinels.tolist()] or [0.0]
        point_masses = point_masses if len(point_masses) or bins else np.array(ends[:1])
        token_count = len(point_masses) + len(bins) + (not is_known.all())
        tokenizer = cls(
            variables=[index],
            point_masses=point_masses.tolist(),
            bins=bins,
            counts=[1] * token_count,
            low=min(ends),
            high=max(ends),
            step=step,
            bin_bounds=bin_bounds,
        )
        tokens = tokenizer.encode_values(values)[0]
        return replace(tokenizer, counts=np.bincount(tokens, minlength=token_count).clip(1).tolist())

    @staticmethod
    @abstractmethod
    def mark_point_masses(counts: np.ndarray, is_frequent: np.ndarray, min_count: int) -> np.ndarray:
        """Mark the unique values that get a dedicated token, given their row `counts`."""

    @staticmethod
    @abstractmethod
    def fit_bins(
        values: np.ndarray, entities: np.ndarray, total_count: int, min_count: int, step: float
    ) -> list[list[float]]:
        """Fit the sorted `values` of one segment. `total_count` counts the values of all segments."""

    @abstractmethod
    def to_bin_coordinates(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each value's bin index and position."""

    @abstractmethod
    def from_bin_coordinates(self, bin_indices: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Invert `to_bin_coordinates`."""

    @cached_property
    def bounds(self) -> np.ndarray:
        """The lower and the upper bound of each bin's segment, of shape (2, bins)."""
        return np.array(self.bin_bounds or [(self.low, self.high)] * len(self.bins)).T

    @cached_property
    def token_centers(self) -> np.ndarray:
        """The value of each token at position 0."""
        return self.decode(np.arange(len(self.counts)), np.zeros(len(self.counts)))[0]

    def clip_to_segments(self, values: np.ndarray) -> np.ndarray:
        """Clip each value to the nearest segment."""
        lows, highs = np.unique(self.bounds, axis=1)
        segments = np.searchsorted((highs[:-1] + lows[1:]) / 2, values)
        return np.asarray(values.clip(lows[segments], highs[segments]))

    def is_bin(self, tokens: np.ndarray) -> np.ndarray:
        """Mark the tokens that are neither a point mass nor NaN."""
        return (tokens >= len(self.point_masses)) & (tokens < len(self.point_masses) + len(self.bins))

    def build_vocabulary(self) -> dict[str, Any]:
        """Return this tokenizer's entry of `TableCodec.vocabulary`."""
        ranks = self.token_centers.argsort(kind="stable").argsort()
        return {"counts": self.counts, "ranks": ranks.tolist(), "spans": self.is_bin(np.arange(len(ranks))).tolist()}

    def encode(self, variables: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's token and position, given all variables of the table."""
        return self.encode_values(variables[self.variables[0]])

    def encode_values(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each value's token and position."""
        point_masses, is_missing, positions = np.array(self.point_masses), np.isnan(values), np.zeros(len(values))
        tokens = np.searchsorted((point_masses[1:] + point_masses[:-1]) / 2, values)  # the nearest point mass
        if self.bins:
            is_binned = ~is_missing & ~np.isin(values, point_masses)
            bin_indices, positions[is_binned] = self.to_bin_coordinates(self.clip_to_segments(values[is_binned]))
            tokens[is_binned] = len(point_masses) + bin_indices
        return np.where(is_missing, len(self.counts) - 1, tokens), positions

    def decode(self, tokens: np.ndarray, positions: np.ndarray) -> list[np.ndarray]:
        """Return the variable's values, as a list of one array."""
        values = np.array([*self.point_masses, *[np.nan] * (len(self.bins) + 1)])[tokens]
        if (is_binned := self.is_bin(tokens)).any():
            bin_indices = tokens[is_binned] - len(self.point_masses)
            interpolated = self.from_bin_coordinates(bin_indices, positions[is_binned])
            values[is_binned] = round_to_step(interpolated, self.step).clip(*self.bounds[:, bin_indices])
        return [values]

    def match_tokens(self, variable: int, value: float) -> np.ndarray:
        """Return a mask of the tokens that always decode to `value`."""
        is_equal = np.isnan(self.token_centers) if np.isnan(value) else self.token_centers == value
        return np.asarray(is_equal & ~self.is_bin(np.arange(len(self.counts))))


@dataclass(frozen=True, kw_only=True)
class QuantileTokenizer(NumericTokenizer):
    """Uses quantile bins, narrower in the tails. A bin is a list of knots that delimit equiprobable pieces."""

    kind: Literal["bins"] = "bins"

    @staticmethod
    def mark_point_masses(counts: np.ndarray, is_frequent: np.ndarray, min_count: int) -> np.ndarray:
        if is_frequent.sum() <= MAX_POINT_MASSES and counts[is_frequent].sum() >= 0.9 * counts.sum():
            return is_frequent
        fills_bin = counts >= max(counts.sum() / BIN_COUNT, MIN_ROWS_PER_BIN, min_count)
        return mark_spikes(counts, min_count) | fills_bin

    @staticmethod
    def fit_bins(
        values: np.ndarray, entities: np.ndarray, total_count: int, min_count: int, step: float
    ) -> list[list[float]]:
        def count_entities_in_range(start: int, stop: int) -> int:
            """Count the entities in a range of ranks, up to the largest count that affects the result."""
            max_count = min_count * MAX_PIECES_PER_BIN
            count = len(pd.unique(entities[start : min(start + max_count, stop)]))
            return count if count == max_count else len(pd.unique(entities[start:stop]))

        size = len(values)
        bin_count = min(round(BIN_COUNT * (size / total_count) ** 0.5), size // max(MIN_ROWS_PER_BIN, min_count))
        uniform = np.linspace(0, 1, max(bin_count, 1) + 1)
        quantiles = 0.15 * uniform + 0.85 * (1 - np.cos(np.pi * uniform)) / 2
        edges = [0]
        for edge in np.searchsorted(values, values[(quantiles[1:-1] * size).astype(int)]):
            if min(count_entities_in_range(edges[-1], edge), count_entities_in_range(edge, size)) >= min_count:
                edges.append(edge)
        # Ties are spread uniformly over one `step`, so that rounding restores each value's frequency.
        tie_starts, tie_stops = (np.searchsorted(values, values, side) for side in ("left", "right"))
        dequantized = values + step * ((np.arange(size) - tie_starts + 0.5) / (tie_stops - tie_starts) - 0.5)

        def compute_knot(rank: int) -> float:
            """Return a short decimal just below the value at `rank`, so that no real value is stored."""
            return find_shortest_decimal(dequantized[max(rank - 1, 0)], dequantized[min(rank, size - 1)])

        bins = []
        for start, stop in pairwise([*edges, size]):
            piece_count = min(max(count_entities_in_range(start, stop) // min_count, 1), MAX_PIECES_PER_BIN)
            bins.append([compute_knot(round(rank)) for rank in np.linspace(start, stop, piece_count + 1)])
        bins[0][0] = find_shortest_decimal(dequantized[0], dequantized[min_count - 1])
        bins[-1][-1] = find_shortest_decimal(dequantized[-min_count], dequantized[-1])
        return [sorted(knots) for knots in bins]

    @cached_property
    def interpolation_table(self) -> tuple[np.ndarray, np.ndarray]:
        """The coordinates of all knots, and their values. Bin i covers the coordinates [2i, 2i + 1]."""
        coordinates = [2 * index + np.linspace(0, 1, len(knots)) for index, knots in enumerate(self.bins)]
        return np.concatenate(coordinates), np.concatenate(self.bins)

    def to_bin_coordinates(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        # The first bin of a segment starts at the segment's lower bound, which may be below its first knot.
        starts = np.where(np.diff(self.bounds[0]) > 0, self.bounds[0, 1:], [knots[0] for knots in self.bins[1:]])
        bin_indices = np.searchsorted(starts, values, "right")
        return bin_indices, 2 * (np.interp(values, *self.interpolation_table[::-1]) - 2 * bin_indices).clip(0, 1) - 1

    def from_bin_coordinates(self, bin_indices: np.ndarray, positions: np.ndarray) -> np.ndarray:
        return np.asarray(np.interp(2 * bin_indices + (positions + 1) / 2, *self.interpolation_table))


@dataclass(frozen=True, kw_only=True)
class MixtureTokenizer(NumericTokenizer):
    """Mode-specific normalization. A bin is a Gaussian component [weight, μ, σ], and a position is (x − μ) / 4σ."""

    kind: Literal["modes"] = "modes"

    @staticmethod
    def mark_point_masses(counts: np.ndarray, is_frequent: np.ndarray, min_count: int) -> np.ndarray:
        return is_frequent if len(counts) <= 2 * MAX_COMPONENTS else mark_spikes(counts, min_count)

    @staticmethod
    def fit_bins(
        values: np.ndarray, entities: np.ndarray, total_count: int, min_count: int, step: float
    ) -> list[list[float]]:
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.mixture import BayesianGaussianMixture

        mean, std = float(values.mean()), float(values.std()) or step or 1.0
        stride = -(-len(values) // MAX_MIXTURE_SAMPLE)
        sample = (values[::stride, None] - mean) / std
        component_count = min(MAX_COMPONENTS, len(np.unique(sample)), len(sample) // max(MIN_ROWS_PER_BIN, min_count))
        single_gaussian = [[1.0, find_shortest_decimal(mean - std / 4, mean + std / 4), float(f"{std:.1g}")]]
        if component_count < 2:
            return single_gaussian
        mixture = BayesianGaussianMixture(n_components=component_count, weight_concentration_prior=1e-3, random_state=0)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            labels = mixture.fit_predict(sample)
        gaussian_log_likelihood = -np.log(2 * np.pi * np.e * sample.var()) / 2
        if len(sample) * (mixture.score(sample) - gaussian_log_likelihood) < np.log(len(sample)):
            return single_gaussian  # The mixture does not improve the BIC.
        entity_counts = np.bincount(
            labels[mark_first_occurrences(labels, entities[::stride])], minlength=component_count
        )
        means, stds = mean + std * mixture.means_.ravel(), std * mixture.covariances_.ravel() ** 0.5
        components = np.stack([mixture.weights_, means, stds], axis=1)
        return components[entity_counts >= min_count].tolist() or single_gaussian

    def to_bin_coordinates(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        weights, means, stds = np.array(self.bins).T
        z_scores = (values[:, None] - means) / stds
        in_segment = (values[:, None] >= self.bounds[0]) & (values[:, None] <= self.bounds[1])
        bin_indices = np.where(in_segment, np.log(weights / stds) - z_scores**2 / 2, -np.inf).argmax(1)
        return bin_indices, (z_scores[np.arange(len(values)), bin_indices] / STDS_PER_POSITION).clip(-0.99, 0.99)

    def from_bin_coordinates(self, bin_indices: np.ndarray, positions: np.ndarray) -> np.ndarray:
        _, means, stds = np.array(self.bins)[bin_indices].T
        return np.asarray(means + STDS_PER_POSITION * stds * positions)


AnyTokenizer = CategoricalTokenizer | QuantileTokenizer | MixtureTokenizer
