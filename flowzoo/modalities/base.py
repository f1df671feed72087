"""The `Modality` protocol: the components that differ between kinds of data."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from flowzoo.modalities.lookup import build_registered_dataset

if TYPE_CHECKING:
    from flowzoo.codecs.space import Space
    from flowzoo.config.schema import DataConfig
    from flowzoo.data.base import ExampleData
    from flowzoo.data.in_memory import Serializer
    from flowzoo.data.splits import ExampleSplits
    from flowzoo.methods.base import Method
    from flowzoo.models.sampling.sampler import Sampler


class Modality:
    """One kind of data. Each component is imported on first use, so sampling does not import Lightning.

    A subclass sets `dataset_name`, implements `matches_path`, and is registered in `flowzoo.data_modalities` under the
    name in its codec's `modality`. The other methods have defaults that suit numeric arrays.

    Attributes:
        dataset_name: The entry of `flowzoo.datasets` that reads this modality's paths.
        path_priority: If several modalities match a path, the one with the highest priority reads it.
            The built-in modalities have negative priorities.
        allows_cpu_bfloat16: Whether a large network may train in bfloat16 on a CPU by default.
    """

    dataset_name: ClassVar[str]
    path_priority: ClassVar[int] = 0
    allows_cpu_bfloat16: ClassVar[bool] = True

    def matches_path(self, path: Path) -> bool:
        """Return whether `path`, which may not exist, is data of this modality."""
        raise NotImplementedError

    def get_config_class(self) -> type["DataConfig"]:
        """Return the schema of this modality's `data` section."""
        from flowzoo.config.schema import DataConfig

        return DataConfig

    def build_datamodule(self, config: "DataConfig") -> "ExampleData":
        """Return the DataModule for `config`, an instance of `get_config_class()`."""
        return build_registered_dataset(self.dataset_name, config)

    def build_splits(self, config: "DataConfig") -> "ExampleSplits":
        """Return the data that `flowzoo data inspect` describes. An override avoids the import of Lightning."""
        return self.build_datamodule(config)

    def get_serializer(self, data: Any) -> "Serializer | None":
        """Return the file format of the Python object `data`, or None if its type is not specific to this modality."""
        return None

    def get_finetuning_options(self, space: "Space") -> dict[str, Any]:
        """Return the `data` keys that convert new data to `space`, the space of an init model."""
        return {}

    def validate_init_model(self, model: "Sampler", method_class: type["Method"]) -> None:
        """Raise a FlowzooError if `method_class` cannot continue the training of `model`."""

    def describe_schema(self, datamodule: "ExampleData") -> list[list[str]]:
        """Return text rows about what was inferred from the data. They are printed before training starts."""
        return []

    def get_evaluator_class(self) -> Any:
        """Return the class that computes the metrics of samples. The default accepts any numeric examples."""
        from flowzoo.modalities.evaluators import ExampleEvaluator

        return ExampleEvaluator

    def get_writer_class(self) -> Any:
        """Return the class that writes samples to files."""
        from flowzoo.modalities.writer import Writer

        return Writer

    def get_reporter_class(self) -> Any:
        """Return the class that renders previews and report sections."""
        from flowzoo.reporting.reporter import Reporter

        return Reporter
