"""The column distances of a synthetic table, against values computed from their definitions."""

import numpy as np
import pytest

from flowzoo.modalities.table.metrics.statistics import TableFeatureEncoder, compute_shape_errors


def test_shape_errors_count_ties_and_missing_values():
    train = np.array([[1, 1, 0], [2, 2, 0], [2, 3, 1], [4, 4, 1]], float)
    rows = np.array([[2, np.nan, 0], [2, np.nan, 0], [2, np.nan, 0], [2, 4, np.nan]])
    # The CDFs differ most at 1 (by 1/4) and below all values (by 3/4). The category frequencies differ by 1/2 in all.
    assert compute_shape_errors(rows, TableFeatureEncoder(train, np.array([True, True, False]))) == pytest.approx(
        [0.25, 0.75, 0.5]
    )
