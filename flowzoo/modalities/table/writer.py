"""Writes table samples to CSV, TSV, Parquet or Excel files."""

import csv
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from flowzoo.codecs.table.codec import TableCodec
from flowzoo.codecs.table.columns import AnyColumn, CategoricalColumn, DateColumn, NumberColumn
from flowzoo.codecs.table.csv_formulas import escape_formula
from flowzoo.modalities.writer import WriteFunction, Writer, get_format_suffix
from flowzoo.models.sampling.samples import Samples
from flowzoo.utils.errors import FlowzooError

MAX_EXCEL_ROWS, MAX_EXCEL_DIGITS = 2**20 - 1, 15


def iterate_chunks(batches: Iterable[Samples]) -> Iterator[tuple[np.ndarray, int]]:
    """Yield the values of each batch and the index of its first row."""
    first_row = 0
    for batch in batches:
        yield batch.values, first_row
        first_row += len(batch.values)


def escape_column(column: AnyColumn, texts: np.ndarray) -> list[str]:
    """Escape the cells that a spreadsheet would evaluate as formulas."""
    if not (isinstance(column, CategoricalColumn) or (isinstance(column, NumberColumn) and column.text_format.suffix)):
        return list(texts.tolist())  # Only levels and units contain arbitrary input text.
    codes, unique_texts = pd.factorize(texts)
    return list(np.array([escape_formula(text) for text in unique_texts], dtype=object)[codes].tolist())


def convert_to_excel_cells(cells: pd.Series) -> list[Any]:
    """Convert missing values to None, and integers that exceed Excel's precision to text."""
    is_too_long = cells.dtype.kind in "iu" and cells.notna().any() and cells.abs().max() >= 10**MAX_EXCEL_DIGITS
    return list((cells.astype("str") if is_too_long else cells).astype(object).where(cells.notna(), None))


class TableWriter(Writer):
    """Writes `.csv`, `.tsv`, `.parquet` and `.xlsx` files with the columns and formats of the training table."""

    @property
    def codec(self) -> TableCodec:
        """The table's codec."""
        return self.space.require_codec(TableCodec)

    def get_formats(self) -> dict[str, WriteFunction]:
        return {
            ".csv": partial(self.write_delimited, delimiter=","),
            ".tsv": partial(self.write_delimited, delimiter="\t"),
            ".parquet": self.write_parquet,
            ".xlsx": self.write_excel,
        }

    def validate_destination(self, path: Path, sample_count: int) -> None:
        super().validate_destination(path, sample_count)
        if get_format_suffix(path) == ".xlsx" and sample_count > MAX_EXCEL_ROWS:
            raise FlowzooError(
                f"An Excel sheet has at most {MAX_EXCEL_ROWS:,} rows, got {sample_count:,}. Write .csv or .parquet."
            )

    def write_delimited(self, path: Path, batches: Iterable[Samples], sample_count: int, delimiter: str) -> None:
        """Write UTF-8 text with a header line."""
        with path.open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file, delimiter=delimiter, lineterminator="\n")
            writer.writerow(map(escape_formula, self.codec.column_names))
            for values, first_row in iterate_chunks(batches):
                columns = zip(self.codec.columns, self.codec.to_texts(values, first_row), strict=True)
                writer.writerows(zip(*(escape_column(*column) for column in columns), strict=True))

    def write_parquet(self, path: Path, batches: Iterable[Samples], sample_count: int) -> None:
        """Write one row group per batch."""
        from pyarrow.parquet import ParquetWriter

        def build_arrow_table(values: np.ndarray, first_row: int) -> pa.Table:
            return pa.Table.from_pandas(
                self.codec.to_frame(values, first_row, restore_object_dtype=False), preserve_index=False
            )

        columns = self.codec.columns
        schema = build_arrow_table(np.zeros((0, len(columns))), 0).schema
        # pandas cannot parse the metadata that it writes for date32 and decimal object columns.
        has_objects = any(
            column.is_object_dtype and column.dtype.startswith(("date32", "decimal")) for column in columns
        )
        with ParquetWriter(path, schema.remove_metadata() if has_objects else schema) as writer:
            for values, first_row in iterate_chunks(batches):
                writer.write_table(build_arrow_table(values, first_row))

    def write_excel(self, path: Path, batches: Iterable[Samples], sample_count: int) -> None:
        """Write one sheet. Text is never converted to a formula, a link or a number."""
        from xlsxwriter import Workbook

        conversions = dict.fromkeys(("strings_to_formulas", "strings_to_urls"), False)
        options = {**conversions, "constant_memory": True, "remove_timezone": True, "use_zip64": True}
        with Workbook(path, options) as workbook:
            sheet = workbook.add_worksheet()
            # Without this handler, {=1+1} is written as an array formula.
            sheet.add_write_handler(str, lambda worksheet, *cell: worksheet.write_string(*cell))
            for index, column in enumerate(self.codec.columns):
                if column.kind == "date" and not pd.api.types.is_string_dtype(column.dtype) and "date" in column.dtype:
                    has_time = isinstance(column, DateColumn) and column.has_time
                    pattern = "yyyy-mm-dd" + " hh:mm:ss" * has_time
                    sheet.set_column(index, index, len(pattern) + 1, workbook.add_format({"num_format": pattern}))
            sheet.write_row(0, 0, self.codec.column_names)
            for values, first_row in iterate_chunks(batches):
                frame = self.codec.to_frame(values, first_row, restore_object_dtype=False)
                columns = [convert_to_excel_cells(cells) for _, cells in frame.items()]
                for row_index, cells in enumerate(zip(*columns, strict=True), start=first_row + 1):
                    sheet.write_row(row_index, 0, cells)
