"""Equal examples within a dataset: accidental duplicates, and point masses of the distribution."""

import hashlib
import math
from collections.abc import Iterable, Iterator

import numpy as np

from flowzoo.data.datasets import ArrayDataset, get_chunk_size

MIN_POINT_MASS_COUNT, MIN_POINT_MASS_FRACTION = 20, 0.02
MAX_DISCRETE_WIDTH, MAX_DISCRETE_LEVELS = 32, 256
MAX_SPARSE_NONZERO_COUNT, MAX_SPARSE_VALUES = 4, 2**28


def group_duplicates(chunks: Iterable[np.ndarray]) -> np.ndarray:
    """Return, for each example, the index of the first example that equals it."""
    first_index: dict[bytes, int] = {}
    groups: list[int] = []
    for chunk in chunks:
        # Adding 0 turns -0.0 into 0.0.
        for example in np.ascontiguousarray(chunk + 0 if chunk.dtype.kind == "f" else chunk).reshape(len(chunk), -1):
            groups.append(first_index.setdefault(hashlib.sha1(example, usedforsecurity=False).digest(), len(groups)))
    return np.array(groups)


def can_be_discrete(dataset: ArrayDataset) -> bool:
    """Return whether examples can repeat by chance, which requires narrow or sparse (e.g. one-hot) arrays."""
    width = math.prod(dataset.shape)
    if len(dataset.shape) >= 3 or width <= MAX_DISCRETE_WIDTH:
        return len(dataset.shape) < 3
    if width * len(dataset) > MAX_SPARSE_VALUES:  # `find_point_masses` loads the values into memory.
        return False
    values = dataset.subsample(64).get_examples(slice(None))[0]
    return bool(np.count_nonzero(values) <= MAX_SPARSE_NONZERO_COUNT * len(values))


def find_point_masses(groups: np.ndarray, values: np.ndarray | None) -> np.ndarray:
    """Return a mask of the examples that are point masses of the distribution, which a correct model also repeats.

    These are examples that are far more frequent than the others (a blank tile, a row of zeros), and the repeated
    rows of a discrete array. `groups` comes from `group_duplicates`; `values` is None unless `can_be_discrete`.
    """
    counts = np.bincount(groups)[groups]
    unique_indices = np.unique(groups)
    is_frequent = counts >= max(MIN_POINT_MASS_COUNT, MIN_POINT_MASS_FRACTION * len(groups))
    if values is None:
        return is_frequent & (counts > 4 * np.median(counts[unique_indices]))
    level_count = max(len(np.unique(column)) for column in values[unique_indices].reshape(len(unique_indices), -1).T)
    is_discrete = level_count <= min(len(unique_indices) / 2, MAX_DISCRETE_LEVELS) or (
        np.median(counts) >= MIN_POINT_MASS_COUNT and np.ptp(counts) > 0  # A replicated dataset has equal counts.
    )
    return counts > 1 if is_discrete else is_frequent


def group_accidental_duplicates(*datasets: ArrayDataset) -> np.ndarray:
    """Run `group_duplicates` on the concatenated `datasets`. Each example of a point mass is a separate group."""
    dtype = np.result_type(*(dataset.values[dataset.rows[:1]].dtype for dataset in datasets))

    def iterate_chunks() -> Iterator[np.ndarray]:
        for dataset in datasets:
            yield from (chunk.astype(dtype, copy=False) for chunk in dataset.iterate_chunks(get_chunk_size(dataset)))

    groups, indices = group_duplicates(iterate_chunks()), np.arange(sum(map(len, datasets)))
    if (groups == indices).all():
        return groups
    values = np.concatenate(list(iterate_chunks())) if can_be_discrete(datasets[0]) else None
    return np.where(find_point_masses(groups, values), indices, groups)
