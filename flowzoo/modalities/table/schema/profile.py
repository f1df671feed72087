"""The statistics of one column's cells, from which its type is inferred."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import numpy as np
import pandas as pd

from flowzoo.codecs.table.cells import (
    MISSING_MARKERS,
    NUMERIC_MISSING_MARKERS,
    convert_to_native_dtype,
    factorize_cells,
    is_text,
)
from flowzoo.codecs.table.columns import Column
from flowzoo.codecs.table.entity_counts import Entities, count_entities, mark_first_occurrences
from flowzoo.modalities.table.schema import headers
from flowzoo.utils.errors import FlowzooError, format_list

ColumnType = TypeVar("ColumnType", bound=Column)


@dataclass(frozen=True)
class ColumnProfile:
    """One column's cells. Every mask in this class has one entry for each of `unique_values`."""

    name: str | int
    cells: pd.Series
    is_raw_text: bool  # whether the cells are a file's unparsed text, which gets a numeric dtype where possible
    min_count: int
    entities: Entities = None  # if set, all counts are of entities instead of rows

    @cached_property
    def _factorization(self) -> tuple[np.ndarray, pd.Series]:
        return factorize_cells(self.cells)

    @property
    def codes(self) -> np.ndarray:
        """Each cell's index into `unique_values`, or -1 if it is null."""
        return self._factorization[0]

    @property
    def unique_values(self) -> pd.Series:
        """The unique non-null cells, including missing-value markers."""
        return self._factorization[1]

    @cached_property
    def counts(self) -> np.ndarray:
        """The number of entities that have each of `unique_values`."""
        codes = self.codes if self.entities is None else self.codes[mark_first_occurrences(self.entities, self.codes)]
        return np.bincount(codes[codes >= 0], minlength=len(self.unique_values))

    @cached_property
    def is_missing(self) -> np.ndarray:
        """The mask of the missing-value markers that apply in a categorical column."""
        texts = self.unique_values
        if not self.is_raw_text:
            return np.zeros(len(texts), bool)
        is_marker = texts.isin(MISSING_MARKERS)
        # NA is also the code of Namibia and of North America.
        is_na_code = (texts == "").any() or ((~is_marker).any() and texts[~is_marker].str.fullmatch("[A-Z]{2,4}").all())
        return np.asarray(is_marker & ~((texts == "NA") & is_na_code))

    @cached_property
    def present_values(self) -> pd.Series:
        """`unique_values` without the missing-value markers."""
        return self.unique_values[~self.is_missing]

    @cached_property
    def present_counts(self) -> np.ndarray:
        """The counts of `present_values`."""
        return np.asarray(self.counts[~self.is_missing])

    @cached_property
    def frequent_fraction(self) -> float:
        """The fraction of the non-missing cells whose value at least `min_count` entities have."""
        counts = self.present_counts
        return float(counts[counts >= self.min_count].sum() / counts.sum())

    @cached_property
    def dtype(self) -> str:
        """The name of the cells' native dtype."""
        dtype = convert_to_native_dtype(self.cells.iloc[:0] if self.cells.dtype != object else self.cells).dtype
        return "decimal" if str(dtype).startswith("decimal") else str(dtype)

    @cached_property
    def header(self) -> list[str]:
        """The normalized words of the column name."""
        return headers.tokenize_header(self.name)

    @property
    def is_text(self) -> bool:
        """Whether the cells are strings."""
        return is_text(self.unique_values)

    @property
    def is_postal(self) -> bool:
        """Whether the header names a postal code."""
        return not headers.POSTAL_WORDS.isdisjoint(self.header)

    def count_entities(self, mask: np.ndarray) -> int:
        """Count the entities that have any of the unique values selected by `mask`."""
        return count_entities(self.entities, np.append(mask, False)[self.codes])

    def match_values(self, pattern: str) -> np.ndarray:
        """Return the mask of the unique values that fully match the regular expression `pattern`."""
        return np.asarray(self.unique_values.astype("str").str.fullmatch(pattern), dtype=bool)

    def is_negligible(self, mask: np.ndarray) -> bool:
        """Return whether the unique values selected by `mask` are too rare to determine the column's kind."""
        cell_count = self.counts[mask].sum()
        return bool(cell_count < self.min_count and cell_count <= self.counts.sum() / 20)

    def complete_column(self, column: ColumnType, is_missing: np.ndarray, dtype: str | None = None) -> ColumnType:
        """Set the name, dtype and missing-value marker of `column`.

        `dtype` overrides the cells' dtype, and becomes nullable if a cell is missing.
        """
        by_frequency = self.unique_values[is_missing].iloc[np.argsort(-self.counts[is_missing])]
        markers = [text for text in by_frequency if str(text).lower() in NUMERIC_MISSING_MARKERS]
        if dtype and (is_missing.any() or (self.codes < 0).any()):
            dtype = {"int64": "Int64", "bool": "boolean"}.get(dtype, dtype)
        return replace(
            column,
            name=self.name,
            dtype=dtype or (str(self.unique_values.dtype) if self.dtype == "category" else self.dtype),
            is_object_dtype=self.cells.dtype == object,
            missing_marker=markers[0] if markers and self.is_text else "",
        )

    def classify_unparsed_cells(self, values: np.ndarray, kind: str, is_forced: bool) -> str | None:
        """Decide whether the cells that failed to parse as `kind` may count as missing.

        Args:
            values: The parsed `unique_values`, with NaN for a failure.
            kind: "number" or "date".
            is_forced: Whether `data.columns` sets the kind.

        Returns:
            A note for `flowzoo data inspect`, which may be empty, or None if the column is not of this kind.
        """
        counts, is_parsed = self.counts, np.isfinite(values)
        if self.count_entities(is_parsed) < self.min_count:
            return None
        unparsed_texts, is_invalid = self.unique_values[~is_parsed].astype("str"), ~is_parsed
        is_invalid[~is_parsed] = ~unparsed_texts.str.lower().isin(NUMERIC_MISSING_MARKERS)
        is_none_level = (counts[~is_parsed] >= self.min_count) & unparsed_texts.isin(["none", "None"]).to_numpy()
        if is_none_level.any() and is_parsed.sum() < 10 and not is_forced:  # levels such as none, 1, 2, 3
            return None
        if not is_invalid.any():
            return ""
        invalid_counts = counts[is_invalid]
        if not is_forced:
            has_many_invalid = is_parsed.sum() < 10 or is_invalid.sum() > max(5, is_parsed.sum() / 10)
            if has_many_invalid and not self.is_negligible(is_invalid):
                return None
            if invalid_counts.max() >= self.min_count or invalid_counts.sum() > max(counts.sum() / 100, 4):
                if counts[counts < self.min_count].sum() <= counts.sum() / 20:
                    return None  # A categorical column keeps nearly all of these values.
                examples = format_list(map(repr, self.unique_values[is_invalid]), 3)
                raise FlowzooError(
                    f"The column '{self.name}' contains {kind}s and also {examples}. Correct those cells, "
                    f"or set data.columns.{self.name}={kind} to read them as missing."
                )
        return f"{invalid_counts.sum():,} cells that are no {kind} count as missing"


def join_notes(*notes: str | None) -> str:
    """Join the non-empty `notes` with semicolons."""
    return "; ".join(filter(None, notes))
