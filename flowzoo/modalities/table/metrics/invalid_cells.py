"""Parses a synthetic table so that cells which are invalid in the real table lower its scores."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from flowzoo.codecs.table.cells import MISSING_MARKERS, factorize_cells, to_comparison_key
from flowzoo.codecs.table.codec import TableCodec
from flowzoo.codecs.table.columns import CategoricalColumn, PIIColumn
from flowzoo.utils.errors import format_list

MAX_EXAMPLES = 3
UnknownValues = dict[str, dict[str, Any]]  # column name to its `rows`, `fraction` and `examples`


def parse_synthetic_table(
    table: TableCodec, frame: pd.DataFrame, real_frames: Sequence[pd.DataFrame], real_values: np.ndarray, source: str
) -> tuple[np.ndarray, UnknownValues]:
    """Read an unknown category as an additional category, and an unparseable cell as a value far out of range.

    A cell is valid if the codec parses it or a real table contains it. All frames have strings as column names.
    """
    values, unknown_values = table.read_frame(frame, source), UnknownValues()
    for index, (name, column) in enumerate(zip(table.column_names, table.columns, strict=True)):
        if isinstance(column, PIIColumn):
            continue
        codes, unique_values = factorize_cells(frame[name])
        if isinstance(column, CategoricalColumn):
            is_unknown, levels, replacement = (
                column.find_level_indices(unique_values) < 0,
                column.levels,
                len(column.levels),
            )
        else:
            low, high = (reduce(real_values[:, index], initial=0) for reduce in (np.fmin.reduce, np.fmax.reduce))
            is_unknown, levels, replacement = (
                ~np.isfinite(column.parse_cells(unique_values)),
                [],
                3 * high - 2 * low + 1,
            )
        if is_unknown.any():
            valid_values = {
                to_comparison_key(cell) for real in real_frames for cell in factorize_cells(real[name])[1].tolist()
            }
            valid_values -= {to_comparison_key(level) for level in levels}  # A level must match exactly.
            valid_values |= {to_comparison_key(cell) for cell in (*MISSING_MARKERS, column.missing_marker)}
            is_unknown[is_unknown] = [
                to_comparison_key(cell) not in valid_values for cell in unique_values[is_unknown].tolist()
            ]
        if not (is_invalid_row := np.append(is_unknown, False)[codes]).any():
            continue
        values[is_invalid_row, index] = replacement
        examples = unique_values.iloc[pd.Series(codes[is_invalid_row]).value_counts().index[:MAX_EXAMPLES]]
        unknown_values[name] = {
            "rows": int(is_invalid_row.sum()),
            "fraction": float(is_invalid_row.mean()),
            "examples": [str(cell) for cell in examples.tolist()],
        }
    return values, unknown_values


def describe_unknown_values(unknown_values: UnknownValues) -> str:
    """Return one clause for each column, with example values and their row count."""
    return "; ".join(
        f"{name} is {format_list(map(repr, summary['examples']))} "
        f"in {summary['rows']:,} rows ({summary['fraction']:.1%})"
        for name, summary in unknown_values.items()
    )
