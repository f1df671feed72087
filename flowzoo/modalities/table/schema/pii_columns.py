"""Fits PII columns, whose cells are replaced by placeholders."""

from dataclasses import replace
from typing import Any

import numpy as np

from flowzoo.codecs.table.columns import PIIColumn
from flowzoo.codecs.table.number_formats import NumberFormat
from flowzoo.modalities.table.schema.profile import ColumnProfile

MAX_ID_COUNT = 10**8  # the number of generated ids that an id column's dtype must be able to represent


def fit_pii_column(profile: ColumnProfile, kind: Any, is_integer: bool = False) -> PIIColumn:
    """Return a PII column of `kind`. With `is_integer`, texts that are not numbers count as missing."""
    cells, is_missing = profile.unique_values, profile.is_missing
    if is_integer and profile.is_text:
        is_missing = is_missing | np.isnan(NumberFormat().parse_texts(cells))
    texts = cells[~is_missing].astype("str").str.removesuffix(".0")
    has_numeric_dtype, column = cells.dtype.kind in "iuf", PIIColumn(name="", dtype="", kind=kind)
    if not (has_numeric_dtype or (kind == "id" and len(texts) and texts.str.fullmatch("[0-9]+").all())):
        return profile.complete_column(column, is_missing, None if profile.is_text else "str")
    # Generated ids are below all real ids if those have at least 10 digits, and otherwise above them.
    lengths, is_padded = texts.str.lstrip("0").str.len(), texts.str.match("0[0-9]").any()
    first_id = 1 if lengths.min() > 9 or texts.empty else 10 ** int(lengths[lengths <= 14].max())
    dtype = "int64" if (profile.is_raw_text and not is_padded) or profile.dtype == "decimal" else None
    if has_numeric_dtype:
        is_float = cells.dtype.kind == "f"
        if first_id + MAX_ID_COUNT > 2 ** (8 * cells.dtype.itemsize - 1 - 8 * is_float):
            dtype = "float64" if is_float else "int64"
    column = replace(column, first_id=first_id, width=int(texts.str.len().min()) if is_padded else 0)
    return profile.complete_column(column, is_missing, dtype)


def fit_postal_code_column(profile: ColumnProfile) -> PIIColumn:
    """Return a PII column that generates random codes with the most frequent pattern of digits and letters."""
    texts = profile.present_values.astype("str")
    template = texts.str.replace("[0-9]", "9", regex=True).str.replace("[A-Za-z]", "A", regex=True).mode()[0]
    return replace(fit_pii_column(profile, "id"), first_id=None, template=template)
