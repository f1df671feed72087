"""Column types. Each parses cells to floats, with NaN for a missing cell, and converts floats back to cells."""

import random
import string
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api import types

from flowzoo.codecs.table.cells import MISSING_MARKERS, factorize_cells, is_text, normalize_texts, to_comparison_key
from flowzoo.codecs.table.compound_formats import PAIR_BASE
from flowzoo.codecs.table.date_formats import SECONDS_PER_DAY, DateFormat
from flowzoo.codecs.table.number_formats import NumberFormat
from flowzoo.codecs.table.rounding import count_decimals
from flowzoo.utils.errors import FlowzooError, format_suggestion

Level = bool | int | float | str
FIRST_DAY = np.datetime64("0001-01-01")
SERIAL_EPOCH, MAX_SERIAL = 25_569, 73_051  # spreadsheet date serials of 1970-01-01 and 2100-01-01
FORMAT_INDEX_SCALE = 100
PII_TEMPLATES = {"id": "synthetic-{}", "name": "Name {}", "email": "person{}@example.com", "text": "text"}


def map_unique_values(convert: Callable[[np.ndarray], list[Any]], values: np.ndarray, missing: object) -> np.ndarray:
    """Call `convert` once on the unique `values`, and return each value's result, or `missing` for NaN."""
    codes, unique_values = pd.factorize(values)
    return np.array([*convert(unique_values), missing], dtype=object)[codes]


@dataclass(frozen=True, kw_only=True)
class Column(ABC):
    """Converts between the cells of one column and float values."""

    name: str | int
    kind: str
    dtype: str
    is_object_dtype: bool = False  # whether the input DataFrame holds Python objects
    missing_marker: str = ""  # the text of a missing cell
    note: str = ""  # printed by `flowzoo data inspect`; it is stored, so its wording affects `Space.fingerprint`

    @property
    def is_composite(self) -> bool:
        """Whether a value packs two quantities, so that sums and differences of values are meaningless."""
        return False

    @abstractmethod
    def parse_cells(self, cells: pd.Series) -> np.ndarray:
        """Return the values of non-null `cells`, with NaN for a cell that cannot be parsed."""

    @abstractmethod
    def format_values(self, values: np.ndarray) -> list[str]:
        """Format finite `values` as strings."""

    @abstractmethod
    def cast_values(self, values: np.ndarray) -> Any:
        """Convert `values` to an array of `dtype`, which is not a string dtype."""

    def read_cells(self, cells: pd.Series) -> np.ndarray:
        """Return the value of each cell, parsing each unique cell once."""
        return self.read_factorized(*factorize_cells(cells))

    def read_factorized(self, codes: np.ndarray, unique_cells: pd.Series) -> np.ndarray:
        """Return the value of each cell, given the result of `factorize_cells`."""
        values = np.append(self.parse_cells(unique_cells), np.nan)
        return np.where(np.isfinite(values), values, np.nan)[codes]

    def parse_scalar(self, cell: object) -> float:
        """Return the value of one cell in `where`, or raise a FlowzooError if it is invalid."""
        value = float(self.read_cells(pd.Series([cell]))[0])
        if np.isnan(value) and not (pd.isna(cell) or cell in MISSING_MARKERS):
            raise FlowzooError(f"The column '{self.name}' requires a valid {self.kind}, got '{cell}'.")
        return value

    def to_texts(self, values: np.ndarray) -> np.ndarray:
        """Format `values` as strings, with `missing_marker` for NaN."""
        return map_unique_values(self.format_values, values, self.missing_marker)

    def to_series(self, values: np.ndarray) -> pd.Series:
        """Convert `values` to a Series of `dtype`."""
        if self.dtype != "category" and types.is_string_dtype(self.dtype.replace("decimal", "float")):
            codes, unique_values = pd.factorize(values)  # The code of NaN is -1, which selects None.
            unique_texts = pd.Series([*self.format_values(unique_values), None], dtype=self.dtype)
            return pd.Series(unique_texts.array.take(codes), dtype=self.dtype)
        return pd.Series(self.cast_values(values))

    def to_variables(self, values: np.ndarray) -> list[np.ndarray]:
        """Split `values` into the variables that the model learns."""
        return [values]

    def from_variables(self, variables: list[np.ndarray]) -> np.ndarray:
        """Invert `to_variables`."""
        return variables[0]


