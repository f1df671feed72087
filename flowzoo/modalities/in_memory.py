"""Resolves data of any modality, given as a path or as a Python object, to a path."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from flowzoo.data.in_memory import (
    ARRAY_SERIALIZER,
    Serializer,
    get_data_directory,
    is_dataframe,
    materialize_to_path,
    write_by_digest,
)
from flowzoo.modalities.lookup import find_modality, list_modalities
from flowzoo.utils import registry

if TYPE_CHECKING:
    from flowzoo.modalities.base import Modality


def find_serializer(data: Any) -> Serializer:
    """Return the serializer of the first modality that accepts `data`, or else that of arrays and Datasets."""
    return next(filter(None, (modality.get_serializer(data) for modality in list_modalities())), ARRAY_SERIALIZER)


def resolve_data_path(data: Any) -> Path:
    """Return the path of `data`. In-memory data is written to a file that is removed when this process exits."""
    if isinstance(data, str | Path):
        return Path(data).expanduser()
    return materialize_to_path(data, find_serializer(data))


def locate_samples(samples: Any) -> Any:
    """Return the path of a sample set. A DataFrame stays in memory, since it may contain PII."""
    return samples if is_dataframe(samples) else resolve_data_path(samples)


def find_sample_modality(location: Any) -> "Modality":
    """Return the modality of a result of `locate_samples`."""
    modality: Modality = registry.data_modalities.get("table")() if is_dataframe(location) else find_modality(location)
    return modality


def persist_data(data: Any) -> Path:
    """Return the path of training data. In-memory data is kept on disk for resuming, evaluation and distillation."""
    if isinstance(data, str | Path):
        return Path(data).expanduser()
    return write_by_digest(data, get_data_directory(), find_serializer(data))


def locate_training_data(data: Any) -> tuple[Any, str]:
    """Return a DataFrame, or else None, and the value of `data.path`. A DataFrame is persisted later, without PII."""
    return (data, "DataFrame") if is_dataframe(data) else (None, str(persist_data(data)))
