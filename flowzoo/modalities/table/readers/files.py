"""Selects a table reader by file suffix, and reads and writes the typed formats Parquet and Feather."""

from pathlib import Path

import pandas as pd
import pyarrow as pa
from pyarrow import dataset, feather, parquet

from flowzoo.codecs.table.cells import convert_to_native_dtype
from flowzoo.data.size_limits import check_decompressed_size
from flowzoo.modalities.table.raw_table import REDACTION_ATTRIBUTE, RawTable
from flowzoo.modalities.table.readers.delimited import read_delimited
from flowzoo.modalities.table.readers.region import TableReadOptions, validate_column_names
from flowzoo.modalities.table.readers.workbooks import read_excel
from flowzoo.modalities.table.suffixes import ARROW_SUFFIXES, EXCEL_SUFFIXES
from flowzoo.utils.errors import FlowzooError


def read_table(path: Path, options: TableReadOptions | None = None) -> RawTable:
    """Read a table file in the format that its suffix indicates. The default is delimited text."""
    if not path.is_file():
        raise FlowzooError(f"{path} is not a file. Expected a CSV, TSV, Parquet or Excel file.")
    suffix, options = path.suffix.lower(), options or TableReadOptions()
    if suffix in ARROW_SUFFIXES:
        raw_table = read_arrow(path)
    else:
        raw_table = (read_excel if suffix in EXCEL_SUFFIXES else read_delimited)(path, options)
    if raw_table.frame.empty:
        raise FlowzooError(f"{path} contains no rows.")
    return raw_table


def require_declared_size(path: Path, is_parquet: bool) -> None:
    """Check the column count and decoded size of a Parquet or Feather file from its metadata."""
    try:
        source = dataset.dataset(path, format="parquet" if is_parquet else "feather")
    except pa.ArrowInvalid:
        return  # The file is damaged, which `read_arrow` reports, or is Feather V1, which is never compressed.
    validate_column_names(source.schema.names, path)
    declared_bytes = 8 * source.count_rows() * len(source.schema)  # Run-length encoding hides the decoded size.
    if is_parquet:
        row_groups = next(source.get_fragments()).row_groups
        declared_bytes = max(declared_bytes, sum(group.total_byte_size for group in row_groups))
    check_decompressed_size(path, declared_bytes, "Save a sample of its rows.", in_memory=True)


def read_arrow(path: Path) -> RawTable:
    """Read a Parquet or Feather file. Named index levels become columns."""
    is_parquet = path.suffix.lower() in ARROW_SUFFIXES[:2]
    try:
        require_declared_size(path, is_parquet)
        table = (parquet if is_parquet else feather).read_table(path)
    except (pa.ArrowException, OSError) as error:
        raise FlowzooError(f"{path} is damaged, or its format does not match its suffix: {str(error)[:200]}") from error
    validate_column_names(table.column_names, path)
    try:
        frame = table.to_pandas()
    except TypeError:  # pandas cannot parse the metadata that it writes for some Arrow types.
        frame = table.to_pandas(ignore_metadata=True)
    frame = frame.reset_index(drop=not all(frame.index.names))
    integer_types = {field.name: field.type for field in table.schema if pa.types.is_integer(field.type)}
    for name in frame:
        if str(name) in integer_types and frame[name].dtype.kind == "f":  # pandas casts integers with nulls to float.
            dtype = str(integer_types[str(name)]).title().replace("Ui", "UI")
            frame[name] = pd.array(table[str(name)].to_pylist(), dtype=dtype)
    object_names = frame.attrs.get("boxed", [])
    return RawTable(frame.astype({name: object for name in frame if str(name) in object_names}))


def write_frame(frame: pd.DataFrame, path: Path) -> None:
    """Save a DataFrame, without its index, as a Feather file that only the user can read."""
    validate_column_names(list(frame), "The DataFrame")
    names = frame.columns if frame.columns.dtype.kind == "i" else frame.columns.map(str)
    typed_frame = pd.DataFrame(
        {name: convert_to_native_dtype(cells).array for name, (_, cells) in zip(names, frame.items(), strict=True)}
    )
    typed_frame.attrs["boxed"] = [str(name) for name, cells in frame.items() if cells.dtype == object]
    typed_frame.attrs |= {key: value for key, value in frame.attrs.items() if key == REDACTION_ATTRIBUTE}
    feather.write_feather(typed_frame, path)
    path.chmod(0o600)
