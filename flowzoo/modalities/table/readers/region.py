"""Locates the table in a grid of cells: detects the header, and skips titles, empty rows, units and footnotes."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from flowzoo.codecs.table.cells import NUMERIC_MISSING_MARKERS
from flowzoo.utils.errors import FlowzooError, format_list
from flowzoo.utils.logs import logger

MAX_COLUMN_COUNT, SAMPLE_ROW_COUNT = 2000, 1000
MAX_PREAMBLE_ROWS, MAX_FOOTNOTE_ROWS = 60, 5
TOTAL_PATTERN = "((grand )?totals?|sum|summe|gesamt):?"
NUMERIC_PATTERN = r"[-+$€£(]*[0-9.][-0-9.,:/ TZ+eE]*[%€)]*"  # Also matches dates and times.


@dataclass(frozen=True)
class TableReadOptions:
    """The options for reading a table file. Those that are None are inferred."""

    header: bool | None = None
    sheet: str | None = None
    decimal: str | None = None
    encoding: str | None = None


@dataclass(frozen=True)
class TableRegion:
    """The row and column indices of a table's data in a grid, and its column names."""

    rows: np.ndarray
    columns: np.ndarray
    names: list[str]

    def extract_frame(self, grid: pd.DataFrame) -> pd.DataFrame:
        """Return this region of `grid` with the column names and a default index."""
        return grid.iloc[self.rows, self.columns].set_axis(self.names, axis=1).reset_index(drop=True)


def validate_column_names(names: Sequence[object], source: object) -> None:
    """Reject duplicate names, and more than `MAX_COLUMN_COUNT` columns."""
    if len(names) > MAX_COLUMN_COUNT:
        raise FlowzooError(
            f"{source} has {len(names):,} columns, and at most {MAX_COLUMN_COUNT:,} are supported. "
            "Remove columns, or save numeric data as an .npz for the 'tensors' recipe."
        )
    if duplicates := [name for name, count in Counter(map(str, names)).items() if count > 1]:
        raise FlowzooError(
            f"{source} has several columns named {format_list(duplicates)}. Column names must be unique."
        )


def is_numeric_column(cells: pd.Series) -> bool:
    """Return whether over 90% of the non-missing cells match `NUMERIC_PATTERN`."""
    return bool(cells[~cells.str.lower().isin(NUMERIC_MISSING_MARKERS)].str.fullmatch(NUMERIC_PATTERN).mean() > 0.9)


def is_header(first_row: pd.Series, body: pd.DataFrame) -> bool:
    """Distinguish column names from a data row. A data row used as the header would be stored in the model."""
    numeric_column_cells, is_recurring = [], []
    # Concatenated files repeat their header.
    body = body[(body != first_row).any(axis=1) | first_row.str.fullmatch(NUMERIC_PATTERN).any()]
    for cell, (_, cells) in zip(first_row, body.items(), strict=True):
        values = cells[~cells.str.lower().isin(NUMERIC_MISSING_MARKERS)]
        if cell.lower() in NUMERIC_MISSING_MARKERS or values.empty:
            continue
        if is_numeric_column(values):
            numeric_column_cells.append(cell)
        elif values.nunique() <= len(values) / 2 or "@" in cell:
            is_recurring.append("@" in cell or bool((values == cell).any()))
    if sum(is_recurring) > len(is_recurring) / 2:
        return False
    text_count = sum(not re.fullmatch(NUMERIC_PATTERN, cell) for cell in numeric_column_cells)
    if text_count or not numeric_column_cells:
        integer_cells = [cell for cell in numeric_column_cells if cell.isdecimal()]
        return text_count >= len(numeric_column_cells) / 2 or is_integer_sequence(integer_cells)
    return is_integer_sequence(numeric_column_cells)


def is_integer_sequence(cells: list[str]) -> bool:
    """Return whether `cells` increase by a constant step, like the column names 2019, 2020 or 0, 1, 2."""
    steps = set(np.diff([int(cell) for cell in cells])) if all(cell.isdecimal() for cell in cells) else set()
    return len(steps) == 1 and bool(min(steps) == 1 or (min(steps) > 0 and len(cells) > 2))


