"""Reads a table from an Excel or ODS workbook."""

import math
import warnings
import zipfile
from contextlib import suppress
from pathlib import Path

import pandas as pd

from flowzoo.codecs.table.cells import NUMERIC_MISSING_MARKERS, convert_to_native_dtype
from flowzoo.data.size_limits import check_decompressed_size
from flowzoo.modalities.table.raw_table import RawTable
from flowzoo.modalities.table.readers.decimal_marks import normalize_decimal_marks
from flowzoo.modalities.table.readers.region import TableReadOptions, find_table_region, validate_column_names
from flowzoo.utils.errors import FlowzooError, format_suggestion
from flowzoo.utils.logs import logger

MAX_SHEET_CELLS = 100_000_000  # The limit of calamine.


def build_cell_limit_error(path: Path) -> FlowzooError:
    """Return the error for a sheet that exceeds `MAX_SHEET_CELLS`."""
    return FlowzooError(
        f"A sheet of {path} spans over {MAX_SHEET_CELLS:,} cells. "
        "Delete any cells far outside the table, or save it as CSV."
    )


def choose_sheet(workbook: pd.ExcelFile, requested_name: str | None, path: Path) -> str:
    """Return the requested or else the largest sheet. Its size is checked before the slow conversion of cells."""
    names = [str(name) for name in workbook.sheet_names]
    if not names:
        raise FlowzooError(f"{path} is empty.")
    if requested_name and requested_name not in names:
        raise FlowzooError(f"{path} has no sheet '{requested_name}'. {format_suggestion(requested_name, names)}")
    sizes = {}
    for name in [requested_name] if requested_name else names:
        sheet = workbook.book.get_sheet_by_name(name)
        sizes[name] = math.prod(last + 1 for last in sheet.end or [-1]), sheet.width
    name = max(sizes, key=lambda name: sizes[name][0])
    if sum(cell_count > 0 for cell_count, _ in sizes.values()) > 1:
        logger.info(f"Reading '{name}', the largest sheet of {path.name}. Set data.sheet to read another.")
    cell_count, width = sizes[name]
    if cell_count > MAX_SHEET_CELLS:
        raise build_cell_limit_error(path)
    validate_column_names(range(width), path)
    return name


def read_grid(path: Path, sheet: str | None) -> pd.DataFrame:
    """Return all cells of a sheet as Python objects."""
    from python_calamine import CalamineError

    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:  # An .xls file is not a zip.
        declared_bytes = sum(member.file_size for member in archive.infolist())
        check_decompressed_size(path, declared_bytes, "Save the sheet as CSV.", in_memory=True)
    try:
        # pandas uses a deprecated calamine API.
        warning_filter = warnings.catch_warnings(action="ignore", category=DeprecationWarning)
        with warning_filter, pd.ExcelFile(path, engine="calamine") as workbook:
            return pd.read_excel(
                workbook, choose_sheet(workbook, sheet, path), header=None, dtype=object, na_filter=False
            )
    except CalamineError as error:
        if "cell limit" in str(error).lower():
            raise build_cell_limit_error(path) from error
        raise FlowzooError(f"{path} is damaged, password-protected, or not a spreadsheet: {error}") from error


def read_excel(path: Path, options: TableReadOptions) -> RawTable:
    """Read a workbook. Numeric, boolean and date columns keep their types, and the others become text."""
    grid = read_grid(path, options.sheet)
    texts = grid.astype("str").apply(lambda column: column.str.strip())
    region = find_table_region(texts, options.header, path)
    frame, text_columns = region.extract_frame(texts), []
    for column, cells in region.extract_frame(grid).items():
        is_missing = frame[column].str.lower().isin(NUMERIC_MISSING_MARKERS)
        typed_cells = convert_to_native_dtype(cells.mask(is_missing, None))
        if typed_cells.dtype.kind in "biufmM":
            frame[column] = (
                typed_cells
                if is_missing.any()
                else typed_cells.astype(getattr(typed_cells.dtype, "numpy_dtype", typed_cells.dtype))
            )
        else:
            text_columns.append(column)
    return RawTable(normalize_decimal_marks(frame, text_columns, options.decimal, ","), frozenset(text_columns))
