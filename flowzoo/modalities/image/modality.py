"""The image modality."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from flowzoo.modalities.base import Modality
from flowzoo.utils.registry import data_modalities

if TYPE_CHECKING:
    from flowzoo.codecs.space import Space


@data_modalities.register("image")
class ImageModality(Modality):
    """Images in a directory, a zip file or a uint8 array."""

    dataset_name = "images"
    path_priority = -2

    def matches_path(self, path: Path) -> bool:
        return True  # The image reader reports a path that no modality can read.

    def get_config_class(self) -> Any:
        from flowzoo.modalities.image.config import ImageDataConfig

        return ImageDataConfig

    def build_splits(self, config: Any) -> Any:
        from flowzoo.modalities.image.splits import ImageSplits

        return ImageSplits(**config.options)

    def get_finetuning_options(self, space: "Space") -> dict[str, Any]:
        height, width, channels = space.example_shape
        options = {"name": self.dataset_name, "size": (height, width), "channels": channels}
        return options | ({"labels": False} if space.text and not space.labels else {})

    def get_evaluator_class(self) -> Any:
        from flowzoo.modalities.image.evaluator import ImageEvaluator

        return ImageEvaluator

    def get_writer_class(self) -> Any:
        from flowzoo.modalities.image.writer import ImageWriter

        return ImageWriter

    def get_reporter_class(self) -> Any:
        from flowzoo.modalities.image.reporter import ImageReporter

        return ImageReporter