def find_first_row(grid: pd.DataFrame, rows: np.ndarray, cell_counts: np.ndarray) -> int:
    """Return the header row, or else the first data row. A title fills one or two cells, a header nearly all."""
    median_count, candidates = np.median(cell_counts[rows[:SAMPLE_ROW_COUNT]]), rows[:MAX_PREAMBLE_ROWS]
    is_full = cell_counts[rows] >= max(0.75 * median_count, min(median_count, 2))
    body = grid.iloc[rows[len(candidates) // 2 : SAMPLE_ROW_COUNT]]
    cells = grid.iloc[candidates, [is_numeric_column(column) for _, column in body.items()]].to_numpy(object)
    numeric_counts = np.array([sum(bool(re.fullmatch(NUMERIC_PATTERN, cell)) for cell in row) for row in cells])
    text_counts = (
        np.array([sum(cell.lower() not in NUMERIC_MISSING_MARKERS for cell in row) for row in cells]) - numeric_counts
    )
    is_data = numeric_counts > text_counts
    data_index = next((index for index in range(len(candidates) - 1) if is_data[index : index + 2].all()), 0)
    # A bank export may have full rows above the header, which then has more cells or follows an empty row.
    indices = [index for index in range(data_index) if is_full[index] and text_counts[index] > numeric_counts[index]]
    best_index = max(
        indices, key=lambda index: (cell_counts[rows[index]], rows[index] - index), default=is_full.argmax()
    )
    return int(rows[best_index])


def drop_footnotes(grid: pd.DataFrame, rows: np.ndarray, cell_counts: np.ndarray, source: object) -> np.ndarray:
    """Drop up to `MAX_FOOTNOTE_ROWS` trailing rows that contain one phrase each or close a code fence."""
    row_count = len(rows)
    while row_count > 1 and cell_counts[rows[0]] > 2 and cell_counts[rows[row_count - 1]] == 1:
        if not re.search(" |^```$", "".join(grid.iloc[rows[row_count - 1]])):
            break
        row_count -= 1
    if not 0 < len(rows) - row_count <= MAX_FOOTNOTE_ROWS:
        return rows
    logger.info(f"Skipping the notes below the table in {source}, starting at row {rows[row_count] + 1}.")
    return rows[:row_count]


def drop_units_and_totals(grid: pd.DataFrame, rows: np.ndarray, source: object) -> np.ndarray:
    """Drop a first row of units and a last row of totals."""
    if len(rows) < 3:
        return rows
    body = grid.iloc[rows[1 : min(SAMPLE_ROW_COUNT, len(rows) - 1)]]
    numeric_columns = [index for index, (_, cells) in enumerate(body.items()) if is_numeric_column(cells)]
    unit_cells, last_row = grid.iloc[rows[0], numeric_columns].astype("str"), grid.iloc[rows[-1]]
    # A single unit differs from an invalid value in a data row in that the text columns are empty.
    text_cells = grid.iloc[rows[0]].drop(unit_cells.index).astype("str")
    min_unit_count = 1 if len(last_row) > 1 and text_cells.str.fullmatch(r"-*|[(\[].*[)\]]").all() else 2
    unit_count = (~unit_cells.str.lower().isin(NUMERIC_MISSING_MARKERS)).sum()
    has_units = not unit_cells.str.fullmatch(NUMERIC_PATTERN).any() and unit_count >= min_unit_count
    if has_units or (len(last_row) > 2 and grid.iloc[rows[0]].str.fullmatch("-*").all()):
        logger.info(f"Skipping the row under the header of {source}, which contains units or notes.")
        rows = rows[1:]
    column = (last_row != "").to_numpy().argmax()
    first_cell = last_row.iloc[column]
    if re.fullmatch(TOTAL_PATTERN, first_cell, re.IGNORECASE) and not (body.iloc[:, column] == first_cell).any():
        logger.info(f"Skipping the last row of {source}, which contains totals.")
        rows = rows[:-1]
    return rows


def find_table_region(grid: pd.DataFrame, header: bool | None, source: object) -> TableRegion:
    """Locate the table in `grid`, whose cells are text and '' if empty. A `header` of None is inferred."""
    is_filled = (grid != "").to_numpy()
    cell_counts = is_filled.sum(1)
    rows = cell_counts.nonzero()[0]
    if not len(rows):
        raise FlowzooError(f"{source} is empty.")
    first_row = find_first_row(grid, rows, cell_counts)
    rows = drop_footnotes(grid, rows[rows >= first_row], cell_counts, source)
    if header is None:
        header = is_header(grid.iloc[first_row], grid.iloc[rows[1:SAMPLE_ROW_COUNT]])
        if not header:
            logger.info(
                f"{source} has no detected header, so its columns are numbered. Override with data.header=true."
            )
    if header:  # Drop repeated headers. Comparing one column first avoids comparing every cell.
        column = is_filled[first_row].argmax()
        candidates = rows[1:][grid.iloc[rows[1:], column] == grid.iloc[first_row, column]]
        rows = np.setdiff1d(rows, candidates[(grid.iloc[candidates] == grid.iloc[first_row]).all(axis=1)])
    fill_fractions = is_filled[rows].mean(0)
    columns = ((fill_fractions > 0) | is_filled[first_row]).nonzero()[0]
    last_column = columns[-1]
    is_overflow = not is_filled[first_row, last_column] and fill_fractions[last_column] < 0.5
    if is_overflow and (header or last_column == len(fill_fractions) - 1):
        raise FlowzooError(
            f"Row {rows[is_filled[rows, last_column]][0] + 1} of {source} has more fields than the header. "
            "Quote the cells that contain the delimiter."
        )
    header_cells = grid.iloc[first_row, columns].tolist() if header else [""] * len(columns)
    names = [name or f"column_{index}" for index, name in enumerate(header_cells, start=1)]
    validate_column_names(names, source)
    return TableRegion(drop_units_and_totals(grid, rows[int(header) :], source), columns, names)
