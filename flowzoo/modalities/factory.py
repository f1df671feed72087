"""Builds a DataModule from a `data` section, a path or data in memory."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flowzoo.config.schema import DataConfig
from flowzoo.config.validation import parse_data_config
from flowzoo.data.in_memory import locate_persisted_data
from flowzoo.modalities.in_memory import resolve_data_path
from flowzoo.modalities.lookup import build_registered_dataset, find_modality, list_modalities
from flowzoo.utils.errors import FlowzooError

if TYPE_CHECKING:
    from flowzoo.data.base import ExampleData
    from flowzoo.data.splits import ExampleSplits
    from flowzoo.modalities.base import Modality


def build_datamodule(source: Any, **overrides: Any) -> "ExampleData":
    """Return the DataModule of the data set in `data.name`, or else of the modality that matches `data.path`.

    Args:
        source: A `DataConfig`, a mapping of `data` keys, a path, or a DataFrame, array, tuple of arrays or Dataset.
        **overrides: `data` keys that replace those of `source`. None unsets a key.
    """
    modality, config = resolve_data_config(source, overrides)
    return modality.build_datamodule(config) if modality else build_registered_dataset(str(config.name), config)


def build_splits(source: Any) -> "ExampleSplits":
    """Like `build_datamodule`, but the result may only read and describe the data, which needs no Lightning."""
    modality, config = resolve_data_config(source, {})
    return modality.build_splits(config) if modality else build_datamodule(config)


def resolve_data_config(source: Any, overrides: Mapping[str, Any]) -> tuple["Modality | None", DataConfig]:
    """Return the modality of `source` and its typed config. The modality is None for other registered data sets."""
    if isinstance(source, DataConfig):
        source = source.model_dump()
    keys = source if isinstance(source, Mapping) else {"path": str(resolve_data_path(source))}
    config = DataConfig(**{**keys, **overrides})
    if config.path and (path := locate_persisted_data(Path(config.path))) != Path(config.path):
        config.path = str(path)
    if config.name:
        modality = next((entry for entry in list_modalities() if entry.dataset_name == config.name), None)
        if modality is None:
            return None, config
    elif config.path:
        modality = find_modality(config.path)
    else:
        raise FlowzooError("The recipe needs data: set data.path=..., or a data.name from `flowzoo list`.")
    return modality, parse_data_config(config, modality.get_config_class(), modality.dataset_name)
