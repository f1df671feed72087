"""Formats that write one value as several numbers: durations such as 1:02:03, and pairs such as 120/80."""

import itertools
import re
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
import pandas as pd

MIN_MATCH_FRACTION = 0.9
COLON_DURATION = r"\d+(?::[0-5]\d){1,2}(?:\.\d+)?"
UNIT_PATTERN = r" ?(?:d(?:ays?)?|h(?:(?:ou)?rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)"
UNIT_DURATION = rf"(?i)(?:PT?)?(?:\d+(?:\.\d+)?{UNIT_PATTERN}(?:,? |T)?){{1,4}}(?:{COLON_DURATION})?"
UNIT_SECONDS = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
PAIR_BASE = 10_000


@dataclass(frozen=True)
class DurationFormat:
    """Values are seconds. Each field is a number, zero-padded to its width, followed by its suffix."""

    unit_seconds: list[int]
    suffixes: list[str]
    widths: list[int]
    prefix: str = ""
    decimals: int = 0  # decimal places of the last field
    omitted_zeros: Literal["none", "leading", "all"] = "none"
    pads_first_field: bool = True

    @classmethod
    def infer_format(cls, texts: pd.Series) -> Self | None:
        """Return the format of `texts`, or None if they are not durations or all are valid times of day."""
        has_colons = texts.str.fullmatch(COLON_DURATION)
        matches = texts[has_colons | texts.str.fullmatch(UNIT_DURATION)].tolist()
        if not matches or len(matches) < MIN_MATCH_FRACTION * len(texts):
            return None
        if has_colons.mean() > 0.5 and texts.str.match(r"2[4-9]:|[3-9]\d:|\d{3}|\d+:\d\d\.").sum() < 2:
            return None
        template = max(matches, key=lambda text: (len(re.findall(r"\d+", text)), len(text)))
        numbers, suffixes = zip(*re.findall(r"(\d+(?:\.\d+)?)(\D*)", template), strict=True)
        letters = [suffix.strip()[:1].lower() for suffix in suffixes]
        units = [UNIT_SECONDS.get(letter, 60 ** (len(letters) - 1 - index)) for index, letter in enumerate(letters)]
        if len(units) < 2 or units != sorted(set(units), reverse=True):
            return None
        prefix = re.split(r"\d", template)[0]
        base = cls(units, list(suffixes), [], prefix, len(numbers[-1].partition(".")[2]))
        values = base.parse_texts(pd.Series(matches))
        is_parsed = np.isfinite(values)
        candidates = [
            replace(
                base,
                widths=[first_width, *[other_width] * (len(units) - 1)],
                omitted_zeros=omitted,
                pads_first_field=pads,
            )
            for first_width, other_width, pads in itertools.product((1, 2), (2, 1), (True, False))
            for omitted in ("none", "leading", "all")
        ]
        expected = np.array(matches)[is_parsed]
        return max(candidates, key=lambda candidate: (expected == candidate.format_values(values[is_parsed])).sum())

    def parse_texts(self, texts: pd.Series) -> np.ndarray:
        """Return the seconds of each text, or NaN if it does not match."""
        # Lazy groups align 59:30 to the last two fields of 1:02:03.
        suffixes = [rf" ?{text.strip()[0]}[a-z]*,? ?" if text.strip(": ") else text for text in self.suffixes]
        fields = "".join(rf"(?:(\d+(?:\.\d+)?){suffix})??" for suffix in suffixes)
        pattern = re.compile(("PT?" if self.prefix else "") + fields, re.IGNORECASE)
        values = np.full(len(texts), np.nan)
        for index, text in enumerate(texts):
            if not text.replace(".", "").isdecimal() and (match := pattern.fullmatch(text)) and match.lastindex:
                values[index] = np.dot([float(number or 0) for number in match.groups()], self.unit_seconds)
        return values.round(6)

    def format_values(self, values: np.ndarray) -> list[str]:
        return [self.format_value(value) for value in values.tolist()]

    def format_value(self, seconds: float) -> str:
        """Format one duration, given in `seconds`."""
        scale = 10**self.decimals
        remainder, numbers = round(seconds / self.unit_seconds[-1] * scale), []
        for unit in self.unit_seconds[:-1]:
            number, remainder = divmod(remainder, unit // self.unit_seconds[-1] * scale)
            numbers.append(number)
        numbers.append(remainder / scale)
        last = len(numbers) - 1
        nonzero = [index for index, number in enumerate(numbers) if number] or [last]
        start = 0 if self.omitted_zeros == "none" else min(nonzero[0], last - (":" in self.suffixes))
        indices = nonzero if self.omitted_zeros == "all" and ":" not in self.suffixes else range(start, last + 1)
        text = self.prefix
        for index in indices:
            width = self.widths[index] if self.pads_first_field or index != indices[0] else 1
            decimals = self.decimals * (index == last)
            text += f"{numbers[index]:0{width + decimals + bool(decimals)}.{decimals}f}{self.suffixes[index]}"
        return text.rstrip(", T")


@dataclass(frozen=True)
class PairFormat:
    """Two integers with a separator, packed into the value first * PAIR_BASE + second."""

    separator: str
    widths: list[int]
    suffix: str = ""

    @classmethod
    def infer_format(cls, texts: pd.Series) -> Self | None:
        """Return the format of `texts`, or None if they are not pairs."""
        fields = texts.str.extract(r"^([0-9]{1,4})( ?[-/x×] ?)([0-9]{1,4})((?: ?[A-Za-z]{1,6})?)$").dropna()
        if fields.empty or len(fields) < MIN_MATCH_FRACTION * len(texts):
            return None
        separator, suffix = fields[1].mode()[0], fields[3].mode()[0]
        if "-" in separator and fields[2].str.len().max() > 3:  # A local phone number has the form 555-0101.
            return None
        widths = [int(fields[key].str.len().min()) if fields[key].str.match("0.").any() else 1 for key in (0, 2)]
        return cls(separator, widths, suffix)

    def parse_texts(self, texts: pd.Series) -> np.ndarray:
        """Return the packed value of each text, or NaN if it does not match."""
        texts = texts.str.replace(f"{self.suffix}$", "", regex=True)
        fields = texts.str.extract(rf"^([0-9]{{1,4}}) ?{self.separator.strip()} ?([0-9]{{1,4}})$").astype(float)
        return np.asarray(fields[0] * PAIR_BASE + fields[1])

    def format_values(self, values: np.ndarray) -> list[str]:
        pairs = (divmod(round(value), PAIR_BASE) for value in values.tolist())
        return [
            f"{first:0{self.widths[0]}}{self.separator}{second:0{self.widths[1]}}{self.suffix}"
            for first, second in pairs
        ]
