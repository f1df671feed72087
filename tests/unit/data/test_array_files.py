"""Reading arrays from files and from Python objects."""

import numpy as np
import pytest
import torch

from flowzoo import FlowzooError, TensorData
from flowzoo.data.in_memory import materialize_to_path


def test_dataset_and_equivalent_arrays_give_identical_file():
    x, labels, vectors = torch.randn(9, 2, 3), torch.arange(9) % 2, torch.randn(9, 4)
    dataset = torch.utils.data.TensorDataset(x, labels, vectors)
    assert materialize_to_path(dataset) == materialize_to_path((x, labels, vectors))
    data = TensorData(dataset, holdout=0, batch_size=4)
    for actual, expected in zip(data.train_dataset.get_examples(slice(None)), (x, labels, vectors), strict=True):
        assert np.array_equal(actual, expected.numpy())
    batch = data.get_train_batch(0)
    assert batch.x.shape == (4, 2, 3) and batch.condition["vector"].shape == (4, 5)
    assert set(batch.condition["label"].tolist()) <= {0, 1}


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"arr_0": np.array([[1.0], [np.nan]])}, "Example 1 .* non-finite"),
        ({"arr_0": np.zeros((3, 2)), "arr_1": np.zeros(2)}, "there are 3 examples"),
        ({"arr_0": np.array([{}, {}])}, "Python objects"),
        ({"arr_0": np.zeros((0, 2))}, "no examples"),
        ({"arr_0": np.zeros(3, complex)}, "real numbers"),
        ({"first": np.zeros(3), "second": np.zeros(3)}, "no arr_0"),
    ],
)
def test_invalid_arrays_are_rejected(arrays, message):
    np.savez("invalid.npz", **arrays)
    with pytest.raises(FlowzooError, match=message):
        _ = TensorData("invalid.npz").train_dataset
