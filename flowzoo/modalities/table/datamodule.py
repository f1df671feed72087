"""The DataModule of tables: CSV, TSV, Parquet and Excel files, and DataFrames."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any

from torch import Tensor

from flowzoo.codecs.space import Space
from flowzoo.codecs.table.codec import EntityKey, TableCodec
from flowzoo.data.base import ExampleData
from flowzoo.modalities.table.readers.frames import describe_source, read_source
from flowzoo.modalities.table.schema.fitting import find_entity_key
from flowzoo.modalities.table.schema.swapping import swap_static_values
from flowzoo.modalities.table.splits import TableSplits, get_entities
from flowzoo.utils.errors import FlowzooError, format_list
from flowzoo.utils.logs import logger
from flowzoo.utils.registry import datasets

MAX_UNCOVERED_FRACTION = 0.2


@datasets.register("table")
class TableData(TableSplits, ExampleData):
    """One table from a CSV, TSV, Parquet or Excel file, or a DataFrame.

    Args:
        path: The file, or a DataFrame, whose index is ignored.
        holdout: The fraction of rows in the validation split, or the path of a separate validation table.
        target: The column that the utility metrics predict.
        columns: Column kinds by name, which override the inferred ones.
        entity_column: The column that identifies the rows of one entity. It is inferred by default.
        min_count: The minimum number of occurrences for a value to be stored in the model.
        numbers: The encoding of numbers: quantile "bins" for a flow, or "modes" for IT-GAN.
        header: Whether the first row contains the column names. It is inferred by default.
        sheet: The sheet of a workbook. The default is the largest.
        decimal: The decimal mark. It is inferred by default.
        encoding: The text encoding. It is inferred by default.
        batch_size: The global batch size, which is sharded across ranks.
        seed: The seed of the row order. It does not affect the split.
    """

    def apply_space(self, space: Space, model_description: str, is_finetuning: bool = False) -> None:
        if not isinstance(space.codec, TableCodec):
            raise FlowzooError(f"The data is a table, which does not fit {model_description}.")
        if self.is_restored or space is vars(self).get("space"):
            return
        if is_finetuning:  # Fine-tuning data has different entities.
            space = replace(space, codec=replace(space.codec, entity_key=self.infer_entity_key(space.codec)))
        self.table, self.space = space.require_codec(TableCodec), space
        self.clear_cached_properties(ExampleData.splits, ExampleData.encoded_examples, ExampleData.resident_examples)
        _ = self.splits

    def infer_entity_key(self, table: TableCodec) -> EntityKey:
        """Find the columns that identify entities in this data, read with the codec `table`."""
        frame = read_source(self.source, self.read_options).frame
        values = table.read_frame(frame, describe_source(self.source))
        return find_entity_key(frame, table.columns, values, self.entity_column)

    def restore_space(self, state: dict[str, Any]) -> None:
        """Use the checkpoint's codec, and thus its split, instead of inferring them again."""
        if state["codec"]["kind"] == TableCodec.kind:  # Otherwise the run's fingerprint check reports the mismatch.
            self.apply_space(Space.from_state(state), "the checkpoint")
            self.is_restored = True

    @cached_property
    def encoded_examples(self) -> Tensor:
        """All training rows, with the static values of repeated entities swapped."""
        encoded = super().encoded_examples
        if (entities := get_entities(self.train_dataset)) is not None:
            swap_static_values(self.fit_codec(None), encoded.numpy(), entities, self.min_count)
        return encoded

    @property
    def max_host_bytes(self) -> float:
        """Unlimited: swapping static values requires the entire encoded table."""
        return math.inf

    def check_coverage(self, model_description: str) -> None:
        """Report or reject cells outside the categories and bounds of the model's codec."""
        fractions = self.uncovered_fractions
        if column_list := format_list(
            f"{name} ({fraction:.0%})" for name, fraction in fractions.items() if fraction > 0.02
        ):
            message = f"These columns exceed the fixed categories or bounds of {model_description}: {column_list}."
            if max(fractions.values()) > MAX_UNCOVERED_FRACTION:
                raise FlowzooError(f"{message} Train from scratch instead.")
            logger.info(message)

    @property
    def features(self) -> int:
        """The input and output width of a flow's network."""
        return self.space.codec.network_shape[0]
