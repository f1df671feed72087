"""Exact copies in a synthetic table: of an entity's identifying values, and of PII cells."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.stats import binom

from flowzoo.codecs.table.cells import factorize_cells, to_comparison_key
from flowzoo.codecs.table.codec import TableCodec
from flowzoo.codecs.table.columns import PIIColumn
from flowzoo.codecs.table.entity_counts import Entities, mark_first_occurrences

SHUFFLED_ROW_COUNT, SIGNIFICANCE_LEVEL, MIN_CHANCE_RATE = 20_000, 1e-3, 1e-5
Leak = dict[str, Any]  # kind, columns, rows and fraction, as `evaluate` returns them


def hash_rows(values: np.ndarray) -> np.ndarray:
    """Return a 64-bit hash of each row. Adding 0.0 maps -0.0 to 0.0."""
    return np.asarray(pd.util.hash_pandas_object(pd.DataFrame(values + 0.0), index=False))


@dataclass(frozen=True)
class RareKeys:
    """The keys that fewer than `min_count` real entities have, and the probability that a new entity has one."""

    keys: pd.Index
    chance_rate: float

    @classmethod
    def from_keys(cls, keys: np.ndarray, entities: Entities, min_count: int) -> Self:
        """Count the entities that have each of the rows' `keys`."""
        counts = pd.Series(keys if entities is None else keys[mark_first_occurrences(entities, keys)]).value_counts()
        min_count = max(min_count, 2)
        # Leave one out: an entity matches a rare key if 1 to min_count − 1 others have its key.
        return cls(counts.index[counts < min_count], counts[counts.between(2, min_count)].sum() / max(counts.sum(), 1))

    def match_keys(self, keys: np.ndarray) -> np.ndarray:
        """Return whether each of `keys` is a rare real key."""
        return np.asarray(self.keys.get_indexer(keys) >= 0)


def is_above_chance(is_copy: np.ndarray, chance_rate: float) -> bool:
    """Test the copies against twice the chance rate, which is only an estimate. The tested rate stays below 1."""
    rate = max(min(2 * chance_rate, (1 + chance_rate) / 2), MIN_CHANCE_RATE)
    return bool(binom.sf(is_copy.sum() - 1, len(is_copy), rate) < SIGNIFICANCE_LEVEL)


def build_leak(kind: str, columns: list[str], is_copy: np.ndarray) -> Leak:
    """Return the JSON record of the rows that `is_copy` marks."""
    return {"kind": kind, "columns": columns, "rows": int(is_copy.sum()), "fraction": float(is_copy.mean())}


class CopyDetector:
    """Matches rows to training entities by their static columns if those identify most entities, else by all."""

    def __init__(self, table: TableCodec, train: np.ndarray, entities: Entities, min_count: int) -> None:
        public_indices = [index for index, column in enumerate(table.columns) if not isinstance(column, PIIColumn)]
        static_indices = [
            index for index in public_indices if table.column_names[index] in table.entity_key.static_columns
        ]
        self.columns = public_indices
        if entities is not None and len(static_indices) > 1:
            rare_count = len(RareKeys.from_keys(hash_rows(train[:, static_indices]), entities, min_count).keys)
            self.columns = static_indices if 2 * rare_count > len(pd.unique(entities)) else public_indices
        self.names = [table.column_names[index] for index in self.columns]
        self.rare_keys = RareKeys.from_keys(hash_rows(train[:, self.columns]), entities, min_count)
        rng = np.random.default_rng(0)
        resampled_columns = [rng.choice(train[:, index], SHUFFLED_ROW_COUNT) for index in self.columns]
        self.chance_rate = max(
            self.rare_keys.chance_rate, self.rare_keys.match_keys(hash_rows(np.stack(resampled_columns, 1))).mean()
        )

    def match_rows(self, values: np.ndarray) -> np.ndarray:
        """Return whether each row has a training entity's identifying values."""
        return self.rare_keys.match_keys(hash_rows(values[:, self.columns]))

    def find_leaks(self, values: np.ndarray) -> list[Leak]:
        """Return one leak if significantly more rows match than by chance, and otherwise none."""
        is_copy = self.match_rows(values)
        return [build_leak("entities", self.names, is_copy)] if is_above_chance(is_copy, self.chance_rate) else []


def normalize_cells(cells: pd.Series) -> np.ndarray:
    """Format cells as text that is independent of case, padding and dtype. A missing cell is the empty string."""
    codes, unique_values = factorize_cells(cells)
    return np.array([*(to_comparison_key(cell).strip() for cell in unique_values.tolist()), ""], dtype=object)[codes]


def is_row_counter(keys: pd.Index) -> bool:
    """Return whether `keys` are row numbers from 0 or 1, which unrelated tables also contain."""
    numeric_keys = pd.to_numeric(keys, errors="coerce")
    return bool(
        len(keys) and not numeric_keys.hasnans and numeric_keys.min() >= 0 and numeric_keys.max() <= 2 * len(keys)
    )


def find_copied_identifiers(
    table: TableCodec, frame: pd.DataFrame, real: pd.DataFrame, entities: Entities, min_count: int
) -> list[Leak]:
    """Return a leak for each PII column of `frame` that contains cells of `real`. Both have strings as column names."""
    leaks = []
    for name, column in zip(table.column_names, table.columns, strict=True):
        if not (isinstance(column, PIIColumn) and name in frame and name in real):
            continue
        is_present, real_keys = ~np.isnan(column.read_cells(real[name])), normalize_cells(real[name])
        if column.kind in ("id", "email"):
            rare_keys = RareKeys(pd.Index(real_keys[is_present]).unique(), 0.0)
        else:  # Common names and boilerplate text recur by chance.
            rare_keys = RareKeys.from_keys(
                real_keys[is_present], None if entities is None else entities[is_present], min_count
            )
        keys, placeholders = normalize_cells(frame[name]), pd.Series(column.format_values(np.arange(len(frame))))
        is_copy = rare_keys.match_keys(keys) & (keys != normalize_cells(placeholders))
        is_leak = is_above_chance(is_copy, rare_keys.chance_rate) if rare_keys.chance_rate else is_copy.any()
        if is_leak and not is_row_counter(rare_keys.keys):
            leaks.append(build_leak(column.kind, [name], is_copy))
    return leaks


def describe_leak(leak: Leak) -> str:
    """Return a clause that states the leak's row count and columns."""
    rows, columns = f"{leak['rows']:,} rows ({leak['fraction']:.1%})", ", ".join(leak["columns"])
    if leak["kind"] == "entities":
        return f"{rows} contain a real entity's combination of {columns}"
    return f"{rows} contain a real value of the PII column {columns}"
