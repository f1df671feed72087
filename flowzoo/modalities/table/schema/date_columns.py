"""Fits date columns: their formats, and the calendar days that occur."""

from dataclasses import replace
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa

from flowzoo.codecs.table.cells import subsample_texts
from flowzoo.codecs.table.columns import MAX_SERIAL, CategoricalColumn, DateColumn
from flowzoo.codecs.table.date_formats import COMPACT_PATTERNS, SECONDS_PER_DAY, DateFormat
from flowzoo.modalities.table.schema import headers, pii
from flowzoo.modalities.table.schema.categorical_columns import fit_categorical_column
from flowzoo.modalities.table.schema.mixed_dates import get_field_order, infer_date_formats
from flowzoo.modalities.table.schema.person_names import MAX_CATEGORY_COUNT
from flowzoo.modalities.table.schema.profile import ColumnProfile
from flowzoo.utils.errors import FlowzooError

MIN_SERIAL = 3654  # the spreadsheet date serial of 1910-01-01


def fit_date_column(profile: ColumnProfile, forced_kind: str | None = None) -> DateColumn | CategoricalColumn | None:
    """Return a date column, or None if the cells are not dates. `forced_kind` is the kind that `data.columns` sets.

    If the order of day and month is ambiguous and every value is frequent, the result is a categorical column.
    """
    name, cells, dtype = profile.name, profile.unique_values, None
    if formats := _find_candidate_formats(profile):
        column = DateColumn(
            name=name, dtype="", kind="date", text_format=formats[-1 if forced_kind == "month-first" else 0]
        )
        is_inferred_text = profile.is_text and not forced_kind
        if is_inferred_text and np.isfinite(column.text_format.parse_texts(subsample_texts(cells))).mean() < 0.05:
            return None
        values = column.parse_cells(cells)
        is_uniform = not column.text_format.zone_text and np.isfinite(values[~profile.is_missing]).all()
        if profile.is_text and not is_uniform:
            column = _add_other_formats(profile, column)
            values = column.parse_cells(cells)
        is_integer = column.text_format.pattern in COMPACT_PATTERNS and column.output_format_count == 1
        dtype = "int64" if profile.is_raw_text and is_integer else None
    elif forced_kind and cells.dtype.kind not in "bm":
        column, dtype = (
            DateColumn(name=name, dtype="", kind="date", text_format=DateFormat(), parses_serials=True),
            "str",
        )
        values = column.parse_cells(cells)
        if (np.nan_to_num(values) % SECONDS_PER_DAY).any():
            column = replace(column, text_format=DateFormat("%Y-%m-%d %H:%M:%S"))
    else:
        return None
    is_parsed = np.isfinite(values)
    if (
        not forced_kind
        and column.text_format.pattern in COMPACT_PATTERNS
        and not _are_compact_dates(profile, is_parsed)
    ):
        return None
    if not forced_kind and _has_both_field_orders(profile, column, is_parsed):
        raise FlowzooError(
            f"The column '{name}' mixes day-first and month-first dates, so a date such as 03/04/2024 is ambiguous. "
            f"Use one order, or set data.columns.{name}=day-first or month-first to read the other dates as missing."
        )
    if (note := profile.classify_unparsed_cells(values, "date", bool(forced_kind))) is None:
        return None
    if len(formats) > 1 and forced_kind not in ("day-first", "month-first"):
        if profile.counts[is_parsed].min() >= profile.min_count and not forced_kind:
            note = "kept as typed: the day may come first or second"
            return replace(fit_categorical_column(profile, "category"), note=note)
        raise FlowzooError(
            f"The order of day and month is ambiguous in the column '{name}', as in {cells[is_parsed].iloc[0]}. "
            f"Set data.columns.{name}=day-first or month-first."
        )
    return profile.complete_column(_fit_calendar(replace(column, note=note), values[is_parsed]), ~is_parsed, dtype)


def _find_candidate_formats(profile: ColumnProfile) -> list[DateFormat]:
    """Return no format, one, or a day-first and a month-first one."""
    cells = profile.unique_values
    if cells.dtype.kind == "M":
        return [_infer_iso_format(cells)]
    if profile.is_text:
        sample = subsample_texts(profile.present_values)
        is_hhmm = (
            len(sample) > MAX_CATEGORY_COUNT and sample.str.fullmatch("([01][0-9]|2[0-3])[0-5][0-9]").mean() > 0.98
        )
        if is_hhmm and sample.str.startswith("0").any() and sample.str.fullmatch("[12].[3-5].").any():
            return [DateFormat("%H%M")]
        return DateFormat.infer_formats(cells)
    if cells.dtype.kind not in "iuf" or (cells.to_numpy(float) % 1).any():
        return []
    return [
        DateFormat(pattern)
        for pattern, year_scale in COMPACT_PATTERNS.items()
        if profile.is_negligible(~(cells / year_scale).between(1900, 2100).to_numpy(bool))
    ]


