"""The table modality."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from flowzoo.modalities.base import Modality
from flowzoo.modalities.table.suffixes import TABLE_SUFFIXES
from flowzoo.utils.errors import FlowzooError
from flowzoo.utils.registry import data_modalities

if TYPE_CHECKING:
    from flowzoo.data.base import ExampleData
    from flowzoo.data.in_memory import Serializer
    from flowzoo.methods.base import Method
    from flowzoo.models.sampling.sampler import Sampler


@data_modalities.register("table")
class TableModality(Modality):
    """One table in a delimited text file, a workbook or an Arrow file."""

    dataset_name = "table"
    path_priority = -1
    allows_cpu_bfloat16 = False

    def matches_path(self, path: Path) -> bool:
        return path.suffix.lower() in TABLE_SUFFIXES and not path.is_dir()

    def get_config_class(self) -> Any:
        from flowzoo.modalities.table.config import TableDataConfig

        return TableDataConfig

    def build_splits(self, config: Any) -> Any:
        from flowzoo.modalities.table.splits import TableSplits

        return TableSplits(**config.options)

    def get_serializer(self, data: Any) -> "Serializer | None":
        from flowzoo.data.in_memory import Serializer, is_dataframe

        if not is_dataframe(data):
            return None
        from flowzoo.modalities.table.readers.files import write_frame

        return Serializer(write_frame, ".feather")

    def validate_init_model(self, model: "Sampler", method_class: type["Method"]) -> None:
        if (kind := model.generator.kind) != method_class.table_generator_kind:
            raise FlowzooError(
                f"The init model is of the kind '{kind}', which this recipe does not train. "
                f"Expected '{method_class.table_generator_kind}'."
            )

    def describe_schema(self, datamodule: "ExampleData") -> list[list[str]]:
        return datamodule.format_details()

    def get_evaluator_class(self) -> Any:
        from flowzoo.modalities.table.evaluator import TableEvaluator

        return TableEvaluator

    def get_writer_class(self) -> Any:
        from flowzoo.modalities.table.writer import TableWriter

        return TableWriter

    def get_reporter_class(self) -> Any:
        from flowzoo.modalities.table.reporter import TableReporter

        return TableReporter
