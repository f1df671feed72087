"""Examples as they are stored on disk or in memory, before encoding."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import numpy as np

from flowzoo.utils.errors import FlowzooError, format_list
from flowzoo.utils.files import hash_values


def get_fixed_permutation(count: int) -> np.ndarray:
    """Return a constant permutation of range(count). RandomState's stream is stable across NumPy versions."""
    return np.random.RandomState(0).permutation(count)


class RowSource(Protocol):
    """An array, a memory map, or files that are decoded on demand."""

    def __len__(self) -> int: ...
    def __getitem__(self, indices: Any, /) -> Any: ...
    @property
    def shape(self) -> tuple[int, ...]: ...


@dataclass(frozen=True)
class ArrayDataset:
    """A subset of the rows of `values`, with their annotations. Subsets reference the same arrays.

    Attributes:
        values: All examples, shape (row_count, *shape). The annotation arrays are aligned with it.
        key: A hash that changes whenever the content does.
        rows: The rows of `values` that belong to this dataset.
        labels: An index into `label_names` for each row.
        label_names: The class names.
        vectors: A continuous condition or one caption for each row.
        captions: A list of all captions for each row.
        names: The file name of each row.
    """

    values: RowSource
    key: str
    rows: np.ndarray
    labels: np.ndarray | None = None
    label_names: tuple[str, ...] = ()
    vectors: np.ndarray | None = None
    captions: np.ndarray | None = None
    names: Sequence[str] = ()

    @classmethod
    def from_arrays(cls, values: RowSource, key: str, labels: Any = None, vectors: np.ndarray | None = None) -> Self:
        """Build a dataset of all rows of `values`.

        Args:
            values: The examples, shape (row_count, *shape).
            key: A hash of `values`. Caches and resumed runs use it to detect changes.
            labels: One class name or integer per example.
            vectors: Continuous conditions, shape (row_count, ...).
        """
        dataset = cls(values, key, np.arange(len(values)), vectors=vectors)
        return dataset if labels is None else dataset.with_labels(labels)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one example. It is empty for images of mixed shapes."""
        return tuple(self.values.shape[1:])

    @property
    def label_counts(self) -> tuple[int, ...]:
        """The number of examples with each label."""
        if self.labels is None:
            return ()
        return tuple(np.bincount(self.labels[self.rows], minlength=len(self.label_names)).tolist())

    def get_item_name(self, row: int) -> str:
        """Return the file name of a row of `values`, or else its index as text."""
        return self.names[row] if self.names else str(row)

    def get_examples(self, indices: np.ndarray | slice) -> tuple[np.ndarray, np.ndarray | None, np.ndarray | None]:
        """Return the values, labels and vectors at `indices` of this dataset."""
        return self.values[self.rows[indices]], *self.get_conditions(indices)

    def get_conditions(self, indices: np.ndarray | slice) -> tuple[np.ndarray | None, np.ndarray | None]:
        """Return the labels and vectors at `indices` of this dataset."""
        rows = self.rows[indices]
        return None if self.labels is None else self.labels[rows], None if self.vectors is None else self.vectors[rows]

    def iterate_chunks(self, size: int, indices: range | None = None) -> Iterator[np.ndarray]:
        """Yield the values at `indices` (by default all) in chunks of `size` rows."""
        indices = range(len(self)) if indices is None else indices
        for start in range(indices.start, indices.stop, size):
            yield self.values[self.rows[start : min(start + size, indices.stop)]]

    def split_subset(self, count: int) -> tuple[Self, Self]:
        """Return the remainder and a subset of `count` examples, which depends only on the dataset's length."""
        order = get_fixed_permutation(len(self))
        # The two strings are part of the keys in stored models.
        remainder, subset = (
            replace(self, rows=self.rows[np.sort(indices)], key=hash_values(self.key, name, count))
            for name, indices in (("rest", order[count:]), ("chosen", order[:count]))
        )
        return remainder, subset

    def split_validation(self, count: int) -> tuple[Self, Self | None]:
        """Split off up to `count` validation examples, such that every label keeps a training example."""
        train, validation = self.split_subset(count)
        if self.labels is None:
            return train, validation
        is_trained_label = np.isin(self.labels[validation.rows], self.labels[train.rows])
        if is_trained_label.all():
            return train, validation
        moved_rows = validation.rows[~is_trained_label].tolist()
        train = replace(train, rows=np.union1d(train.rows, moved_rows), key=hash_values(train.key, moved_rows))
        validation = replace(
            validation, rows=validation.rows[is_trained_label], key=hash_values(validation.key, moved_rows)
        )
        return train, validation or None

    def split_validation_groups(self, groups: np.ndarray, count: int) -> tuple[Self, Self | None]:
        """Split off up to `count` entire groups, such that every label keeps a training example.

        `groups` has one group identifier for each example.
        """
        identifiers = np.unique(groups)
        is_validation = np.isin(groups, identifiers[get_fixed_permutation(len(identifiers))[:count]])
        if self.labels is not None:
            labels = self.labels[self.rows]
            is_validation &= ~np.isin(groups, groups[~np.isin(labels, labels[~is_validation])])
        return self.split_by_mask(is_validation)

    def split_by_mask(self, is_validation: np.ndarray) -> tuple[Self, Self | None]:
        """Return the training and validation splits of a boolean mask. An empty validation split is None."""
        return self.select_rows(~is_validation), self.select_rows(is_validation) if is_validation.any() else None

    def select_rows(self, mask: np.ndarray) -> Self:
        """Return the examples for which the boolean `mask` is true."""
        if mask.all():
            return self
        return replace(self, rows=self.rows[mask], key=hash_values(self.key, np.packbits(mask).tobytes().hex()))

    def subsample(self, count: int) -> Self:
        """Return a deterministic subset of at most `count` examples."""
        return self if len(self) <= count else self.split_subset(count)[1]

    def subsample_vectors(self, count: int) -> np.ndarray | None:
        """Return the vectors of a deterministic subset of at most `count` examples."""
        return None if self.vectors is None else self.vectors[self.subsample(count).rows]

    def with_labels(self, labels: Any) -> Self:
        """Return a copy with `labels`: one class name or integer for each row of `values`."""
        names, indices = np.unique(labels, return_inverse=True)
        return replace(self, labels=indices, label_names=tuple(str(name) for name in names))

    def drop_labels(self) -> Self:
        """Return a copy without labels."""
        return replace(self, labels=None, label_names=())

    def remap_labels(self, names: Sequence[str], source_description: str) -> Self:
        """Return a copy whose labels index `names`, or without labels if `names` is empty."""
        if not names or self.labels is None:
            return self.drop_labels()
        if unknown_names := set(self.label_names) - set(names):
            raise FlowzooError(
                f"The labels {format_list(sorted(unknown_names))} are not among those of {source_description}: "
                f"{format_list(names, 20)}."
            )
        index_by_name = {name: index for index, name in enumerate(names)}
        labels = np.array([index_by_name[name] for name in self.label_names])[self.labels]
        return replace(self, labels=labels, label_names=tuple(names))


def get_chunk_size(dataset: ArrayDataset) -> int:
    """Return the number of examples in a chunk of about four million values."""
    return max(2**22 // math.prod(dataset.shape), 1)
