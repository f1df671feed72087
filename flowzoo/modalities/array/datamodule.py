"""The DataModule of numeric arrays, such as audio features or robot actions."""

from flowzoo.data.base import ExampleData
from flowzoo.modalities.array.splits import TensorSplits
from flowzoo.utils.registry import datasets


@datasets.register("tensors")
class TensorData(TensorSplits, ExampleData):
    """Numbers of shape (N, ...), with optional labels and continuous conditions.

    Args:
        path: An `.npz` or `.npy` file, an array, a tuple of arrays or a Dataset.
        holdout: The fraction of examples in the validation split, or the path of a separate validation set.
        labels: Whether to condition on labels. By default they are used if there are at least two classes.
        batch_size: The global batch size, which is sharded across ranks.
        seed: The seed of the example order. It does not affect the split.
    """
