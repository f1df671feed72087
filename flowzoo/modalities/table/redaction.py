"""Removes PII from a DataFrame before a copy of it is persisted."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from flowzoo.codecs.table.codec import TableCodec
from flowzoo.codecs.table.columns import PIIColumn
from flowzoo.config.schema import MIN_COUNT
from flowzoo.modalities.table.readers.frames import read_source
from flowzoo.modalities.table.schema.fitting import Redaction, encode_cells, find_entity_key, fit_columns


def redact_frame(frame: pd.DataFrame, data_section: Mapping[str, Any], table: TableCodec | None = None) -> pd.DataFrame:
    """Replace PII and dropped columns by indices. `TableData` infers the same columns and split from the result.

    `table` is the codec of the teacher or init model, if any, which then determines the column types.
    """
    raw_table, entity_column = read_source(frame), data_section.get("entity_column")
    if table is None:
        kinds, min_count = data_section.get("columns") or {}, data_section.get("min_count") or MIN_COUNT
        fitted = fit_columns(raw_table, kinds, min_count, entity_column)
        columns, entity_key = fitted.columns, fitted.entity_key
    else:
        columns = table.columns
        entity_key = find_entity_key(
            raw_table.frame, columns, table.read_frame(raw_table.frame, "The DataFrame"), entity_column
        )
    redacted, columns_by_name = raw_table.frame.copy(), {str(column.name): column for column in columns}
    for name, cells in raw_table.frame.items():
        if isinstance(column := columns_by_name.get(str(name)), PIIColumn | None):
            codes = pd.Series(encode_cells(cells, column), dtype="Int64")
            redacted[name] = codes.mask(codes < 0)
    redacted.attrs = Redaction([column for column in columns if isinstance(column, PIIColumn)], entity_key).to_attrs()
    return redacted
