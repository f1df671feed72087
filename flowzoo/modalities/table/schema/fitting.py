"""Fits a table's columns and its entities, which depend on each other."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from flowzoo.codecs.table.cells import factorize_cells
from flowzoo.codecs.table.codec import EntityKey
from flowzoo.codecs.table.columns import AnyColumn, CategoricalColumn, DateColumn, NumberColumn, PIIColumn
from flowzoo.codecs.table.entity_counts import Entities, count_entities
from flowzoo.codecs.table.stored_keys import from_stored_dict, to_stored_dict
from flowzoo.modalities.table.raw_table import REDACTION_ATTRIBUTE, RawTable
from flowzoo.modalities.table.schema.column_types import infer_column
from flowzoo.modalities.table.schema.entities import CodedColumn, assign_entities, infer_entity_key
from flowzoo.modalities.table.schema.profile import ColumnProfile
from flowzoo.utils.errors import FlowzooError, format_suggestion
from flowzoo.utils.progress import track_progress

MIN_ROW_COUNT = 10
EntityColumn = str | Literal[False] | None


@dataclass(frozen=True)
class Redaction:
    """The PII columns and the entity key of a DataFrame, inferred before its PII cells were replaced by indices."""

    columns: list[PIIColumn] = field(default_factory=list)
    entity_key: EntityKey | None = None

    def to_attrs(self) -> dict[str, str]:
        """Return the `DataFrame.attrs` that `from_frame` reads."""
        return {REDACTION_ATTRIBUTE: json.dumps(to_stored_dict(self))}

    @classmethod
    def from_frame(cls, frame: pd.DataFrame) -> "Redaction":
        """Return the redaction in `frame.attrs`, or an empty one."""
        return from_stored_dict(cls, json.loads(frame.attrs.get(REDACTION_ATTRIBUTE, "{}")))


@dataclass(frozen=True)
class FittedColumns:
    """The columns of a table, their values of shape (rows, columns), and its entities."""

    columns: list[AnyColumn]
    values: np.ndarray
    entity_key: EntityKey
    entities: Entities


def encode_cells(cells: pd.Series, column: AnyColumn | None = None) -> np.ndarray:
    """Return each cell's index among the unique cells, or −1 if it is missing."""
    codes, unique_values = factorize_cells(cells)
    column = column if isinstance(column, PIIColumn) else PIIColumn(name="", kind="id", dtype="str")
    is_missing = np.append(np.isnan(column.parse_cells(unique_values)), True)
    return np.where(is_missing[codes], -1, codes).astype(np.int32)


def read_entities(frame: pd.DataFrame, key: EntityKey, columns: list[AnyColumn]) -> Entities:
    """Group the rows of `frame` by a known key."""
    by_name, key_names = {str(column.name): column for column in columns}, {key.id_column, *key.static_columns}
    names = {str(name): name for name in frame if str(name) in key_names}
    return assign_entities(key, {text: encode_cells(frame[name], by_name.get(text)) for text, name in names.items()})


def find_entity_key(
    frame: pd.DataFrame, columns: list[AnyColumn], values: np.ndarray, entity_column: EntityColumn
) -> EntityKey:
    """Return the key that `entity_column` names, or else the one stored in a redacted `frame`, or else infer it."""
    names = [str(name) for name in frame]
    if entity_column is False:
        return EntityKey()
    if entity_column is not None and entity_column not in names:
        raise FlowzooError(
            f"data.entity_column='{entity_column}' is not a column. {format_suggestion(entity_column, names)}"
        )
    stored_key = Redaction.from_frame(frame).entity_key
    if stored_key is not None and entity_column in (None, stored_key.id_column):
        return stored_key
    indices, coded_columns = {str(column.name): index for index, column in enumerate(columns)}, []
    for name, cells in frame.items():
        column = columns[indices[str(name)]] if str(name) in indices else None
        if isinstance(column, NumberColumn | DateColumn):
            numbers = values[:, indices[str(name)]]
            coded_column = CodedColumn(str(name), column.kind, pd.factorize(numbers)[0].astype(np.int32), numbers)
        else:
            coded_column = CodedColumn(str(name), column.kind if column else "drop", encode_cells(cells, column))
        coded_columns.append(coded_column)
    return infer_entity_key(coded_columns, entity_column)


def fit_columns(
    raw_table: RawTable, kinds: Mapping[str, Any], min_count: int, entity_column: EntityColumn
) -> FittedColumns:
    """Fit the columns by row, infer the entities from them, and refit the columns whose thresholds count entities."""
    frame, names = raw_table.frame, [str(name) for name in raw_table.frame]
    if unknown := [name for name in kinds if name not in names]:
        raise FlowzooError(
            f"The key '{unknown[0]}' in data.columns is not a column. {format_suggestion(unknown[0], names)}"
        )
    modeled_names = [name for name in frame if kinds.get(str(name)) != "drop"]
    if len(frame) < max(MIN_ROW_COUNT, min_count) or not modeled_names:
        raise FlowzooError(
            f"The table has {len(frame)} rows and {len(modeled_names)} columns. "
            f"At least {max(MIN_ROW_COUNT, min_count)} rows and one column are required."
        )
    redacted = {str(column.name): column for column in Redaction.from_frame(frame).columns}
    values = np.empty((len(frame), len(modeled_names)), order="F")

    def fit_column(index: int, entities: Entities, default_kind: str | None = None) -> AnyColumn:
        name, kind = modeled_names[index], kinds.get(str(modeled_names[index]))
        if str(name) in redacted and kind not in (None, redacted[str(name)].kind):
            raise FlowzooError(
                f"data.columns.{name}={kind} needs the original DataFrame: the stored copy lacks that PII column."
            )
        profile = ColumnProfile(name, frame[name], name in raw_table.text_columns, min_count, entities)
        column = (
            replace(redacted[str(name)], name=name)
            if str(name) in redacted
            else infer_column(profile, kind or default_kind)
        )
        values[:, index] = column.read_factorized(profile.codes, profile.unique_values)
        return column

    columns = [
        fit_column(index, None, "id" if str(modeled_names[index]) == entity_column else None)
        for index in track_progress(range(len(modeled_names)), len(modeled_names), "Reading the columns")
    ]
    key = find_entity_key(frame, columns, values, entity_column)
    if (entities := read_entities(frame, key, columns)) is None:
        return FittedColumns(columns, values, key if entity_column else EntityKey(), None)
    if (entity_count := int(entities.max()) + 1) <= min_count:
        raise FlowzooError(
            f"The rows belong to {entity_count} entities, identified by {key.describe()}, "
            f"but data.min_count={min_count} requires more. If these are not people, set data.entity_column=false."
        )
    for index, column in enumerate(columns):
        if str(column.name) == key.id_column and not isinstance(column, PIIColumn):
            columns[index] = fit_column(index, entities, "id")
        elif isinstance(column, CategoricalColumn) or count_entities(entities, ~np.isnan(values[:, index])) < min_count:
            columns[index] = fit_column(index, entities)
    return FittedColumns(columns, values, key, entities)
