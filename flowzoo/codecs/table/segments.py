"""Splits a numeric variable at wide gaps, so that sentinels stay exact and no value is generated in a gap."""

from dataclasses import dataclass

import numpy as np

from flowzoo.codecs.table.entity_counts import Entities, count_entities_by_code, select_entities
from flowzoo.codecs.table.rounding import compute_safe_bounds

NEIGHBOR_COUNT = 10  # unique values whose extent a gap is compared with
MIN_GAP_TO_NEIGHBORS, MIN_GAP_TO_RANGE = 2.0, 0.05
# Conventional sentinels identify no entity, so they are exempt from `min_count`.
CONVENTIONAL_NUMBERS = np.array(
    [
        -1.0,
        *(
            sign * (10**digits - 1) / 10**decimals
            for sign in (-1, 1)
            for digits in range(2, 13)
            for decimals in (0, 1, 2)
        ),
    ]
)
CONVENTIONAL_DATES = np.array(
    [
        "0001-01-01",
        "1753-01-01",
        "1899-12-30",
        "1900-01-01",
        "1970-01-01",
        "2099-12-31",
        "2999-12-31",
        "9999-01-01",
        "9999-09-09",
        "9999-12-31",
    ],
    "datetime64[D]",
)


@dataclass(frozen=True)
class Segmentation:
    """The unique values of a variable, in ascending order, and the segments that they form."""

    unique_values: np.ndarray
    row_counts: np.ndarray
    is_frequent: np.ndarray  # whether at least `min_count` entities have the value
    is_sentinel: np.ndarray
    ranges: list[tuple[float, float]]  # the minimum and maximum of each segment that may be interpolated
    bounds: list[tuple[float, float]]  # the safe bounds of each of `ranges`

    @property
    def sentinels(self) -> np.ndarray:
        """The unique values that are reproduced exactly instead of interpolated."""
        return np.asarray(self.unique_values[self.is_sentinel])


def find_segment_starts(unique_values: np.ndarray) -> np.ndarray:
    """Return the indices of the values that follow a gap much wider than the spacing on one of its sides."""
    window = min(NEIGHBOR_COUNT, len(unique_values) // 2)
    if window < 2:
        return np.zeros(0, int)
    extents = unique_values[window:] - unique_values[:-window]
    padding = np.full(window, np.inf)
    neighbors = np.minimum(np.append(padding, extents[:-1]), np.append(extents[1:], padding))
    low, high = np.quantile(unique_values, [0.25, 0.75], method="nearest")
    threshold = np.maximum(MIN_GAP_TO_NEIGHBORS * neighbors, 2 * MIN_GAP_TO_RANGE * (high - low))
    return np.flatnonzero(np.diff(unique_values) > threshold) + 1


def split_segments(
    values: np.ndarray, min_count: int, step: float, entities: Entities, conventional: np.ndarray = CONVENTIONAL_NUMBERS
) -> Segmentation:
    """Split `values` at wide gaps.

    A segment with few unique values or entities is not interpolated: its frequent or `conventional` values
    become sentinels.
    """
    is_known = ~np.isnan(values)
    values, entities = values[is_known], select_entities(entities, is_known)
    unique_values, row_counts = np.unique(values, return_counts=True)

    def count_entities_by_label(labels: np.ndarray) -> np.ndarray:
        """Count the entities of each label, given a label for each unique value."""
        if entities is None:  # The row counts suffice, without a pass over the rows.
            return np.bincount(labels, row_counts)
        return count_entities_by_code(labels[np.searchsorted(unique_values, values)], entities)

    is_frequent = count_entities_by_label(np.arange(len(unique_values))) >= min_count
    is_storable = is_frequent | np.isin(unique_values, conventional)
    starts = find_segment_starts(unique_values)
    labels = np.searchsorted(starts, np.arange(len(unique_values)), "right")
    sizes, entity_counts = np.bincount(labels), count_entities_by_label(labels)
    is_large = (sizes >= NEIGHBOR_COUNT) & (entity_counts > 2 * min_count)
    is_large[sizes.argmax() if len(sizes) else []] = True
    is_sentinel = ~is_large[labels] & is_storable
    ranges, bounds = [], []
    for label in np.flatnonzero(is_large):
        first, last = np.searchsorted(labels, [label, label + 1]) - [0, 1]
        if last - first > NEIGHBOR_COUNT:  # A frequent end value may be a sentinel at a moderate distance.
            for end, direction in ((first, 1), (last, -1)):
                spacings = abs(np.diff(unique_values[end::direction][: NEIGHBOR_COUNT + 1]))
                is_sentinel[end] = is_frequent[end] and spacings[0] > 5 * np.median(spacings)
            first, last = first + is_sentinel[first], last - is_sentinel[last]
        rows = (values >= unique_values[first]) & (values <= unique_values[last])
        ranges.append((float(unique_values[first]), float(unique_values[last])))
        bounds.append(compute_safe_bounds(values[rows], min_count, step, select_entities(entities, rows)))
    return Segmentation(unique_values, row_counts, is_frequent, is_sentinel, ranges, bounds)
