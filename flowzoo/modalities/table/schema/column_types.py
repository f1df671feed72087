"""Infers the type of a column, by trying each type in order of precedence."""

from dataclasses import replace

import numpy as np

from flowzoo.codecs.table.columns import AnyColumn, CategoricalColumn, NumberColumn
from flowzoo.modalities.table.schema import headers, pii
from flowzoo.modalities.table.schema.categorical_columns import fit_categorical_column, has_numeric_codes, is_boolean
from flowzoo.modalities.table.schema.date_columns import are_date_serials, fit_date_column
from flowzoo.modalities.table.schema.number_columns import fit_duration_column, fit_number_column, fit_pair_column
from flowzoo.modalities.table.schema.pii_columns import fit_pii_column, fit_postal_code_column
from flowzoo.modalities.table.schema.profile import ColumnProfile, join_notes
from flowzoo.utils.errors import FlowzooError


def infer_column(profile: ColumnProfile, kind: str | None = None) -> AnyColumn:
    """Fit a column of the `kind` that `data.columns` sets, or infer the kind if it is None."""
    if profile.count_entities(~profile.is_missing) < profile.min_count:
        note = "too few values to keep" if len(profile.present_values) else ""
        dtype = {"decimal": "float64", "category": "category"}.get(profile.dtype)
        empty_column = CategoricalColumn(name="", dtype="", kind="constant", levels=[], note=note)
        return profile.complete_column(empty_column, profile.is_missing, dtype)
    if kind:
        return _fit_forced_kind(profile, kind)
    if profile.present_values.dtype.kind == "b" or (
        profile.is_text and len(profile.present_values) <= 10 and is_boolean(profile)
    ):
        return fit_categorical_column(profile, "boolean")
    if profile.dtype != "category" and (column := fit_duration_column(profile) or fit_date_column(profile)):
        return column
    is_code = profile.is_text and has_numeric_codes(profile)
    if not is_code and (number_column := fit_number_column(profile)):
        return _refine_number_column(profile, number_column)
    return _infer_text_column(profile, is_code)


def _fit_forced_kind(profile: ColumnProfile, kind: str) -> AnyColumn:
    if kind in ("id", "name", "email", "text"):
        return fit_pii_column(profile, kind)
    if kind in ("category", "code", "boolean", "constant"):
        return fit_categorical_column(profile, kind)
    column = fit_number_column(profile, kind) if kind in ("number", "integer") else fit_date_column(profile, kind)
    if column is None:
        raise FlowzooError(f"data.columns.{profile.name}={kind} is invalid: the column contains no such values.")
    return column


def _infer_text_column(profile: ColumnProfile, is_code: bool) -> AnyColumn:
    """Choose among pairs, PII and categories for a column that contains neither numbers nor dates."""
    if profile.dtype != "category" and (pair_column := fit_pair_column(profile)):
        return pair_column
    texts = profile.present_values.astype("str")
    if profile.is_postal and profile.frequent_fraction < 0.5 and texts.str.contains("[0-9]").mean() > 0.9:
        return fit_postal_code_column(profile)
    if pii_kind := pii.detect_text_pii(profile.name, texts, profile.present_counts, profile.min_count):
        return fit_pii_column(profile, pii_kind)
    return fit_categorical_column(profile, "code" if is_code else "category")


def _refine_number_column(profile: ColumnProfile, column: NumberColumn) -> AnyColumn:
    """Return `column`, unless its numbers are ids, postal codes, categories or spreadsheet date serials."""
    values = column.parse_cells(profile.present_values)
    is_parsed = np.isfinite(values)
    if column.kind == "integer" and profile.present_values.dtype.kind != "m":
        is_unformatted = replace(column.text_format, width=0).is_plain
        entity_count = int(profile.present_counts[is_parsed].sum())
        if is_unformatted and pii.is_integer_id(profile.name, values[is_parsed], entity_count):
            return fit_pii_column(profile, "id", is_integer=True)
        if profile.is_postal and profile.frequent_fraction >= 0.8:
            return fit_categorical_column(profile, "code", column.dtype if is_parsed.all() else None)
    if profile.dtype == "category":
        return fit_categorical_column(profile, "category")
    if column.text_format.is_plain and are_date_serials(profile.header, values[is_parsed]):
        has_date_header = profile.header[-1] in headers.DATE_WORDS
        if profile.is_raw_text and has_date_header and (date_column := fit_date_column(profile, "date")):
            return replace(date_column, note=f"date serials; data.columns.{profile.name}=number keeps them as numbers")
        note = f"may be spreadsheet date serials: data.columns.{profile.name}=date converts them"
        return replace(column, note=join_notes(column.note, note))
    return column
