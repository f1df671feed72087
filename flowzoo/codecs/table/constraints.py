"""Constraints on decoded rows, which sampling enforces by rejection."""

from dataclasses import dataclass
from itertools import permutations

import numpy as np

from flowzoo.codecs.table.derived_columns import MIN_ROW_COUNT, subsample_rows


@dataclass(frozen=True)
class RangeConstraint:
    """The bounds of a column that is computed from several variables, whose separate bounds do not imply them."""

    column: int
    low: float
    high: float


def find_inequality_constraints(values: np.ndarray, columns: list[int]) -> list[tuple[int, int]]:
    """Find the pairs (lower, upper) of `columns` whose ranges overlap, and where lower <= upper in every row."""

    def is_ordered(rows: np.ndarray, lower: int, upper: int) -> bool:
        return not (rows[:, lower] > rows[:, upper]).any() and (rows[:, lower] <= rows[:, upper]).sum() >= MIN_ROW_COUNT

    sample = subsample_rows(values)
    pairs = (pair for pair in permutations(columns, 2) if is_ordered(sample, *pair) and is_ordered(values, *pair))
    return [(lower, upper) for lower, upper in pairs if np.nanmax(values[:, lower]) > np.nanmin(values[:, upper])]
