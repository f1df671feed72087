"""The order of training examples. It is a function of the seed and the step, so resuming needs no loader state."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor


class Batch(NamedTuple):
    """One rank's shard of a global batch.

    Attributes:
        x: Encoded examples of shape (stop - start, *space.shape), or None for methods that need no data.
        condition: The encoded conditions, each with one row per example.
        start: The index of the shard's first row in the global batch.
        stop: The index after the shard's last row.
        total: The size of the global batch.
        noise: The noise that a teacher maps to `x`, if the examples are generated pairs.
    """

    x: Tensor | None
    condition: dict[str, Tensor]
    start: int
    stop: int
    total: int
    noise: Tensor | None = None


def get_shard_range(row_count: int, rank: int, world_size: int) -> range:
    """Return one rank's rows. The shards cover `row_count` rows in order, without padding or overlap."""
    return range(row_count * rank // world_size, row_count * (rank + 1) // world_size)


@lru_cache(maxsize=4)
def get_epoch_permutation(example_count: int, seed: int, epoch: int) -> np.ndarray:
    """Return the order of the examples in `epoch`."""
    return np.random.default_rng([seed, 0, epoch]).permutation(example_count)


def get_batch_indices(step: int, batch_size: int, example_count: int, seed: int) -> np.ndarray:
    """Return the example indices of a global batch. Batches span epoch boundaries, so all have `batch_size` rows."""
    start, stop = step * batch_size, (step + 1) * batch_size
    segments = []
    for epoch in range(start // example_count, math.ceil(stop / example_count)):
        offset = epoch * example_count
        segments.append(get_epoch_permutation(example_count, seed, epoch)[max(start - offset, 0) : stop - offset])
    return np.concatenate(segments)


class BatchLoader:
    """Yields `batch_count` consecutive batches, starting at the index that `get_first_index` returns.

    With `prefetch`, a background thread prepares the next batch.
    """

    def __init__(
        self,
        get_batch: Callable[[int], Batch],
        get_first_index: Callable[[], int],
        batch_count: int,
        prefetch: bool = False,
    ) -> None:
        self.get_batch, self.get_first_index = get_batch, get_first_index
        self.batch_count, self.prefetch = batch_count, prefetch

    def __len__(self) -> int:
        return self.batch_count

    def __iter__(self) -> Iterator[Batch]:
        indices = range(first_index := self.get_first_index(), first_index + self.batch_count)
        if not self.prefetch:
            yield from map(self.get_batch, indices)
            return
        with ThreadPoolExecutor(1) as executor:
            next_future = executor.submit(self.get_batch, first_index)
            for index in indices:
                future, next_future = next_future, executor.submit(self.get_batch, index + 1)
                yield future.result()

    # Lightning treats a loader with these two methods as resumable in the middle of an epoch.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass
