"""Decimal precision of values, and rounded bounds that reveal no individual value."""

import numpy as np

from flowzoo.codecs.table.entity_counts import Entities, get_entity_extremes

MAX_DECIMALS = 12


def count_decimals(values: np.ndarray) -> int | None:
    """Return the number of decimals that represents all finite `values`, or None if it exceeds MAX_DECIMALS."""
    values = values[np.isfinite(values)]
    is_float32 = bool((values.astype(np.float32) == values).all()) if (abs(values) < 1e38).all() else False
    for decimals in range(MAX_DECIMALS + 1):
        rounded = values.round(decimals)
        if np.allclose(rounded.astype(np.float32) if is_float32 else rounded, values, rtol=1e-15, atol=0):
            return decimals
    return None


def compute_resolution(values: np.ndarray) -> float:
    """Return the value of the last decimal digit of `values`, such as 0.01, or 0 if they are not rounded."""
    decimals = count_decimals(values)
    return 0.0 if decimals is None else 10.0**-decimals


def infer_step(values: np.ndarray) -> float:
    """Return the greatest common divisor of the finite `values`, such as 0.25, or 0 if they are not rounded."""
    values = np.unique(values[np.isfinite(values)])
    decimals = count_decimals(values)
    if decimals is None or not len(values) or abs(values).max() * 10.0**decimals > 2**53:
        return 0.0
    return float(np.gcd.reduce((values * 10**decimals).round().astype(np.int64)) or 1) / 10**decimals


def round_to_step(values: np.ndarray, step: float) -> np.ndarray:
    """Round to multiples of `step`, without the floating-point error of 3 × 0.1. A `step` of 0 does not round."""
    return ((values / step).round() * step).round(count_decimals(np.array([step])) or 0) + 0.0 if step else values


def find_shortest_decimal(low: float, high: float) -> float:
    """Return a number in the open interval (low, high) with minimal significant digits, or `low` if there is none."""
    low, high = float(low), float(high)
    if low == high or low < 0 < high:
        return max(low, 0.0) if low < high else low
    max_exponent = int(np.log10(max(abs(low), abs(high)))) + 1
    for exponent in range(max_exponent, max_exponent - 15, -1):
        if low < (candidate := round((low + high) / 2, -exponent)) < high:
            return candidate
    return low


def compute_safe_bounds(
    values: np.ndarray, min_count: int, step: float, entities: Entities = None
) -> tuple[float, float]:
    """Return bounds, rounded to `step`, that at least `min_count` entities reach or exceed on each side."""
    minima, maxima = get_entity_extremes(values, entities)
    # With one value per entity, up to 2 * `min_count` entities leave no range between the bounds.
    if len(minima) <= min_count or (len(minima) <= 2 * min_count and (minima == maxima).all()):
        center = find_shortest_decimal(np.quantile(minima, 0.25), np.quantile(maxima, 0.75)) if len(minima) else 0.0
        return (float(round_to_step(np.array(center), step)),) * 2
    lowest, highest = minima[[min_count - 1, min_count]], maxima[[-min_count - 1, -min_count]]
    low, high = round_to_step(
        np.array([find_shortest_decimal(*lowest), find_shortest_decimal(*highest)]), step
    ).tolist()
    # A value that `min_count` entities share identifies none of them.
    low = lowest[0] if (minima == lowest[0]).sum() >= min_count else low
    high = highest[1] if (maxima == highest[1]).sum() >= min_count else high
    return float(low), float(max(low, high))
