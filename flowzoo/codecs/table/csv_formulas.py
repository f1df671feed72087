"""Escapes CSV cells that a spreadsheet would evaluate as formulas, and reverses that on reading."""

import re

import pandas as pd

from flowzoo.codecs.table.number_formats import CURRENCY_PATTERN

FORMULA_START = re.compile(r"['\s]*[-+=@＝＋－＠]")
# Signs alone, or one signed number with a currency or unit: neither references a cell or calls a function.
LITERAL_PATTERN = re.compile(
    rf"\s*(?:[-+/]+|[=@]|[-+](?:(?:{CURRENCY_PATTERN}) ?)?"
    r"[.,]?\d[\d.,:]*(?:[eE][-+]?\d+)?\s?(?:[%€$£]|°?[^\W\d_]{0,8}))"
)


def is_formula(text: str) -> bool:
    """Return whether a spreadsheet would evaluate `text`, ignoring leading apostrophes to keep escaping reversible."""
    return bool(FORMULA_START.match(text)) and not LITERAL_PATTERN.fullmatch(text.lstrip("'"))


def escape_formula(text: str) -> str:
    """Prefix a formula with an apostrophe."""
    return f"'{text}" if is_formula(text) else text


def unescape_formula(text: str) -> str:
    """Invert `escape_formula`."""
    return text[1:] if text.startswith("'") and is_formula(text) else text


def unescape_formulas(cells: pd.Series) -> pd.Series:
    """Apply `unescape_formula` to each cell."""
    is_escaped = cells.str.startswith("'")
    return cells.mask(is_escaped, cells[is_escaped].map(unescape_formula)) if is_escaped.any() else cells
