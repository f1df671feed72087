"""Infers, parses and formats date and time patterns."""

import itertools
import re
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pandas as pd

from flowzoo.codecs.table.cells import UNUSUAL_SPACE, normalize_spaces, subsample_texts

SECONDS_PER_DAY = 86_400
COMPACT_PATTERNS = {"%Y%m%d": 10_000, "%Y%m": 100}  # patterns that look like integers, and the place value of the year
DAY_FIRST_PATTERNS = [f"%d{separator}%m{separator}{year}" for separator in "/-" for year in ("%Y", "%y")]
DAY_PATTERNS = [
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y%m%d", "%d.%m.%Y", "%d.%m.%y"),
    *(pattern for day_first in DAY_FIRST_PATTERNS for pattern in (day_first, f"%m{day_first[2]}%d{day_first[5:]}")),
    *("%d-%b-%Y", "%d-%b-%y", "%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%d%b%Y"),
    *("%a, %d %b %Y", "%A, %B %d, %Y", "%Y%m", "%Y-%m", "%Y/%m", "%m/%Y", "%b %Y", "%B %Y", "%b-%y"),
    *("%B %d %Y", "%d %b %y", "%d. %B %Y", "%d/%b/%Y", "%a %b %d %Y", "%m.%d.%Y", "%Y年%m月%d日", "%Y년 %m월 %d일"),
    *("%a %b %d %H:%M:%S %Y", "%d.%m.%Y %H.%M", "%Y%m%d%H%M%S"),  # TIME_PATTERN does not match these times of day.
]
TIME_PATTERN = re.compile(
    r"(?:(?:^|(?P<separator>T| at |,? +|(?<=/\d{4}):))\d{1,2}:\d\d(?P<seconds>:\d\d)?|(?P<compact>T\d{6}))"
    r"(?:(?P<decimal_mark>\.|(?<=:\d\d:\d\d),)(?P<fraction>\d+))?"
    r"(?P<meridiem>\s?[APap]\.?\s?[Mm]\.?)?"
    r"(?P<zone> ?(?:Z|UTC|[-+]\d\d(?::?\d\d)?)| (?:[A-Z]{2,5}(?:[-+][\d:]+)?|[A-Z][a-z]+/[\w/]+))?$"
)
OFFSET_PATTERN = r" ?(?:Z|UTC|[-+]\d\d(?::?\d\d)?)"
MAX_SECONDS = 253_402_300_799  # the end of the year 9999, which float rounding must not exceed
UNPADDED_MARKER = "~"  # marks a field whose leading zero is removed after strftime


