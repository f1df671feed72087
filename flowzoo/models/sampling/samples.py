"""Batches of decoded samples."""

from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from flowzoo.utils.progress import ProgressTask


@dataclass(frozen=True)
class Samples:
    """A batch of samples in the user's units.

    Attributes:
        values: The samples, of shape (batch_size, *example_shape).
        labels: Indices into the model's labels, of shape (batch_size,).
        nfe: The NFE summed over the batch. 0 under rejection sampling, which does not count it.
        prompts: The prompt of each sample.
    """

    values: np.ndarray
    labels: np.ndarray | None
    nfe: int
    prompts: np.ndarray | None = None

    @classmethod
    def concatenate_batches(cls, batches: Sequence[Self]) -> Self:
        """Join `batches` of one model."""

        def join_arrays(*arrays: np.ndarray | None) -> np.ndarray | None:
            return None if arrays[0] is None else np.concatenate([array for array in arrays if array is not None])

        return cls(
            np.concatenate([batch.values for batch in batches]),
            join_arrays(*(batch.labels for batch in batches)),
            sum(batch.nfe for batch in batches),
            join_arrays(*(batch.prompts for batch in batches)),
        )

    def select_rows(self, indices: np.ndarray) -> Self:
        """Return the samples at `indices`. The NFE still includes the discarded samples."""
        labels, prompts = (None if array is None else array[indices] for array in (self.labels, self.prompts))
        return replace(self, values=self.values[indices], labels=labels, prompts=prompts)


def track_progress(batches: Iterable[Samples], sample_count: int) -> Generator[Samples, None, None]:
    """Yield `batches`, and display the progress toward `sample_count` samples."""
    with ProgressTask("Sampling") as bar:
        completed_count = 0
        bar.update_progress(0)
        for batch in batches:
            yield batch
            completed_count += len(batch.values)
            bar.update_progress(completed_count / sample_count)
