"""Reads a table from a text file, with any common delimiter."""

import csv
import io
import re
from collections import Counter
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from flowzoo.codecs.table.csv_formulas import unescape_formulas
from flowzoo.modalities.table.raw_table import RawTable
from flowzoo.modalities.table.readers.decimal_marks import normalize_decimal_marks
from flowzoo.modalities.table.readers.region import TableReadOptions, find_table_region, validate_column_names
from flowzoo.utils.errors import FlowzooError
from flowzoo.utils.logs import logger
from flowzoo.utils.progress import ProgressTask

SAMPLE_LINE_COUNT = 200


def read_delimited(path: Path, options: TableReadOptions) -> RawTable:
    """Read a delimited text file. All cells remain text."""
    from bs4.dammit import UnicodeDammit

    encodings = [options.encoding] if options.encoding else []
    decoded = UnicodeDammit(path.read_bytes(), encodings, user_encodings=["utf-8", "windows-1252"])
    text = decoded.unicode_markup or ""
    if "\0" in text or (encodings and decoded.original_encoding != encodings[0].lower()):
        raise FlowzooError(f"{path} is not text in the expected encoding. Save it as CSV UTF-8, or set data.encoding.")
    if not encodings and decoded.original_encoding == "windows-1252":
        logger.info(f"Reading {path.name} as Windows-1252. If characters are garbled, set data.encoding.")
    hint = re.match(r'"?sep=(.)"?\r?\n', text)  # Excel's delimiter declaration
    text = text[hint.end() :] if hint else text
    if not text.strip():
        raise FlowzooError(f"{path} is empty.")
    delimiter, column_count = detect_dialect(text[: 2**20], hint[1] if hint else "\t;,|")
    validate_column_names(range(column_count), path)
    content = io.BytesIO(text.encode())
    del text, decoded
    parser_options: dict[str, Any] = {
        "dtype": "str",
        "na_filter": False,
        "skip_blank_lines": False,
        "skipinitialspace": True,
        "chunksize": 2**21 // column_count,
    }
    try:
        with (
            pd.read_csv(content, sep=delimiter, header=None, names=range(column_count + 1), **parser_options) as chunks,
            ProgressTask("Reading") as bar,
        ):
            frames = []
            for chunk in chunks:  # The extra column detects rows with too many fields.
                frames.append(chunk.fillna("").apply(lambda cells: unescape_formulas(cells.str.strip())))
                bar.update_progress(content.tell() / content.getbuffer().nbytes)
    except pd.errors.ParserError as error:
        raise FlowzooError(f"{path} cannot be read: {str(error).rpartition('error: ')[2].strip()}") from error
    grid = pd.concat(frames, ignore_index=True)
    require_closed_quotes(grid, delimiter, column_count, path)
    frame = find_table_region(grid, options.header, path).extract_frame(grid)
    return RawTable(normalize_decimal_marks(frame, list(frame), options.decimal, delimiter), frozenset(frame))


def require_closed_quotes(grid: pd.DataFrame, delimiter: str, column_count: int, path: Path) -> None:
    """Reject a cell that contains several complete rows, which results from two unmatched quotes."""
    three_rows_pattern = (
        rf"(?:\n(?:[^\n{delimiter}]*[{delimiter}]){{{min(column_count - 1, 300)}}}[^\n{delimiter}]*){{3}}"
    )
    for _, cells in grid.items():
        multiline_cells = cells[cells.str.contains("\n", regex=False)]
        if (
            column_count > 1
            and len(multiline_cells)
            and (is_merged := multiline_cells.str.contains(three_rows_pattern)).any()
        ):
            raise FlowzooError(
                f"In row {is_merged.idxmax() + 1} of {path}, an unclosed quote merges the following rows into one cell."
            )


def detect_dialect(sample: str, delimiters: str) -> tuple[str, int]:
    """Return the delimiter that gives the most consistent field count, and the maximum field count."""

    def score_delimiter(delimiter: str) -> tuple[float, str, int]:
        lines = csv.reader(io.StringIO(sample, newline=""), delimiter=delimiter, skipinitialspace=True)
        widths = [len(fields) for fields in islice(lines, SAMPLE_LINE_COUNT) if fields]
        modal_width, count = Counter(widths).most_common(1)[0]
        return (count / len(widths) if modal_width > 1 else 0.5), delimiter, max(widths)

    if re.fullmatch(r"[^,;\t|\n]+(?:\n+-?[0-9]+(?:,[0-9]+)?)+\s*", "\n".join(sample.splitlines()[:SAMPLE_LINE_COUNT])):
        return ";", 1  # A single column with decimal commas.
    csv.field_size_limit(2**20)
    return max(map(score_delimiter, delimiters), key=lambda result: result[0])[1:]
