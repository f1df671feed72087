"""Lets an evaluation callback read a Dataset of dicts, with the keys that training accepts."""

from collections.abc import Mapping
from typing import Any

from torch.utils.data import DataLoader, Dataset, IterableDataset

from flowzoo.methods.loader_batches import select_batch_keys


class TupleDataset(Dataset[tuple[Any, ...]]):
    """A view of a Dataset of dicts, whose items are `(x,)` or `(x, label)`."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        item = self.dataset[index]
        return tuple(item[key] for key in select_batch_keys(item))


def convert_dict_examples(data: Any) -> Any:
    """Return a Dataset or DataLoader of dicts as one of tuples. Any other `data` is returned unchanged."""
    dataset: Any = data.dataset if isinstance(data, DataLoader) else data
    if not (isinstance(data, DataLoader | Dataset | list) and hasattr(dataset, "__len__") and len(dataset)):
        return data
    if isinstance(dataset, IterableDataset) or not isinstance(dataset[0], Mapping):
        return data
    if isinstance(data, DataLoader):
        return DataLoader(TupleDataset(dataset), sampler=data.sampler, collate_fn=data.collate_fn)
    return TupleDataset(dataset)
