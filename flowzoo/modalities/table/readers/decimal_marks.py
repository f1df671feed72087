"""Detects decimal commas and converts them to decimal points."""

from typing import Any

import pandas as pd

from flowzoo.codecs.table.cells import NUMERIC_MISSING_MARKERS, factorize_cells
from flowzoo.utils.errors import FlowzooError

AFFIX_PATTERN = "[-+$€£¥% \u00a0]*"
SUFFIX_PATTERN = f"(?:[eE][-+]?[0-9]+)?{AFFIX_PATTERN}"
DECIMAL_COMMA_PATTERN = (
    f"{AFFIX_PATTERN}(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[. '\u00a0\u202f][0-9]{{3}})+)(?:,[0-9]+)?{SUFFIX_PATTERN}"
)
DECIMAL_POINT_PATTERN = (
    f"{AFFIX_PATTERN}(?:[0-9]*|[1-9][0-9]{{0,2}}(?:,[0-9]{{2,3}})*,[0-9]{{3}})(?:\\.[0-9]+)?{SUFFIX_PATTERN}"
)


def infer_decimal_mark(cells: pd.Series, may_be_lists: bool) -> str | None:
    """Return ",", "." or "ambiguous", or None unless the column has numbers with separators."""
    values = factorize_cells(cells)[1]
    values = values[~values.str.lower().isin(NUMERIC_MISSING_MARKERS)]
    fits_comma = values.str.fullmatch(DECIMAL_COMMA_PATTERN).to_numpy()
    fits_point = values.str.fullmatch(DECIMAL_POINT_PATTERN).to_numpy()
    is_number = fits_comma | fits_point
    if not (is_number.sum() > 0.9 * len(values) and values[is_number].str.contains(r"[.,]|\d\D\d").any()):
        return None
    comma_margin = fits_comma.sum() - fits_point.sum()
    if comma_margin > 0:
        return None if may_be_lists and len(values) < 10 else ","  # A few values such as 1,2 are more likely lists.
    return "." if comma_margin < 0 else "ambiguous"


def normalize_decimal_marks(frame: pd.DataFrame, names: list[Any], mark: str | None, delimiter: str) -> pd.DataFrame:
    """Rewrite numbers such as 1.234,5 as 1234.5 in the columns `names`.

    Ambiguous columns use `mark`, or else the mark of the majority of unambiguous columns.
    """
    marks = {name: infer_decimal_mark(frame[name], delimiter == "," and not mark) for name in names}
    comma_names, point_names, ambiguous_names = (
        [name for name in names if marks[name] == inferred] for inferred in (",", ".", "ambiguous")
    )
    is_comma = mark == "," if mark else len(comma_names) > len(point_names)
    if delimiter == ";" and not (mark or comma_names or point_names):
        for name in ambiguous_names:
            has_separator = frame[name].str.contains("[.,]")
            if (frame[name].str.contains("[0-9]") & ~has_separator).any():
                raise FlowzooError(
                    f"In the column '{name}', the separator in {frame[name][has_separator].iloc[0]} may mark decimals "
                    "or thousands. Set the decimal mark: data.decimal=, or data.decimal=."
                )
    for name in comma_names * (mark != ".") + ambiguous_names * is_comma:
        converted = frame[name].str.replace("(\\d)[. '\u00a0\u202f](\\d)", r"\1\2", regex=True).str.replace(",", ".")
        frame[name] = converted.where(frame[name].str.fullmatch(DECIMAL_COMMA_PATTERN), frame[name])
    return frame
