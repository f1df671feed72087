"""The array modality."""

from pathlib import Path
from typing import Any

from flowzoo.modalities.base import Modality
from flowzoo.utils.registry import data_modalities


@data_modalities.register("array")
class ArrayModality(Modality):
    """Numeric arrays in an `.npz` or `.npy` file that are not uint8 images."""

    dataset_name = "tensors"
    path_priority = -1

    def matches_path(self, path: Path) -> bool:
        from flowzoo.data.array_files import ARRAY_SUFFIXES, read_values_header
        from flowzoo.modalities.image.readers.sets import is_image_array

        return (
            path.is_file() and path.suffix.lower() in ARRAY_SUFFIXES and not is_image_array(*read_values_header(path))
        )

    def get_config_class(self) -> Any:
        from flowzoo.modalities.array.config import ArrayDataConfig

        return ArrayDataConfig

    def build_splits(self, config: Any) -> Any:
        from flowzoo.modalities.array.splits import TensorSplits

        return TensorSplits(**config.options)

    def get_evaluator_class(self) -> Any:
        from flowzoo.modalities.array.evaluator import ArrayEvaluator

        return ArrayEvaluator

    def get_writer_class(self) -> Any:
        from flowzoo.modalities.array.writer import ArrayWriter

        return ArrayWriter

    def get_reporter_class(self) -> Any:
        from flowzoo.modalities.array.reporter import ArrayReporter

        return ArrayReporter
