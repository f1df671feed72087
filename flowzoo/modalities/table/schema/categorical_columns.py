"""Fits categorical columns: categories, booleans, codes and constants."""

from collections.abc import Iterable
from itertools import chain, count
from typing import Any

import pandas as pd

from flowzoo.codecs.table.cells import convert_to_native_dtype, is_text, subsample_texts
from flowzoo.codecs.table.columns import CategoricalColumn, Level
from flowzoo.modalities.table.schema import headers, pii
from flowzoo.modalities.table.schema.number_columns import ZERO_PADDED
from flowzoo.modalities.table.schema.person_names import MAX_CATEGORY_COUNT
from flowzoo.modalities.table.schema.profile import ColumnProfile
from flowzoo.utils.errors import FlowzooError


def is_boolean(profile: ColumnProfile) -> bool:
    """Return whether nearly all non-missing cells are true or false."""
    return profile.is_negligible(~profile.match_values("(?i)true|false") & ~profile.is_missing)


def has_numeric_codes(profile: ColumnProfile) -> bool:
    """Return whether the texts look like numbers, but parsing them would change their meaning."""
    texts, counts, header = profile.unique_values, profile.counts, profile.header
    is_long_code = profile.match_values(r"(?:\+|0)[0-9]{6,}")
    if counts[is_long_code].sum() > profile.present_counts.sum() / 20:
        return True
    if not profile.is_negligible(profile.match_values(ZERO_PADDED)) and profile.frequent_fraction >= 0.5:
        is_hhmm = profile.match_values("[0-9]{4}").all() and len(texts) > 5 * MAX_CATEGORY_COUNT
        return not is_hhmm or profile.is_postal or profile.frequent_fraction >= 0.8
    if profile.is_negligible(profile.match_values(r"[0-9]+\.[0-9]+")) or headers.is_measure(header):
        return False
    if not headers.CODE_WORDS.isdisjoint({header[0], header[-1]}):
        return True
    if profile.frequent_fraction < 0.8:
        return False
    # No single number format writes both 428.0 and 486, or both 250.00 and 250.0.
    frequent = texts[(counts >= profile.min_count) & profile.match_values(r"[0-9]+(?:\.[0-9]+)?")]
    decimal_counts = frequent.str.replace(r"^[0-9]+\.?", "", regex=True).str.len()
    has_trailing_zero = (frequent.str.endswith("0") & (decimal_counts > decimal_counts.min())).any()
    has_code_shape = decimal_counts.nunique() > 2 and frequent.str.match(r"[0-9]{3}(?:\.|$)").mean() > 0.8
    is_small_set = len(frequent) <= MAX_CATEGORY_COUNT and frequent.str.contains(r"\.[0-9]*[1-9]").any()
    return bool(has_trailing_zero and (has_code_shape or is_small_set))


def fit_categorical_column(profile: ColumnProfile, kind: Any, dtype: str | None = None) -> CategoricalColumn:
    """Return a column whose levels are the values that at least `min_count` entities have."""
    values, counts, is_pandas_category = profile.present_values, profile.present_counts, profile.dtype == "category"
    if values.dtype.kind not in "biuf" and not profile.is_text:
        raise FlowzooError(f"The column '{profile.name}' has dtype {profile.dtype}, so it cannot be a {kind}.")
    if kind == "boolean" and not is_boolean(profile):
        kind = "category"
    is_level = counts >= profile.min_count
    if profile.is_text and kind == "category":
        is_level &= ~pii.mark_identifying_texts(values)
    level_counts = dict(zip(values[is_level].tolist(), counts[is_level].tolist(), strict=True))
    order = (
        convert_to_native_dtype(profile.cells).cat.categories.tolist() if is_pandas_category else sorted(level_counts)
    )
    levels: list[Level] = [level for level in order if level in level_counts]
    is_rare = ~profile.is_missing
    is_rare[~profile.is_missing] = ~is_level
    # A rare word is probably a typo. A rare code is a different code, and must not merge into a frequent one.
    has_codes = kind == "code" or (
        profile.is_text and subsample_texts(values).str.fullmatch(r"\S*[0-9]\S*").mean() > 0.5
    )
    rare_count = int(is_rare.sum())
    needs_rare_level = has_codes or not levels or profile.count_entities(is_rare) >= profile.min_count
    has_rare_level = bool(rare_count and kind != "boolean" and needs_rare_level)
    fallback, note = max(level_counts, key=level_counts.__getitem__, default=None), ""
    if has_rare_level:
        fallback = choose_rare_level(values, kind)
        levels.append(fallback)
        note = f"{rare_count:,} rare values become {fallback!r}"
    elif rare_count:
        note = f"{rare_count:,} rare value{'s' * (rare_count > 1)} left out"
    column = CategoricalColumn(
        name="",
        dtype="",
        kind="constant" if kind == "category" and len(levels) <= 1 else kind,
        levels=levels or ([False] if kind == "boolean" else []),
        fallback_index=levels.index(fallback) if fallback in levels else 0,
        has_rare_level=has_rare_level,
        ordered=is_pandas_category and bool(profile.cells.cat.ordered),
        note=note,
    )
    if is_pandas_category:
        dtype = "category"
    elif kind == "boolean" and profile.is_raw_text:
        dtype = "bool"
    return profile.complete_column(column, profile.is_missing, dtype)


def choose_rare_level(unique_values: pd.Series, kind: str) -> Level:
    """Return a level for the rare values that differs from every real value."""
    candidates: Iterable[Level] = chain(["other"], (f"other ({index})" for index in count(2)))
    if not is_text(unique_values):
        candidates = count()
    elif kind == "code" and unique_values.str.fullmatch("[0-9]+").all():
        width = int(unique_values.str.len().median())
        candidates = chain(["0" * width], (str(code).zfill(width) for code in range(10**width - 1, 0, -1)), candidates)
    real_values = set((unique_values.str.lower() if is_text(unique_values) else unique_values).tolist())
    return next(candidate for candidate in candidates if candidate not in real_values)
