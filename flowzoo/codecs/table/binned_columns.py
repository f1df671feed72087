"""Detects columns that are a step function of a number or a date, such as an age group or a month."""

from dataclasses import dataclass

import numpy as np

from flowzoo.codecs.table.derived_columns import MIN_ROW_COUNT, subsample_rows
from flowzoo.codecs.table.entity_counts import Entities, count_entities_by_code, select_entities
from flowzoo.codecs.table.rounding import find_shortest_decimal


@dataclass(frozen=True)
class BinnedColumn:
    """Column `target` is `bin_values[i]` where column `source` is in [thresholds[i - 1], thresholds[i])."""

    target: int
    source: int
    thresholds: list[float]
    bin_values: list[float]

    def compute_target(self, values: np.ndarray) -> np.ndarray:
        """Return the target column. Where the source is missing, it keeps its generated value."""
        source_values = values[:, self.source]
        target_values = np.array(self.bin_values)[np.searchsorted(self.thresholds, source_values, "right")]
        return np.where(np.isnan(source_values), values[:, self.target], target_values)


def fit_binned_column(
    values: np.ndarray, source: int, target: int, unit: float, min_count: int, entities: Entities
) -> BinnedColumn | None:
    """Fit `target` as a step function of `source`. Returns None if it is not one, or an inner bin is too small."""
    rows = values[:, source].argsort()[: (~np.isnan(values[:, source])).sum()]
    x, y = values[rows, source], values[rows, target]
    is_start = np.diff(y, prepend=np.inf) != 0
    starts = np.flatnonzero(is_start)
    bin_sizes = count_entities_by_code(is_start.cumsum() - 1, select_entities(entities, rows))
    splits_tie = (x[starts[1:]] == x[starts[1:] - 1]).any()
    if np.isnan(y).any() or splits_tie or bin_sizes[1:-1].min(initial=len(y)) < min_count:
        return None
    starts = starts[bin_sizes >= min_count]  # Only the first and the last bin can be below `min_count`.
    if len(starts) < 2:
        return None
    thresholds = [
        unit * find_shortest_decimal(x[start - 1] / unit, np.nextafter(x[start] / unit, np.inf)) for start in starts[1:]
    ]
    return BinnedColumn(target, source, np.minimum(thresholds, x[starts[1:]]).tolist(), y[starts].tolist())


def find_binned_columns(
    values: np.ndarray, source_units: dict[int, float], targets: list[int], min_count: int, entities: Entities
) -> list[BinnedColumn]:
    """Find the binned columns among `targets`.

    `source_units` maps each candidate source to the unit in which its thresholds are rounded.
    """
    sample, by_target = subsample_rows(values), dict[int, BinnedColumn]()
    cardinalities = {index: len(np.unique(sample[:, index])) for index in source_units}
    for source in sorted(source_units, key=lambda index: -cardinalities[index]):
        rows = sample[~np.isnan(sample[:, source])]
        if source in by_target or len(rows) < MIN_ROW_COUNT:
            continue
        change_counts = (np.diff(rows[rows[:, source].argsort()][:, targets], axis=0) != 0).sum(0)
        is_candidate = (change_counts > 0) & (change_counts < cardinalities[source] / 2)
        for target in np.array(targets, int)[is_candidate].tolist():
            if target in by_target or any(binned.source == target for binned in by_target.values()):
                continue
            if binned := fit_binned_column(values, source, target, source_units[source], min_count, entities):
                by_target[target] = binned
    return list(by_target.values())
