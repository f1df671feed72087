"""Reads arrays and fits their codec, without importing Lightning."""

from pathlib import Path

from flowzoo.codecs.arrays import StandardizingCodec
from flowzoo.data.array_files import read_tensors
from flowzoo.data.datasets import ArrayDataset, get_chunk_size
from flowzoo.data.splits import ExampleSplits
from flowzoo.modalities.array.value_ranges import require_usable_values
from flowzoo.utils.errors import FlowzooError


class TensorSplits(ExampleSplits):
    """The base of `TensorData`, which documents the arguments."""

    deduplicates = True

    def read_examples(self, path: Path) -> ArrayDataset:
        dataset = read_tensors(path)
        if self.version > 1:  # Version 1 had no range checks, and its runs must still resume.
            require_usable_values(dataset, path)
            if dataset.vectors is not None:
                require_usable_values(ArrayDataset.from_arrays(dataset.vectors, ""), f"the conditions of {path}")
        return dataset

    def read_holdout(self, path: Path, train_dataset: ArrayDataset) -> ArrayDataset:
        dataset = self.read_examples(path)
        if train_dataset.vectors is not None:
            expected, actual = train_dataset.vectors.shape[1:], getattr(dataset.vectors, "shape", ())[1:]
            if actual != expected:
                raise FlowzooError(
                    f"{path} needs conditions of shape {expected} like the training data, got {actual or 'none'}."
                )
        return dataset

    def fit_codec(self, train_dataset: ArrayDataset) -> StandardizingCodec:
        return StandardizingCodec.fit(train_dataset.iterate_chunks(get_chunk_size(train_dataset)))
