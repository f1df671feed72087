"""Normalization of raw table cells: dtypes, missing-value markers and Unicode."""

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api import types

MISSING_MARKERS = frozenset({"", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>", r"\N"})
# Lowercase markers that count as missing only in a column of numbers or dates.
NUMERIC_MISSING_MARKERS = frozenset(
    {text.lower() for text in MISSING_MARKERS}
    | {"?", "-", "--", "–", "—", ".", "..", "none", "nat", "nil", "missing", "unknown", "n.a."}
    | {"inf", "-inf", "infinity", "#div/0!", "#value!", "#num!", "#ref!", "#null!"}
)
UNUSUAL_SPACE = "[\u00a0\u2007\u2009\u202f\u3000]"
ZERO_WIDTH, COMBINING_MARK = "[\u200b\u200e\u200f\u2060\ufeff]", "[\u0300-\u036f\u3099\u309a]"
INFERRED_DTYPES = {"integer": "Int64", "floating": "float64", "mixed-integer-float": "float64", "boolean": "boolean"}
FORMAT_SAMPLE_SIZE = 200  # unique texts from which a format is inferred


def convert_to_native_dtype(cells: pd.Series) -> pd.Series:
    """Convert object, sparse and nested Arrow cells to a native dtype, or to strings if no dtype fits."""
    if isinstance(cells.dtype, pd.SparseDtype):
        cells = cells.sparse.to_dense()
    if (
        isinstance(cells.dtype, pd.ArrowDtype)
        and cells.dtype.kind not in "biufmMU"
        and "decimal" not in str(cells.dtype)
    ):
        cells = pa.array(cells).to_pandas().set_axis(cells.index)
    if isinstance(cells.dtype, pd.CategoricalDtype):
        levels = cells.cat.categories
        return cells if levels.dtype.kind in "biuf" else cells.cat.rename_categories(levels.map(str).astype(str))
    if cells.dtype.kind in "biufmM" or isinstance(cells.dtype, pd.StringDtype | pd.ArrowDtype):
        return cells
    inferred_type = types.infer_dtype(cells, skipna=True)
    try:
        if inferred_type in ("date", "datetime", "decimal", "timedelta"):
            array = pa.array(cells, from_pandas=True)
            types_mapper = pd.ArrowDtype if inferred_type in ("date", "decimal") else None
            return array.to_pandas(types_mapper=types_mapper).set_axis(cells.index)
        if inferred_type in INFERRED_DTYPES:
            return cells.astype(INFERRED_DTYPES[inferred_type])
    except (OverflowError, TypeError, pa.ArrowException):
        pass  # For example, integers that exceed 64 bits.
    return cells.map(str, na_action="ignore").astype("str")


def is_text(cells: pd.Series | pd.Index) -> bool:
    """Return whether `cells` has a string or object dtype."""
    return bool(types.is_string_dtype(cells.dtype))


def factorize_cells(cells: pd.Series) -> tuple[np.ndarray, pd.Series]:
    """Return each cell's index into the unique values (-1 if it is null), and the unique values."""
    codes, uniques = pd.factorize(convert_to_native_dtype(cells))
    uniques = pd.Series(
        uniques.astype(uniques.categories.dtype) if isinstance(uniques, pd.CategoricalIndex) else uniques
    )
    if not is_text(uniques):
        return codes, uniques
    uniques = uniques.astype("str")
    if (keys := normalize_texts(uniques)) is uniques or keys.is_unique:
        return codes, uniques
    # Texts that are equal after normalization are one value, represented by their most frequent encoding.
    groups = pd.factorize(keys)[0]
    representatives = pd.Series(np.bincount(codes[codes >= 0])).groupby(groups).idxmax()
    return np.append(groups, -1)[codes], uniques[representatives].reset_index(drop=True)


def normalize_spaces(texts: pd.Series) -> pd.Series:
    """Replace no-break, thin and ideographic spaces by ASCII spaces."""
    return texts.str.replace(UNUSUAL_SPACE, " ", regex=True)


def normalize_texts(texts: pd.Series) -> pd.Series:
    """Normalize spaces, remove zero-width characters and apply NFC. Returns `texts` itself if no text needs it."""
    is_unusual = texts.str.contains(f"{UNUSUAL_SPACE}|{ZERO_WIDTH}|{COMBINING_MARK}")
    if not is_unusual.any():
        return texts
    normalized = normalize_spaces(texts[is_unusual]).str.replace(ZERO_WIDTH, "", regex=True)
    return texts.mask(is_unusual, normalized.str.normalize("NFC").str.strip())


def to_comparison_key(cell: object) -> str:
    """Return a comparison key that is equal for "TRUE" and True, and for 3 and 3.0."""
    return str(cell).lower().removesuffix(".0")


def subsample_texts(texts: pd.Series) -> pd.Series:
    """Return a strided sample of at least FORMAT_SAMPLE_SIZE texts, or all of them if there are fewer."""
    return texts.iloc[:: max(len(texts) // FORMAT_SAMPLE_SIZE, 1)]
