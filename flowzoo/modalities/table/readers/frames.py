"""Reads a table from a path or a DataFrame."""

from pathlib import Path
from typing import Any

import pandas as pd

from flowzoo.codecs.table.cells import convert_to_native_dtype
from flowzoo.modalities.table.raw_table import RawTable
from flowzoo.modalities.table.readers.files import read_table
from flowzoo.modalities.table.readers.region import TableReadOptions, validate_column_names
from flowzoo.utils.errors import FlowzooError


def describe_source(source: Any) -> str:
    """Return the name of a path or DataFrame for messages."""
    return "The DataFrame" if isinstance(source, pd.DataFrame) else str(source)


def read_source(source: Any, options: TableReadOptions | None = None) -> RawTable:
    """Read a file, or a DataFrame without its index. A DataFrame is not written to disk."""
    if isinstance(source, str | Path):
        return read_table(Path(source).expanduser(), options)
    if not isinstance(source, pd.DataFrame):
        raise FlowzooError(f"A table must be a path or a pandas DataFrame, got {type(source).__name__}.")
    validate_column_names(list(source), "The DataFrame")
    if source.empty:
        raise FlowzooError("The DataFrame contains no rows.")
    frame = source.reset_index(drop=True)
    frame.columns = frame.columns if frame.columns.dtype.kind == "i" else frame.columns.map(str)
    for name in (name for name in frame if frame[name].dtype != object):
        frame[name] = convert_to_native_dtype(frame[name])
    return RawTable(frame)
