"""Parses and formats numbers as text: precision, digit grouping, currency symbols, units and signs."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
import pandas as pd

from flowzoo.codecs.table.cells import FORMAT_SAMPLE_SIZE, subsample_texts
from flowzoo.codecs.table.compound_formats import DurationFormat, PairFormat

INDIAN_DIGITS = r"[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}"
DIGITS_PATTERN = rf"(?:(?:[0-9]+|[1-9][0-9]{{0,2}}(?:,[0-9]{{3}})+|{INDIAN_DIGITS})(?:\.[0-9]*)?|\.[0-9]+)"
CURRENCY_PATTERN = r"R\$|Rs\.?|[$€£¥₹]|USD|EUR|GBP|CHF|CAD|AUD|JPY|INR"
PREFIX_PATTERN, SUFFIX_PATTERN = f"(?:(?:{CURRENCY_PATTERN}) ?)?", "(?:[ \u00a0]?[%€$£])?"
UNIT_PATTERN = r"^[-+]?[0-9][0-9.,]*( ?[^\s\d.,]{1,8})$"
NUMBER_PATTERN = rf"[-+(]?{PREFIX_PATTERN}[-+]?{DIGITS_PATTERN}(?:[eE][-+]?[0-9]{{1,3}})?{SUFFIX_PATTERN}[-)]?"
PLAIN_NUMBER = r"-?[0-9]+(?:\.[0-9]+)?"
MAX_SIGNIFICANT_DIGITS = 10


@dataclass(frozen=True)
class NumberFormat:
    """The text format of a numeric column."""

    decimals: int | None = None  # the maximum; None is full float precision
    min_decimals: int = 0  # trailing zeros are kept up to this count
    has_digit_grouping: bool = False
    prefix: str = ""
    suffix: str = ""
    width: int = 0  # the integer part is zero-padded to this many digits
    indian_grouping: bool = False  # 12,34,567
    negative_style: Literal["leading", "trailing", "parentheses"] = "leading"
    float_format: str = ""  # a format spec with significant digits, such as .2e; it replaces `decimals`
    duration: DurationFormat | None = None
    pair: PairFormat | None = None

    @classmethod
    def infer_unit(cls, texts: pd.Series) -> Self:
        """Return a format whose suffix is the unit, as in "12 kg", that at least 80% of the unique `texts` have."""
        units = subsample_texts(texts).str.extract(UNIT_PATTERN)[0].value_counts()
        has_unit = len(units) and units.iloc[0] >= max(0.8 * len(subsample_texts(texts)), 10)
        return cls(suffix=units.index[0] if has_unit else "")

    def fit_texts(self, texts: pd.Series) -> Self:
        """Infer the affixes, grouping and negative style of numeric `texts`. The caller sets `decimals`."""
        min_decimals = 0
        while texts.str.contains(rf"\.[0-9０-９]{{{min_decimals + 1}}}").all() and len(texts):
            min_decimals += 1
        prefix, suffix = (
            Counter(subsample_texts(texts).str.extract(pattern)[0].fillna("")).most_common(1)[0][0]
            for pattern in (f"^[-+(]?({PREFIX_PATTERN})", rf"[\d.]({SUFFIX_PATTERN})[-)]?$")
        )
        comma_count = texts.str.contains(",", regex=False).sum()
        negative_counts = {
            "leading": texts.str.match(r"\D*[-−].").sum(),
            "trailing": texts.str.endswith("-").sum(),
            "parentheses": texts.str.startswith("(").sum(),
        }
        negative_style: Any = max(negative_counts, key=negative_counts.__getitem__)
        return replace(
            self,
            min_decimals=min_decimals,
            has_digit_grouping=bool(comma_count and comma_count >= texts.str.match(r"\D*[0-9]{4}").sum()),
            prefix=prefix,
            suffix=self.suffix or suffix,
            indian_grouping=bool(
                comma_count and texts.str.contains(INDIAN_DIGITS).sum() > texts.str.contains("[0-9]{3},").sum()
            ),
            negative_style=negative_style,
        )

    def with_significant_digits(self, values: np.ndarray, texts: pd.Series | None) -> Self:
        """Set `float_format` if the finite `values` have few significant digits. `texts` select the notation."""
        values, texts = (
            values[:: max(len(values) // FORMAT_SAMPLE_SIZE, 1)],
            None if texts is None else subsample_texts(texts),
        )
        for digits in range(1, MAX_SIGNIFICANT_DIGITS + 1):
            specs = (f".{digits}g", f".{digits - 1}e", f".{digits - 1}E", f".{digits}G")
            formats = [replace(self, float_format=spec) for spec in specs]
            if np.allclose(formats[0].round_values(values), values, rtol=1e-14, atol=0):
                if texts is None:
                    return formats[0]
                return max(formats, key=lambda candidate: (texts == candidate.format_values(values)).sum())
        return self

    def round_values(self, values: np.ndarray) -> np.ndarray:
        """Round to the significant digits of `float_format`, if it is set."""
        if not self.float_format:
            return values
        return np.array([float(format(value, self.float_format)) for value in values.tolist()])

    @property
    def compound_format(self) -> DurationFormat | PairFormat | None:
        """The duration or pair format, if the column has one."""
        return self.duration or self.pair

    @property
    def is_plain(self) -> bool:
        """Whether a numeric dtype holds the cells without losing their format."""
        is_decorated = self.has_digit_grouping or self.prefix or self.suffix or self.width or self.compound_format
        return not is_decorated and self.negative_style == "leading"

    def parse_texts(self, texts: pd.Series) -> np.ndarray:
        """Return the value of each text, or NaN if it is not a number."""
        if self.compound_format:
            return self.compound_format.parse_texts(texts)
        texts = texts.str.removesuffix(self.suffix) if self.suffix else texts
        if texts.str.fullmatch(PLAIN_NUMBER).all():  # the common case, which needs no normalization
            return pd.to_numeric(texts, errors="coerce").to_numpy(float)
        is_unusual = texts.str.contains("[０-９−]")  # full-width digits, a typographic minus
        texts = texts.mask(is_unusual, texts[is_unusual].str.normalize("NFKC").str.replace("−", "-"))
        numbers = texts.where(texts.str.fullmatch(NUMBER_PATTERN)).str.replace(r"^\(", "-", regex=True)
        if numbers.str.endswith("-").any():
            numbers = numbers.str.replace("^(.*)-$", r"-\1", regex=True)
        numbers = numbers.str.replace(f"{CURRENCY_PATTERN}|[^-0-9.eE]", "", regex=True)
        return pd.to_numeric(numbers, errors="coerce").to_numpy(float)

    def format_values(self, values: np.ndarray) -> list[str]:
        """Format finite `values` as strings."""
        if self.compound_format:
            return self.compound_format.format_values(values)
        format_spec = self.float_format or "," * self.has_digit_grouping + (
            "" if self.decimals is None else f".{self.decimals}f"
        )
        texts = [format(value, format_spec) for value in values.tolist()]
        if not self.float_format and (optional_digits := max((self.decimals or 0) - self.min_decimals, 0)):
            texts = [(text[:-optional_digits] + text[-optional_digits:].rstrip("0")).rstrip(".") for text in texts]
        return texts if self.is_plain else [self.decorate_number(text) for text in texts]

    def decorate_number(self, text: str) -> str:
        """Apply padding, Indian grouping, affixes and the negative style to a formatted number."""
        digits, point, fraction = text.lstrip("-").partition(".")
        if self.indian_grouping:
            digits = re.sub(r"(\d)(?=(?:\d\d)*\d{3}$)", r"\1,", digits.replace(",", ""))
        magnitude = self.prefix + digits.zfill(self.width) + point + fraction + self.suffix
        template = {"leading": "-{}", "trailing": "{}-", "parentheses": "({})"}[self.negative_style]
        return template.format(magnitude) if text.startswith("-") else magnitude
