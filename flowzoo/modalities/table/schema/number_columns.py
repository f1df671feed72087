"""Fits number columns and their text formats. `forced_kind` is the kind that `data.columns` sets, if any."""

from dataclasses import replace

import numpy as np

from flowzoo.codecs.table.cells import subsample_texts
from flowzoo.codecs.table.columns import NumberColumn
from flowzoo.codecs.table.compound_formats import DurationFormat, PairFormat
from flowzoo.codecs.table.number_formats import CURRENCY_PATTERN, NumberFormat
from flowzoo.codecs.table.rounding import count_decimals
from flowzoo.modalities.table.schema.person_names import MAX_CATEGORY_COUNT
from flowzoo.modalities.table.schema.profile import ColumnProfile, join_notes
from flowzoo.utils.errors import FlowzooError, format_list

ZERO_PADDED = r"0[0-9]+(?:\.[0-9]+)?"


def fit_number_column(profile: ColumnProfile, forced_kind: str | None = None) -> NumberColumn | None:
    """Return a number or integer column, or None if the cells are not numbers."""
    cells, is_forced = profile.unique_values, bool(forced_kind)
    if cells.dtype.kind == "M":
        return None
    if is_forced and (compound := fit_duration_column(profile, True) or fit_pair_column(profile, True)):
        return compound
    number_format = NumberFormat.infer_unit(cells) if profile.is_text else NumberFormat()
    values = NumberColumn(name="", dtype="", kind="number", text_format=number_format).parse_cells(cells)
    if (note := profile.classify_unparsed_cells(values, "number", is_forced)) is None:
        return None
    is_parsed, decimals = np.isfinite(values), 0 if forced_kind == "integer" else count_decimals(values)
    fractional_count = profile.counts[is_parsed & (values != values.round())].sum()
    has_rare_fractions = bool(0 < fractional_count <= min(2, profile.counts.sum() / 50))
    may_round = has_rare_fractions and profile.is_raw_text and not is_forced
    if may_round and np.median(abs(values[is_parsed])) >= 1 and profile.match_values(r".*\..*").sum() <= 2:
        decimals, note = 0, join_notes(note, f"{fractional_count} fractional cells are rounded")
    number_format = _fit_number_format(profile, number_format, is_parsed)
    if profile.dtype == "decimal":
        decimals = number_format.min_decimals
    max_decimals = None if decimals is None else max(decimals, number_format.min_decimals)
    number_format = replace(number_format, decimals=max_decimals)
    is_scientific = profile.is_text and subsample_texts(cells[is_parsed]).str.contains("[0-9][eE]").mean() > 0.5
    if (decimals is None or (is_scientific and not is_forced)) and number_format.is_plain:
        texts = cells[is_parsed] if profile.is_text else None
        number_format = number_format.with_significant_digits(values[is_parsed], texts)
    fits_int64 = not number_format.float_format and max_decimals == 0 and abs(values[is_parsed]).max() < 2**63
    dtype = ("int64" if fits_int64 else "float64") if profile.is_raw_text and number_format.is_plain else None
    column = NumberColumn(
        name="",
        dtype="",
        kind="integer" if decimals == 0 else "number",
        text_format=number_format,
        note=note or ("infinite values count as missing" if np.isinf(values).any() else ""),
        rounds_cells=may_round and decimals == 0,
    )
    return profile.complete_column(column, ~is_parsed, dtype)


def _fit_number_format(profile: ColumnProfile, unit_format: NumberFormat, is_parsed: np.ndarray) -> NumberFormat:
    """Add the affixes, digit grouping and padding of the parsed cells to `unit_format`."""
    cells = profile.unique_values[is_parsed]
    if not profile.is_text:
        if profile.dtype == "decimal":
            return unit_format.fit_texts(cells.astype("str"))
        return NumberFormat(min_decimals=int(cells.dtype.kind == "f"))
    if len(currencies := cells.str.extract(f"({CURRENCY_PATTERN})")[0].dropna().unique()) > 1:
        raise FlowzooError(
            f"The column '{profile.name}' mixes the currencies {format_list(currencies)}. "
            "Move the currency to a separate column."
        )
    return replace(unit_format.fit_texts(cells), width=_infer_padded_width(profile, is_parsed))


def _infer_padded_width(profile: ColumnProfile, is_parsed: np.ndarray) -> int:
    """Return the width to which the integer part is zero-padded, or 0 if the padding is rare or inconsistent."""
    counts, is_padded = profile.counts, profile.match_values(ZERO_PADDED)
    if not is_padded.any():
        return 0
    widths = profile.unique_values.str.replace(r"\..*", "", regex=True).str.len().to_numpy()
    width = int(np.median(widths[is_padded]))
    is_consistent = counts[is_parsed & (widths < width)].sum() < counts[is_padded].sum()
    return width if is_consistent and (counts[is_padded].sum() > 2 or profile.is_postal) else 0


def fit_duration_column(profile: ColumnProfile, is_forced: bool = False) -> NumberColumn | None:
    """Return a column of durations such as 1:02:03, or None if the cells are not durations."""
    duration = DurationFormat.infer_format(subsample_texts(profile.present_values)) if profile.is_text else None
    return _fit_compound_column(profile, NumberFormat(duration=duration), "durations", is_forced) if duration else None


def fit_pair_column(profile: ColumnProfile, is_forced: bool = False) -> NumberColumn | None:
    """Return a column of pairs such as 120/80, or None if the cells are not pairs or are categorical."""
    texts = profile.present_values
    is_categorical = len(texts) <= MAX_CATEGORY_COUNT or profile.frequent_fraction > 0.99
    if not profile.is_text or (is_categorical and not is_forced):
        return None
    pair = PairFormat.infer_format(subsample_texts(texts))
    return _fit_compound_column(profile, NumberFormat(pair=pair), "pairs", is_forced) if pair else None


def _fit_compound_column(
    profile: ColumnProfile, number_format: NumberFormat, description: str, is_forced: bool
) -> NumberColumn | None:
    values = number_format.parse_texts(profile.unique_values)
    if (note := profile.classify_unparsed_cells(values, "number", is_forced)) is None:
        return None
    column = NumberColumn(
        name="", dtype="", kind="number", text_format=number_format, note=join_notes(description, note)
    )
    return profile.complete_column(column, np.isnan(values))
