"""Counts by entity. `entities` holds each row's entity index; None means that each row is a separate entity."""

import numpy as np
import pandas as pd

Entities = np.ndarray | None


def select_entities(entities: Entities, rows: np.ndarray | slice) -> Entities:
    """Return the entity indices of `rows`."""
    return None if entities is None else entities[rows]


def count_entities(entities: Entities, mask: np.ndarray) -> int:
    """Count the entities that have a row in `mask`."""
    return int(mask.sum()) if entities is None else len(pd.unique(entities[mask]))


def combine_codes(*columns: np.ndarray) -> np.ndarray:
    """Return a dense index for each row's combination of values. Missing values equal each other."""
    combined = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        codes, unique_values = pd.factorize(column, use_na_sentinel=False)
        combined = pd.factorize(combined * len(unique_values) + codes)[0]
    return combined


def mark_first_occurrences(*columns: np.ndarray) -> np.ndarray:
    """Mark the first row of each combination of values."""
    return ~pd.Index(combine_codes(*columns)).duplicated()


def count_entities_by_code(codes: np.ndarray, entities: Entities) -> np.ndarray:
    """Return the number of entities that have each non-negative code."""
    return np.bincount(codes if entities is None else codes[mark_first_occurrences(codes, entities)])


def get_entity_extremes(values: np.ndarray, entities: Entities) -> tuple[np.ndarray, np.ndarray]:
    """Return the entities' finite minima and maxima, each in ascending order."""
    finite = np.isfinite(values)
    if entities is None:
        return (ordered := np.sort(values[finite])), ordered
    groups = pd.Series(values[finite]).groupby(entities[finite], sort=False)
    return np.sort(groups.min().to_numpy()), np.sort(groups.max().to_numpy())