@dataclass(frozen=True, kw_only=True)
class NumberColumn(Column):
    """A column of numbers, durations in seconds, or packed pairs."""

    kind: Literal["number", "integer"]
    text_format: NumberFormat
    rounds_cells: bool = False  # whether the rare fractional cells of an integer column are rounded

    @property
    def is_composite(self) -> bool:
        return self.text_format.pair is not None

    def parse_cells(self, cells: pd.Series) -> np.ndarray:
        values = self._parse_unrounded(cells)
        return values.round() if self.rounds_cells else values

    def _parse_unrounded(self, cells: pd.Series) -> np.ndarray:
        if is_text(cells):
            return self.text_format.parse_texts(cells)
        values: np.ndarray = (cells.dt.total_seconds() if cells.dtype.kind == "m" else cells).to_numpy(float)
        decimals = count_decimals(values) if cells.dtype.kind == "f" and cells.dtype.itemsize < 8 else None
        return values if decimals is None else values.round(decimals)  # so that float32 0.1 becomes float64 0.1

    def format_values(self, values: np.ndarray) -> list[str]:
        return self.text_format.format_values(values)

    def cast_values(self, values: np.ndarray) -> Any:
        if self.dtype == "decimal":
            decimals = map_unique_values(lambda uniques: [*map(Decimal, self.format_values(uniques))], values, None)
            return pd.array(decimals, pd.ArrowDtype(pa.decimal128(38, self.text_format.decimals or 0)))
        is_timedelta = types.pandas_dtype(self.dtype).kind == "m"
        return pd.Series(pd.to_timedelta(values, "s").round("us") if is_timedelta else values).astype(self.dtype)

    def to_variables(self, values: np.ndarray) -> list[np.ndarray]:
        return [values // PAIR_BASE, values % PAIR_BASE] if self.text_format.pair else [values]

    def from_variables(self, variables: list[np.ndarray]) -> np.ndarray:
        return (
            variables[0] * PAIR_BASE + variables[1]
            if self.text_format.pair
            else self.text_format.round_values(variables[0])
        )


@dataclass(frozen=True, kw_only=True)
class DateColumn(Column):
    """A column of dates or times, as seconds since 1970.

    Its variables are a day index, which counts only the days in `weekmask` or else months, and the time of day. With
    several output formats, a value's hundredths of a second hold its format index, which is a further variable.
    """

    kind: Literal["date"]
    text_format: DateFormat
    has_time: bool = False
    weekmask: str = "1111111"  # the weekdays that occur, from Monday
    month_anchor: Literal["start", "end"] | None = None  # set if all dates are the first or the last day of a month
    other_formats: list[DateFormat] = field(default_factory=list)  # for the cells that `text_format` does not match
    output_format_count: int = 1  # formats beyond this count are parsed, and written in `text_format`
    parses_serials: bool = False  # whether a number is a spreadsheet date serial

    @property
    def accepts_any_day(self) -> bool:
        """Whether adding any number of days to a value gives a valid value."""
        return "0" not in self.weekmask and not self.month_anchor and not self.is_composite

    @property
    def is_composite(self) -> bool:
        return self.output_format_count > 1

    @property
    def formats(self) -> list[DateFormat]:
        """All formats, by format index."""
        return [self.text_format, *self.other_formats]

    def parse_cells(self, cells: pd.Series) -> np.ndarray:
        if cells.dtype.kind == "M":
            return self.text_format.to_seconds(pd.Series(pa.array(cells).to_pandas(date_as_object=False)))
        texts = (cells if is_text(cells) or self.parses_serials else cells.round().astype("Int64")).astype("str")
        values, format_indices = self.parse_formats(texts)
        if np.isnan(values).all():  # A file other than the training data may use another format.
            return next((inferred.parse_texts(texts) for inferred in DateFormat.infer_formats(texts)), values)
        if not self.is_composite:
            return values
        output_indices = np.where(format_indices < self.output_format_count, format_indices, 0)
        return values.round() + output_indices / FORMAT_INDEX_SCALE

    def parse_formats(self, texts: pd.Series) -> tuple[np.ndarray, np.ndarray]:
        """Return each text's value, and the index of its format."""
        values, format_indices = self.text_format.parse_texts(texts), np.zeros(len(texts), int)
        for index, date_format in enumerate(self.other_formats, start=1):
            is_pending = np.isnan(values)
            if date_format.zone_text and (index < self.output_format_count or not self.text_format.zone):
                # `text_format` has already parsed the texts with another UTC offset, by converting them.
                is_pending |= texts.str.endswith(date_format.zone_text).to_numpy()
            rows = np.flatnonzero(is_pending)
            parsed = date_format.parse_texts(texts.iloc[rows])
            rows = rows[np.isfinite(parsed)]
            values[rows], format_indices[rows] = parsed[np.isfinite(parsed)], index
        if self.parses_serials:
            serials = NumberFormat().parse_texts(texts)
            is_serial = np.isnan(values) & (serials > 60) & (serials < MAX_SERIAL)  # Serial 60 is a nonexistent day.
            values = np.where(is_serial, ((serials - SERIAL_EPOCH) * SECONDS_PER_DAY).round(), values)
        return values, format_indices

    def _split_format_index(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        seconds = values.round()
        return seconds, ((values - seconds) * FORMAT_INDEX_SCALE).round().clip(0, self.output_format_count - 1) + 0.0

    def format_values(self, values: np.ndarray) -> list[str]:
        if not self.is_composite:
            return self.text_format.format_values(values)
        seconds, format_indices = self._split_format_index(values)
        texts = np.empty(len(values), object)
        for index in np.unique(format_indices):
            texts[format_indices == index] = self.formats[int(index)].format_values(seconds[format_indices == index])
        return list(texts)

    def cast_values(self, values: np.ndarray) -> Any:
        if types.pandas_dtype(self.dtype).kind != "M":  # an integer date such as 20230623
            return pd.to_numeric(pd.Series(map_unique_values(self.format_values, values, None))).astype(self.dtype)
        return pd.Series(self.text_format.to_timestamps(values)).astype(self.dtype)

    def align_to_calendar(self, values: np.ndarray) -> np.ndarray:
        """Move each value to the nearest `month_anchor`, or to the next day in `weekmask`."""
        offset_days = {"start": 15, "end": -15, None: 0}[self.month_anchor]
        return self.from_variables(self.to_variables(values + offset_days * SECONDS_PER_DAY))

    def to_variables(self, values: np.ndarray) -> list[np.ndarray]:
        values, *format_indices = self._split_format_index(values) if self.is_composite else (values,)
        days = (np.nan_to_num(values) // SECONDS_PER_DAY).astype("datetime64[D]")
        indices = days.astype("datetime64[M]") if self.month_anchor else np.busday_count(FIRST_DAY, days, self.weekmask)
        day_indices = np.where(np.isnan(values), np.nan, indices.astype(np.int64))
        times_of_day = [(values % SECONDS_PER_DAY).round(self.text_format.fraction_digits)] if self.has_time else []
        return [day_indices, *times_of_day, *format_indices]

    def from_variables(self, variables: list[np.ndarray]) -> np.ndarray:
        indices = np.nan_to_num(variables[0]).astype(np.int64)
        if self.month_anchor:
            offset = int(self.month_anchor == "end")
            days = (indices + offset).astype("datetime64[M]").astype("datetime64[D]") - np.timedelta64(offset, "D")
        else:
            days = np.busday_offset(FIRST_DAY, indices, "forward", self.weekmask)
        midnights = np.where(np.isnan(variables[0]), np.nan, days.astype(np.int64) * SECONDS_PER_DAY)
        values = midnights + variables[1] if self.has_time else midnights
        return values + np.nan_to_num(variables[-1]) / FORMAT_INDEX_SCALE if self.is_composite else values


@dataclass(frozen=True, kw_only=True)
class CategoricalColumn(Column):
    """A column whose values are indices into `levels`. An unknown cell is parsed as `fallback_index`."""

    kind: Literal["category", "boolean", "code", "constant"]
    levels: list[Level]
    fallback_index: int = 0
    has_rare_level: bool = False  # whether the fallback is a placeholder for rare values, or the most frequent level
    ordered: bool = False

    def parse_cells(self, cells: pd.Series) -> np.ndarray:
        indices = self.find_level_indices(cells)
        is_missing = cells.isin(MISSING_MARKERS | {self.missing_marker}).to_numpy() if is_text(cells) else False
        return np.where(indices >= 0, indices, np.where(is_missing | (not self.levels), np.nan, self.fallback_index))

    def parse_scalar(self, cell: object) -> float:
        if not pd.isna(cell) and (index := self.find_level_indices(pd.Series([cell]))[0]) >= 0:
            return float(index)
        if pd.isna(cell) or cell in MISSING_MARKERS:
            return np.nan
        raise FlowzooError(
            f"The column '{self.name}' has no value '{cell}', or its count was below data.min_count. "
            + format_suggestion(str(cell), map(str, self.levels))
        )

    def find_level_indices(self, cells: pd.Series) -> np.ndarray:
        """Return each cell's index into `levels`, or -1. Typed values match their string representations."""
        if is_text(cells) and self.kind != "boolean" and all(isinstance(level, str) for level in self.levels):
            keys = normalize_texts(pd.Series(self.levels, dtype="str")).drop_duplicates()
            return np.append(keys.index, -1)[pd.Index(keys).get_indexer(normalize_texts(cells))]
        index_by_key = {to_comparison_key(level): index for index, level in enumerate(self.levels)}
        return np.array([index_by_key.get(to_comparison_key(cell), -1) for cell in cells.tolist()], dtype=int)

    def format_values(self, values: np.ndarray) -> list[str]:
        return [str(self.levels[int(value)]) for value in values]

    def cast_values(self, values: np.ndarray) -> Any:
        codes = np.nan_to_num(values, nan=-1).astype(int)
        if self.dtype == "category":
            return pd.Categorical.from_codes(codes, pd.Index(self.levels), self.ordered)
        levels = [to_comparison_key(level) == "true" if self.kind == "boolean" else level for level in self.levels]
        return pd.Series(np.array([*levels, None], dtype=object)[codes]).astype(self.dtype)


@dataclass(frozen=True, kw_only=True)
class PIIColumn(Column):
    """A PII column. Parsing keeps only whether a cell is missing, and formatting maps row indices to placeholders."""

    kind: Literal["id", "name", "email", "text"]
    first_id: int | None = None  # set for numeric ids
    width: int = 0  # numeric ids are zero-padded to it
    template: str = ""  # set for postal codes, with 9 for a digit and A for a letter

    def parse_cells(self, cells: pd.Series) -> np.ndarray:
        is_missing = (
            cells.isin(MISSING_MARKERS | {self.missing_marker}) if is_text(cells) else np.zeros(len(cells), bool)
        )
        return np.where(is_missing, np.nan, 0.0)

    def format_values(self, values: np.ndarray) -> list[str]:
        if self.template:
            return [fill_template(self.template, int(row_index)) for row_index in values]
        if self.first_id is not None:
            return [f"{self.first_id + int(row_index):0{self.width}}" for row_index in values]
        return [PII_TEMPLATES[self.kind].format(int(row_index) + 1) for row_index in values]

    def cast_values(self, values: np.ndarray) -> Any:
        return pd.Series(values + (self.first_id or 0)).astype(self.dtype)


def fill_template(template: str, row_index: int) -> str:
    """Replace each 9 by a random digit and each A by a random letter, seeded by `row_index`."""
    rng = random.Random(row_index)
    alphabets = {"9": string.digits, "A": string.ascii_uppercase}
    return "".join(rng.choice(alphabets.get(symbol, symbol)) for symbol in template)


AnyColumn = NumberColumn | DateColumn | CategoricalColumn | PIIColumn
