"""The splits and extension points of `ExampleData`."""

from pathlib import Path

import numpy as np
import pytest

from flowzoo import FlowzooError, TensorData
from flowzoo.codecs.arrays import StandardizingCodec
from flowzoo.data.base import ExampleData
from flowzoo.data.datasets import ArrayDataset


class TextMatrixData(ExampleData):
    def read_examples(self, path):
        return ArrayDataset.from_arrays(np.loadtxt(path), key=path.read_text())

    def fit_codec(self, train_dataset):
        return StandardizingCodec.fit(train_dataset.iterate_chunks(100))


def test_validation_split_is_independent_of_seed():
    first, second = (TensorData(np.arange(50.0), holdout=0.2, seed=seed) for seed in (0, 1))
    assert len(first.validation_dataset) == 10
    assert np.array_equal(first.validation_dataset.rows, second.validation_dataset.rows)
    assert sorted([*first.train_dataset.rows, *first.validation_dataset.rows]) == list(range(50))


def test_subclass_needs_only_read_examples_and_fit_codec():
    values = np.arange(24.0).reshape(12, 2)
    np.savetxt("train.txt", values[:8])
    np.savetxt("validation.txt", values[8:])
    data = TextMatrixData("train.txt", holdout="validation.txt", batch_size=8)
    (train_batch,), (validation_batch,) = data.train_dataloader(), data.val_dataloader()
    np.testing.assert_allclose(np.sort(data.space.codec.decode(train_batch.x), axis=0), values[:8], atol=1e-5)
    np.testing.assert_allclose(data.space.codec.decode(validation_batch.x), values[8:], atol=1e-5)
    assert data.holdout_path == Path("validation.txt")


def test_changing_splits_invalidates_encoded_examples():
    data = TensorData(np.arange(50.0), holdout=0.2, batch_size=10)
    assert len(data.resident_examples) == 40
    data.set_holdout(0.4)
    assert len(data.resident_examples) == 30
    data.set_splits(subset := data.validation_dataset.subsample(10), None)
    np.testing.assert_allclose(
        np.sort(data.space.codec.decode(data.get_train_batch(0).x)[:, 0]), subset.rows, atol=1e-4
    )


def test_validation_file_without_training_conditions_is_rejected():
    np.save("validation.npy", np.arange(5.0))
    data = TensorData((np.arange(20.0), np.ones((20, 3))), holdout="validation.npy")
    with pytest.raises(FlowzooError, match=r"conditions of shape \(3,\).*got none"):
        _ = data.validation_dataset
