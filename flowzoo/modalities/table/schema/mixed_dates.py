"""Infers the formats of a date column whose cells differ in pattern or time zone."""

import re
import zoneinfo
from dataclasses import replace
from datetime import datetime

import numpy as np
import pandas as pd

from flowzoo.codecs.table.cells import subsample_texts
from flowzoo.codecs.table.date_formats import COMPACT_PATTERNS, TIME_PATTERN, DateFormat

MAX_PATTERNS, MAX_FORMATS = 6, 40
PREFERRED_ZONES = (
    *("America/New_York", "America/Chicago", "America/Denver", "America/Los_Angeles", "America/Halifax"),
    *("Europe/London", "Europe/Berlin", "Europe/Athens", "Australia/Sydney", "Pacific/Auckland"),
)


def infer_date_formats(primary: DateFormat, texts: pd.Series) -> list[DateFormat]:
    """Return `primary`, adjusted to the zones in the unique `texts`, followed by the formats of the other cells."""
    formats: list[DateFormat] = []
    candidate: DateFormat | None = primary
    while candidate and len(formats) < MAX_PATTERNS:
        variants = split_by_zone(candidate, texts)
        formats += variants
        for variant in variants:
            texts = texts[np.isnan(variant.parse_texts(texts))]
        candidate = infer_next_format(formats, texts)
    return formats[:MAX_FORMATS]


def infer_next_format(formats: list[DateFormat], texts: pd.Series) -> DateFormat | None:
    """Infer a format for the unparsed `texts`. It must have the field order of `formats`, or 03/04 is ambiguous."""
    known_orders = {order for date_format in formats if (order := get_field_order(date_format))}
    candidates = [
        candidate
        for candidate in DateFormat.infer_formats(texts)
        if known_orders <= {get_field_order(candidate)} or not get_field_order(candidate)
    ]
    is_usable = len(candidates) == 1 and candidates[0].pattern != "%Y%m"
    return candidates[0] if is_usable and formats[0].pattern not in list(COMPACT_PATTERNS)[1:] else None


def get_field_order(date_format: DateFormat) -> str:
    """Return "d" for a day-first pattern, "m" for a month-first pattern, and otherwise an empty string."""
    match = re.match("%([dm])[-/]%[dm]", date_format.pattern)
    return match[1] if match else ""


def split_by_zone(date_format: DateFormat, texts: pd.Series) -> list[DateFormat]:
    """Return one format for a zone with daylight saving time, or else one for each zone label."""
    if not date_format.zone_text:
        return [date_format]
    labels = pd.Series([match and match["zone"] for match in map(TIME_PATTERN.search, texts)], texts.index, dtype="str")
    variants = {label: date_format.with_zone(label) for label in labels.value_counts().index[:MAX_FORMATS]}
    if len(variants) < 2:
        return [date_format]
    local_times = {}
    for label in list(variants)[:2]:
        values = variants[label].parse_texts(subsample_texts(texts[labels == label]))
        local_times[label] = values[np.isfinite(values)].astype("datetime64[s]").tolist()
    if daylight_format := find_daylight_zone(date_format, local_times):
        return [daylight_format, *list(variants.values())[2:]]
    return list(variants.values())


def find_daylight_zone(date_format: DateFormat, local_times: dict[str, list[datetime]]) -> DateFormat | None:
    """Find an IANA zone in which every local time has its label, which is an offset or an abbreviation."""
    if not all(local_times.values()):
        return None
    for name in (*PREFERRED_ZONES, *sorted(zone for zone in zoneinfo.available_timezones() if "/" in zone)):
        zone = zoneinfo.ZoneInfo(name)
        offsets = {}
        for label, times in local_times.items():
            if not all(get_offset(time, zone, label) for time in times):
                break
            offsets[get_offset(times[0], zone, label)] = label
        if len(offsets) == len(local_times):
            return replace(date_format, zone=name, zone_text="%z", zone_labels=offsets)
    return None


def get_offset(local_time: datetime, zone: zoneinfo.ZoneInfo, label: str) -> str:
    """Return the offset as %z formats it, or '' if `label` does not describe `local_time` in `zone`."""
    label = label.strip().replace(":", "").replace("Z", "+0000") if label.strip()[0] in "+-Z" else label.strip()
    for fold in (0, 1):
        time = local_time.replace(tzinfo=zone, fold=fold)
        if (offset := time.strftime("%z")) == label.ljust(5, "0") or time.tzname() == label:
            return offset
    return ""