@dataclass(frozen=True)
class DateFormat:
    """The text format of a date column.

    Values are seconds since 1970 in the local time of `zone`, so daylight saving time does not shift a time of day.
    """

    pattern: str = "%Y-%m-%d"
    unpadded_fields: str = ""  # the strftime directives, among "dmHI", that have no leading zero
    fraction_digits: int = 0  # decimals of the seconds
    zone: str = ""
    zone_text: str = ""  # the suffix after the time
    max_year: int = 2068  # the latest year that a two-digit year can denote
    lowercase_am_pm: bool = False
    meridiem_tail: str = ""  # the text that replaces the "M" of AM and PM, such as ".m." in "a.m."
    omits_midnight: bool = False  # whether 00:00 is written as the date alone
    zone_labels: dict[str, str] = field(default_factory=dict)  # each %z offset of `zone`, and its text such as " EDT"

    @classmethod
    def infer_formats(cls, texts: pd.Series) -> list[Self]:
        """Return the formats that parse the most `texts`: none, one, or a day-first and a month-first one."""
        character = rf"(?:[-+\w/.:, 年月日년월일]|{UNUSUAL_SPACE})"
        sample = subsample_texts(texts[texts.str.fullmatch(f"{character}*[0-9][0-9]{character}*")])
        if sample.empty:
            return []
        times = np.array([TIME_PATTERN.search(text) for text in sample], dtype=object)
        days = normalize_spaces(sample.str.replace(TIME_PATTERN, "", regex=True))
        is_numeric = days.str.fullmatch(r"[-+]?[0-9]*\.?[0-9]+").all()  # the common case, for which few patterns apply
        if is_numeric and not days.str.match(r"(?:19|20)[0-9]{4}").any():
            return []  # Every all-digit pattern starts with a year and a month.
        patterns = [day for day in DAY_PATTERNS if not is_numeric or re.fullmatch("(%.)+", day)]
        masks = {day: parse_with_pattern(days, day).notna().to_numpy() for day in patterns}
        masks[""] = (days == "").to_numpy()  # a time without a date
        if not (max_count := max(mask.sum() for mask in masks.values())):
            return []
        candidates = [cls(day).with_time(list(times[mask])) for day, mask in masks.items() if mask.sum() == max_count]
        counts = [
            int(np.isfinite(candidate.parse_texts(texts if len(candidates) > 1 else sample)).sum())
            for candidate in candidates
        ]
        best = [
            candidate for candidate, count in zip(candidates, counts, strict=True) if count and count == max(counts)
        ]
        return [
            candidate.fit_padding(sample).fit_century(sample)
            for candidate in best[: 2 if best and best[0].pattern[:8] in DAY_FIRST_PATTERNS else 1]
        ]

    def with_time(self, matches: list[re.Match[str] | None]) -> Self:
        """Append the time of day. `matches` holds each cell's match of TIME_PATTERN."""
        times = [match for match in matches if match]
        if not times:
            return self

        def get_layout(match: re.Match[str]) -> tuple[object, ...]:
            # The ISO 8601 parser accepts any precision.
            is_iso = self.pattern == "%Y-%m-%d" and not match["meridiem"]
            omissions = (is_iso or not match[key] for key in ("seconds", "fraction", "meridiem"))
            return is_iso or match["separator"], *omissions

        layout = Counter(map(get_layout, times)).most_common(1)[0][0]
        times_in_layout = (match for match in times if get_layout(match) == layout)
        time = max(times_in_layout, key=lambda match: len(match[0]) - len(match["zone"] or ""))
        meridiem_separator, letter, tail = re.split("([APap])", time["meridiem"]) if time["meridiem"] else ("", "", "")
        hours = "%I" if letter else "%H"
        time_pattern = (
            "T%H%M%S" if time["compact"] else f"{time['separator'] or ''}{hours}:%M" + ":%S" * bool(time["seconds"])
        )
        time_pattern += f"{time['decimal_mark']}%f" * bool(time["fraction"]) + f"{meridiem_separator}%p" * bool(letter)
        midnight_count = sum(bool(re.match(r"\D*(?:[0:.]+$|12[0:]+\s?[Aa])", match[0])) for match in times)
        return replace(
            self,
            pattern=self.pattern + time_pattern,
            fraction_digits=min(len(time["fraction"] or ""), 6),
            lowercase_am_pm=letter.islower(),
            meridiem_tail=tail,
            omits_midnight=len(matches) - len(times) > midnight_count,
        ).with_zone(Counter(match["zone"] or "" for match in times).most_common(1)[0][0])

    def with_zone(self, label: str) -> Self:
        """Set the zone from its `label`. An abbreviation such as IST is ambiguous, so it is kept only as text."""
        zone = str(pd.Timestamp(f"2000-01-01 00:00 {label.strip()}").tz) if re.fullmatch(OFFSET_PATTERN, label) else ""
        return replace(self, zone=zone, zone_text=label)

    @property
    def day_pattern(self) -> str:
        """`pattern` without the time of day."""
        return re.split("(?:T| at |,? +|:|^)%[HI]", self.pattern)[0]

    def fit_padding(self, texts: pd.Series) -> Self:
        """Choose the `unpadded_fields` that reproduce the most `texts`."""
        values = self.parse_texts(texts)
        is_parsed = np.isfinite(values)
        candidates = [
            replace(self, unpadded_fields="".join(fields))
            for fields in itertools.product(["", "d"], ["", "m"], ["", "HI"])
        ]
        return max(
            candidates, key=lambda candidate: (texts[is_parsed] == candidate.format_values(values[is_parsed])).sum()
        )

    def fit_century(self, texts: pd.Series) -> Self:
        """For two-digit years, set `max_year` to the middle of the widest gap between the years in `texts`."""
        values = self.parse_texts(texts)
        years = np.unique(self.to_timestamps(values[np.isfinite(values)]).year)
        if "%y" not in self.pattern or not len(years):
            return self
        gaps = np.diff(years, append=years[0] + 100)
        return replace(self, max_year=min(int(years[gaps.argmax()] + gaps.max() // 2), self.max_year))

    def parse_texts(self, texts: pd.Series) -> np.ndarray:
        """Return the value of each text, or NaN if it does not match."""
        texts, pattern = normalize_spaces(texts), re.sub(UNUSUAL_SPACE, " ", self.pattern)
        for offset, label in self.zone_labels.items():
            texts = texts.str.replace(f"{re.escape(label)}$", offset, regex=True)
        if not self.zone:
            texts = texts.str.removesuffix(self.zone_text) if self.zone_text else texts
        if "%p" in pattern:
            texts = texts.str.replace(r"(\d ?[APap])\.? ?[Mm]\.?", r"\1M", regex=True)
        zoned = texts.str.replace(" ?UTC$", "Z", regex=True)
        is_iso = re.fullmatch(r"%Y-%m-%d([T ]%H:%M(:%S(\.%f)?)?)?", pattern)
        if is_iso:  # ISO 8601 texts often omit seconds and fractions that are zero.
            times = parse_with_pattern(zoned.where(zoned.str.match(r"\d{4}-\d\d?-\d\d?")), "ISO8601")
        else:
            zoned = zoned.str.replace(r" ([-+]\d+:?\d*)$", r"\1", regex=True)
            times = parse_with_pattern(zoned, pattern + "%z" * bool(self.zone))
        if "%y" in self.pattern:
            times = times.mask(times.dt.year > self.max_year, times - pd.DateOffset(years=100))
        values = self.to_seconds(times)
        if self.omits_midnight:
            days = DateFormat(self.day_pattern, max_year=self.max_year).parse_texts(
                texts.where(~texts.str.contains(":"))
            )
            values = np.where(np.isnan(days), values, days)
        return values

    def to_seconds(self, times: pd.Series) -> np.ndarray:
        """Convert timestamps to values."""
        if times.dt.tz is not None:
            times = times.dt.tz_convert(self.zone or "UTC").dt.tz_localize(None)
        timestamps = times.to_numpy("datetime64[us]")
        return np.where(np.isnat(timestamps), np.nan, np.minimum(timestamps.astype(np.int64) / 1e6, MAX_SECONDS))

    def to_timestamps(self, values: np.ndarray) -> pd.DatetimeIndex:
        """Convert values to timestamps in `zone`."""
        seconds = np.floor(values)
        microseconds = ((values - seconds).round(self.fraction_digits) * 1e6).round()
        times = pd.DatetimeIndex(seconds.astype("datetime64[s]") + microseconds.astype("timedelta64[us]"))
        if not self.zone:
            return times
        return times.tz_localize(self.zone, ambiguous=np.zeros(len(times), bool), nonexistent="shift_forward")

    def format_values(self, values: np.ndarray) -> list[str]:
        """Format finite `values` as strings."""
        pattern = (
            re.sub(f"%[{self.unpadded_fields or UNPADDED_MARKER}]", UNPADDED_MARKER + r"\g<0>", self.pattern)
            + self.zone_text
        )
        texts = self.to_timestamps(values).strftime(pattern)
        if self.unpadded_fields:
            texts = texts.str.replace(f"{UNPADDED_MARKER}0?", "", regex=True)
        if self.fraction_digits:
            texts = texts.str.replace(
                rf"(\d[.,]\d{{{self.fraction_digits}}})\d{{{6 - self.fraction_digits}}}", r"\1", regex=True
            )
        if self.lowercase_am_pm or self.meridiem_tail:
            for letter in "AP":
                meridiem = (letter.lower() if self.lowercase_am_pm else letter) + (self.meridiem_tail or "m")
                texts = texts.str.replace(rf"(\d(?:\s|{UNUSUAL_SPACE})?){letter}M", rf"\1{meridiem}", regex=True)
        for offset, label in self.zone_labels.items():
            texts = texts.str.replace(f"{re.escape(offset)}$", label, regex=True)
        if self.zone_text == "%z" and not self.zone_labels:
            texts = texts.str.replace(r"(\d\d)$", r":\1", regex=True)
        if self.omits_midnight:
            texts = texts.where(
                values % SECONDS_PER_DAY != 0, DateFormat(self.day_pattern, self.unpadded_fields).format_values(values)
            )
        return list(texts)


def parse_with_pattern(texts: pd.Series, pattern: str) -> pd.Series:
    """Parse `texts` with a strptime `pattern`, giving NaT where they do not match."""
    # strptime accepts single digits, so it would parse the number 202311, or the version 1.2.10, as a date.
    required_shapes = {
        "%Y%m%d": r"(?:19|20)\d{6}(?:T.*)?",
        "%d.%m.%y": r"\d\d\.\d\d\.\d\d(?: .*)?",
        "%Y-%m": r"\d{4}-\d\d",
    }
    required_shapes |= {"%Y%m": r"(?:19|20)\d{4}", "%H%M": r"\d{4}", "%Y%m%d%H": r"(?:19|20)\d{12}"}
    if shape := required_shapes.get(pattern[:8].partition("T")[0]) if pattern[:6] != "%Y-%m-" else None:
        texts = texts.where(texts.str.fullmatch(shape))
    return pd.to_datetime(texts, format=pattern, errors="coerce", utc=True)
