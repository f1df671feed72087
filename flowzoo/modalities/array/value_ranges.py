"""Values that standardization cannot handle: overflowing magnitudes, no-data markers and extreme outliers."""

from typing import Any

import numpy as np

from flowzoo.data.datasets import ArrayDataset, get_chunk_size
from flowzoo.utils.errors import FlowzooError
from flowzoo.utils.logs import logger

MIN_MAGNITUDE, MAX_MAGNITUDE = 1e-150, 1e150  # Their squares are within the range of float64.
FLOAT_MARKERS = (float(np.finfo(np.float32).max), 9.969209968386869e36)  # The defaults of GDAL and netCDF.
# With either sign: runs of nines, the limits of integer types, and CMIP's and GrADS's fill values.
COMMON_MARKERS = (*(10**digits - 1 for digits in range(3, 10)), 999.9, 9999.9, 32767, 32768, 65535)
COMMON_MARKERS += (2**31 - 1, 2**31, 2**32 - 1, 2**63, 1e20, 1e30, 9.99e8)
# Thresholds on an extreme value's distance from the other values of its column, in units of their range.
MARKER_WARNING_GAP, MARKER_ERROR_GAP, OUTLIER_WARNING_GAP, OUTLIER_ERROR_GAP = 1, 100, 1e3, 1e6
MIN_EXAMPLE_COUNT = 10  # With fewer rows, two values are often close by chance.
MISSING_DATA_HINT = "If it marks missing data, remove those examples or impute the values."


def matches_markers(values: np.ndarray, markers: tuple[float, ...]) -> np.ndarray:
    """Return a mask of the `values` whose magnitude equals one of `markers`."""
    return np.asarray(np.isclose(abs(values)[..., None], markers, rtol=1e-6, atol=0).any(-1))


def measure_bounds(dataset: ArrayDataset, excluded: np.ndarray | None = None) -> np.ndarray:
    """Return each column's minimum and maximum, as (2, columns). Values equal to the `excluded` bounds are skipped."""
    lower: Any = np.inf
    upper: Any = -np.inf
    for chunk in dataset.iterate_chunks(get_chunk_size(dataset)):
        values = np.asarray(chunk, np.float64).reshape(len(chunk), -1)
        mask = True if excluded is None else (values != excluded[0]) & (values != excluded[1])
        lower = np.minimum(lower, values.min(0, where=mask, initial=np.inf))
        upper = np.maximum(upper, values.max(0, where=mask, initial=-np.inf))
    return np.stack([lower, upper])


def measure_gaps(bounds: np.ndarray, inner_bounds: np.ndarray) -> np.ndarray:
    """Return each bound's distance to the other values divided by their range; 0 for under three distinct values."""
    # The opposite bound belongs to the other values, unless it is a marker too.
    opposite_bounds = np.where(
        matches_markers(bounds, COMMON_MARKERS) & (inner_bounds[0] < inner_bounds[1]), inner_bounds, bounds
    )[::-1]
    with np.errstate(all="ignore"):
        return np.where(
            np.isfinite(inner_bounds) & (bounds != 0),
            abs(bounds - inner_bounds) / abs(opposite_bounds - inner_bounds),
            0,
        )


def require_usable_values(dataset: ArrayDataset, source: object) -> None:
    """Reject values that would overflow or dominate the standard deviation. Log suspected no-data markers."""
    bounds = measure_bounds(dataset)

    def describe_value(mask: np.ndarray) -> str:
        side, column = np.argwhere(mask)[0]
        index = ", ".join(map(str, np.unravel_index(column, dataset.shape)))
        return f"The value {bounds[side, column]:.10g} at index [{index}] of the examples in {source}"

    if (is_huge := (abs(bounds) > MAX_MAGNITUDE) | matches_markers(bounds, FLOAT_MARKERS)).any():
        raise FlowzooError(
            f"{describe_value(is_huge)} is too large to train on. {MISSING_DATA_HINT} Otherwise rescale the data."
        )
    # Tiny columns among ordinary ones, such as the tail of a Gaussian pulse, are zero for practical purposes.
    if (is_tiny := (abs(bounds).max() < MIN_MAGNITUDE) & (bounds != 0) & (bounds[0] < bounds[1])).any():
        raise FlowzooError(f"{describe_value(is_tiny)} is too small to standardize. Rescale the data.")
    if len(dataset) < MIN_EXAMPLE_COUNT:
        return
    gaps, is_marker = measure_gaps(bounds, measure_bounds(dataset, bounds)), matches_markers(bounds, COMMON_MARKERS)

    def describe_gap(mask: np.ndarray) -> str:
        return f"{describe_value(mask)} is {gaps[mask][0]:.3g} times the range of the other values away from them"

    # A sparse column, such as a spectrogram's bin or a class probability, can have a tiny range below its maximum.
    is_extreme_outlier = (gaps > OUTLIER_ERROR_GAP) & (abs(bounds) > max(OUTLIER_ERROR_GAP * np.median(abs(bounds)), 1))
    if (is_invalid := is_extreme_outlier | (is_marker & (gaps > MARKER_ERROR_GAP))).any():
        raise FlowzooError(f"{describe_gap(is_invalid)}, so standardization would collapse them. {MISSING_DATA_HINT}")
    if (is_suspicious := gaps > np.where(is_marker, MARKER_WARNING_GAP, OUTLIER_WARNING_GAP)).any():
        logger.info(f"{describe_gap(is_suspicious)}, and is treated as a valid value. {MISSING_DATA_HINT}")
