"""Finds modalities and data sets in their registries."""

from pathlib import Path
from typing import TYPE_CHECKING

from flowzoo.utils import registry
from flowzoo.utils.errors import FlowzooError

if TYPE_CHECKING:
    from flowzoo.codecs.space import Space
    from flowzoo.config.schema import DataConfig
    from flowzoo.data.base import ExampleData
    from flowzoo.modalities.base import Modality


def get_modality(space: "Space") -> "Modality":
    """Return the modality of the data that `space` encodes."""
    modality: Modality = registry.data_modalities.get(space.modality)()
    return modality


def list_modalities() -> list["Modality"]:
    """Return all modalities, including those of installed plugins, by descending `path_priority`."""
    registry.load_entry_points()
    modalities: list[Modality] = [
        registry.data_modalities.get(name)() for name in registry.data_modalities.list_names()
    ]
    return sorted(modalities, key=lambda modality: -modality.path_priority)


def find_modality(path: str | Path) -> "Modality":
    """Return the modality that reads `path`. Plugins take precedence, and images are the fallback."""
    return next(modality for modality in list_modalities() if modality.matches_path(Path(path).expanduser()))


def build_registered_dataset(name: str, config: "DataConfig") -> "ExampleData":
    """Call the entry `name` of `flowzoo.datasets` with the options in `config`."""
    from flowzoo.data.base import ExampleData

    datamodule = registry.datasets.get(name)(**registry.datasets.validate_options(name, config.options, "data"))
    if not isinstance(datamodule, ExampleData):
        raise FlowzooError(
            f"The data set '{name}' must return an ImageData, a TensorData or another ExampleData, "
            f"got {type(datamodule).__name__}."
        )
    return datamodule
