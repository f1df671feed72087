"""Reads a table and fits its codec, without importing Lightning."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self, cast

import numpy as np

from flowzoo.codecs.table.codec import TableCodec
from flowzoo.codecs.table.columns import PIIColumn
from flowzoo.codecs.table.entity_counts import Entities, select_entities
from flowzoo.config.schema import MIN_COUNT, ColumnKind, PositiveInt
from flowzoo.data.datasets import ArrayDataset, get_fixed_permutation
from flowzoo.data.splits import ExampleSplits
from flowzoo.modalities.table.readers.frames import describe_source, read_source
from flowzoo.modalities.table.readers.region import TableReadOptions
from flowzoo.modalities.table.schema.fitting import EntityColumn, fit_columns, read_entities
from flowzoo.modalities.table.schema.summary import describe_columns
from flowzoo.utils.errors import FlowzooError


@dataclass(frozen=True)
class TableDataset(ArrayDataset):
    """Table rows. `entities` has the entity index of each row of `values`, or is None."""

    entities: Entities = None

    @classmethod
    def from_values(cls, values: np.ndarray, entities: Entities) -> Self:
        """Build a dataset of all rows, keyed by the hash of `values`."""
        key = hashlib.sha256(np.asfortranarray(values).T.data).hexdigest()
        return cls(values, key, np.arange(len(values)), entities=entities)

    def split_validation(self, count: int) -> tuple[Self, Self | None]:
        """Split off entire entities with about `count` rows in total."""
        if self.entities is None:
            return super().split_validation(count)
        entities = self.entities[self.rows]
        sizes = np.bincount(entities)
        order = get_fixed_permutation(len(sizes))
        order = order[np.argsort(sizes[order] > count / 2, kind="stable")]  # One large entity must not fill the split.
        entity_count = min(int(np.searchsorted(sizes[order].cumsum(), count)) + 1, len(sizes) - 1)
        return self.split_by_mask(np.isin(entities, order[:entity_count]))


def get_entities(dataset: ArrayDataset) -> Entities:
    """Return the entity index of each row of a table's split."""
    return select_entities(cast(TableDataset, dataset).entities, dataset.rows)


class TableSplits(ExampleSplits):
    """The base of `TableData`, which documents the arguments."""

    def __init__(
        self,
        path: Any,
        *,
        holdout: float | str | Path | None = None,
        target: str | None = None,
        columns: dict[str, ColumnKind] | None = None,
        entity_column: EntityColumn = None,
        min_count: PositiveInt = MIN_COUNT,
        numbers: Literal["bins", "modes"] = "bins",
        header: bool | None = None,
        sheet: str | None = None,
        decimal: Literal[".", ","] | None = None,
        encoding: str | None = None,
        batch_size: int = 512,
        seed: int = 0,
    ) -> None:
        super().__init__(path, holdout=holdout, labels=False, batch_size=batch_size, seed=seed)
        self.target, self.column_kinds, self.min_count = target, columns or {}, min_count
        self.numbers, self.read_options = numbers, TableReadOptions(header, sheet, decimal, encoding)
        self.entity_column, self.is_restored = entity_column, False
        self.table: TableCodec | None = None
        self.uncovered_fractions: dict[str, float] = {}  # Per column, the cells that a model's codec cannot represent.

    def read_dataset(self) -> ArrayDataset:
        """Apply the model's codec if one is set. Otherwise fit one on all rows, so the split makes no category rare."""
        raw_table = read_source(self.source, self.read_options)
        if self.table:
            values = self.table.read_frame(raw_table.frame, describe_source(self.source))
            self.uncovered_fractions = self.table.compute_uncovered_fractions(raw_table.frame, values)
            entities = read_entities(raw_table.frame, self.table.entity_key, self.table.columns)
        else:
            fitted = fit_columns(raw_table, self.column_kinds, self.min_count, self.entity_column)
            values, entities = fitted.values, fitted.entities
            del raw_table
            table = TableCodec.fit(fitted.columns, values, self.min_count, self.numbers == "modes", entities)
            self.table = replace(table, entity_key=fitted.entity_key)
        if self.target is not None:
            index = self.table.get_column_index(self.target)
            if isinstance(column := self.table.columns[index], PIIColumn):
                raise FlowzooError(
                    f"The target '{self.target}' is classified as PII ({column.kind}). "
                    f"If it is not, set data.columns.{self.target}=category, or number."
                )
        return TableDataset.from_values(values, entities)

    def read_holdout(self, source: Any, train_dataset: ArrayDataset | None = None) -> ArrayDataset:
        """Read another table that has the same columns."""
        table, frame = self.fit_codec(None), read_source(source, self.read_options).frame
        values = table.read_frame(frame, describe_source(source))
        return TableDataset.from_values(values, read_entities(frame, table.entity_key, table.columns))

    def fit_codec(self, train_dataset: ArrayDataset | None) -> TableCodec:
        if self.table is None:
            _ = self.splits
        assert self.table is not None
        return self.table

    def describe_examples(self) -> str:
        return self.fit_codec(None).describe_examples()

    def format_summary(self) -> str:
        entities, key = cast(TableDataset, self.train_dataset).entities, self.fit_codec(None).entity_key
        if entities is None:
            return super().format_summary()
        return f"{super().format_summary()}; {entities.max() + 1:,} entities, identified by {key.describe()}"

    def format_details(self) -> list[list[str]]:
        """Return a header and the kind and values of each column."""
        rows = cast(TableDataset, self.train_dataset)
        return describe_columns(self.fit_codec(None), np.asarray(rows.values), self.min_count, rows.entities)