def _infer_iso_format(cells: pd.Series) -> DateFormat:
    """Return the shortest ISO 8601 format that represents the timestamps `cells` without loss."""
    times = pd.Series(pa.array(cells).to_pandas(date_as_object=False))
    zone = "" if times.dt.tz is None else str(times.dt.tz)
    date_format = DateFormat(zone=zone, zone_text="%z" * bool(zone))
    microseconds = times.dt.microsecond
    fraction_digits = 6 if (microseconds % 1000).any() else 3 if microseconds.any() else 0
    has_time = zone or (date_format.to_seconds(times) % SECONDS_PER_DAY).any()
    time_pattern = " %H:%M:%S" + ".%f" * bool(fraction_digits) if has_time else ""
    return replace(date_format, pattern=date_format.pattern + time_pattern, fraction_digits=fraction_digits)


def _add_other_formats(profile: ColumnProfile, column: DateColumn) -> DateColumn:
    """Add the formats of the cells that `column.text_format` does not match. Only frequent formats are written."""
    texts, primary = profile.unique_values, column.text_format
    first, *others = infer_date_formats(primary, texts)
    column = replace(column, text_format=first, other_formats=others, output_format_count=1 + len(others))
    if primary.pattern not in COMPACT_PATTERNS and primary.day_pattern:
        is_serial = profile.match_values(r"[2-5][0-9]{4}(?:\.[0-9]+)?")
        column = replace(column, parses_serials=bool(0 < is_serial.mean() < 0.8))
    if not others or any(date_format.fraction_digits for date_format in column.formats):
        return replace(column, output_format_count=1)
    format_counts = np.bincount(column.parse_formats(texts)[1], profile.counts, len(column.formats))[1:]
    other_formats = [others[index] for index in np.argsort(-format_counts, kind="stable")]
    frequent_count = int((format_counts >= profile.min_count).sum())
    return replace(column, other_formats=other_formats, output_format_count=1 + frequent_count)


def _are_compact_dates(profile: ColumnProfile, is_parsed: np.ndarray) -> bool:
    """Integers such as 20230623 are dates only if nearly all of them are valid, and the header names no id."""
    is_invalid = ~is_parsed & ~profile.is_missing
    if is_invalid.any() and not (profile.is_negligible(is_invalid) and is_parsed.sum() > MAX_CATEGORY_COUNT):
        return False
    texts = profile.unique_values[is_parsed].astype("str")
    return not pii.is_id_by_header(profile.name, texts, int(profile.counts.sum()))


def _has_both_field_orders(profile: ColumnProfile, column: DateColumn, is_parsed: np.ndarray) -> bool:
    is_invalid = ~is_parsed & ~profile.is_missing
    if not profile.is_text or profile.is_negligible(is_invalid) or profile.frequent_fraction > 0.99:
        return False
    formats = [*column.formats, *DateFormat.infer_formats(profile.unique_values[~is_parsed])]
    is_date_column = profile.match_values(r"[0-9]{1,4}[-/][0-9]{1,2}[-/][0-9]{1,4}(?: .*)?").mean() > 0.9
    return bool(is_date_column) and {"d", "m"} <= set(map(get_field_order, formats))


def _fit_calendar(column: DateColumn, values: np.ndarray) -> DateColumn:
    """Set `has_time`, `weekmask` and `month_anchor` from the finite `values`."""
    seconds = values.round() if column.is_composite else values
    days = pd.DatetimeIndex((seconds // SECONDS_PER_DAY).astype("datetime64[D]"))
    weekmask = "".join(str(int(weekday in days.day_of_week)) for weekday in range(7))
    anchor: Literal["start", "end"] | None
    anchor = "start" if days.is_month_start.all() else "end" if days.is_month_end.all() else None
    return replace(column, has_time=bool((seconds % SECONDS_PER_DAY).any()), weekmask=weekmask, month_anchor=anchor)


def are_date_serials(header: list[str], unique_values: np.ndarray) -> bool:
    """Return whether numbers may be spreadsheet dates: of 1910 to 2099 under a date header, else of 2000 to 2035."""
    has_date_header = not headers.POSSIBLE_DATE_WORDS.isdisjoint(header)
    low, high = (MIN_SERIAL, MAX_SERIAL) if has_date_header else (36_526, 49_674)
    is_in_range = ((unique_values >= low) & (unique_values <= high)).mean() >= 0.95
    is_amount = headers.is_measure([word for word in header if word not in headers.POSSIBLE_DATE_WORDS])
    return bool(is_in_range and not is_amount and np.median(unique_values) > 15_000)
