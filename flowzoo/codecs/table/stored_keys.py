"""Serialization of the codec's dataclasses, some of whose fields have a different key in config.json."""

from dataclasses import asdict
from typing import Any, TypeVar

T = TypeVar("T")

# Field name to its key in model format 1. An unlisted field is stored under its name.
STORED_KEYS = {
    # TableCodec
    "derived_columns": "formulas",
    "binned_columns": "brackets",
    "range_constraints": "limits",
    "inequality_constraints": "orders",
    "tokenizers": "slots",
    # DerivedColumn and BinnedColumn
    "is_multiplicative": "logarithms",
    "has_residual": "gap",
    "thresholds": "cuts",
    "bin_values": "results",
    # Columns
    "is_object_dtype": "boxed",
    "missing_marker": "missing",
    "text_format": "form",
    "has_time": "timed",
    "weekmask": "weekdays",
    "month_anchor": "months",
    "fallback_index": "fallback",
    "has_rare_level": "pooled",
    "first_id": "first",
    # NumberFormat and DateFormat
    "min_decimals": "fewest",
    "has_digit_grouping": "grouped",
    "unpadded_fields": "bare",
    "fraction_digits": "fraction",
    "max_year": "last_year",
    "lowercase_am_pm": "small_half",
    # Tokenizers
    "combinations": "options",
    "row_counts": "rows",
    "point_masses": "atoms",
    "bins": "spans",
    "bin_bounds": "span_bounds",
}


def get_stored_key(field_name: str) -> str:
    """Return the config.json key of a dataclass field."""
    return STORED_KEYS.get(field_name, field_name)


def to_stored_dict(instance: Any) -> dict[str, Any]:
    """Convert nested dataclasses to nested dicts with the stored keys."""
    return asdict(instance, dict_factory=lambda items: {get_stored_key(name): value for name, value in items})


def from_stored_dict(cls: type[T], state: dict[str, Any]) -> T:
    """Validate the output of `to_stored_dict`, and build an instance of `cls` from it."""
    from pydantic import ConfigDict, TypeAdapter

    config = ConfigDict(alias_generator=get_stored_key)
    # TypeAdapter takes no config for a bare dataclass, hence the list.
    adapter = TypeAdapter(list[cls], config=config)  # type: ignore[valid-type]
    return adapter.validate_python([state])[0]
