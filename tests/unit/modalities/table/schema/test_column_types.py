"""Inference of column kinds and text formats."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from flowzoo import FlowzooError
from flowzoo.codecs.table.stored_keys import from_stored_dict, to_stored_dict
from flowzoo.modalities.table.readers.files import read_table
from tests.support.tables import fit_text_column, infer_column_kinds, make_people_table, round_trip_table

ROW_COUNT = 150
RNG = np.random.default_rng(0)
TIMES = pd.Timestamp("2023-01-01") + pd.to_timedelta(RNG.integers(0, 365 * 24 * 60, ROW_COUNT), "min")
MORNINGS = TIMES.normalize() + pd.Timedelta(hours=9)
SECONDS = RNG.integers(600, 7200, ROW_COUNT).tolist()
AMOUNTS = RNG.integers(10**3, 10**8, ROW_COUNT).tolist()


def interleave_cells(*columns):
    return [cells[index % len(columns)] for index, cells in enumerate(zip(*columns, strict=True))]


NEW_YORK, LONDON = MORNINGS.tz_localize("America/New_York"), MORNINGS.tz_localize("Europe/London")
FORMATS = {
    "named zone": TIMES.strftime("%Y-%m-%d %H:%M:%S EST"),
    "named daylight zones": NEW_YORK.strftime("%m/%d/%Y %I:%M %p %Z"),
    "several zones": interleave_cells(*(TIMES.strftime(f"%Y-%m-%d %H:%M {zone}") for zone in ("PST", "CET", "UTC"))),
    "several offsets": interleave_cells(
        *(TIMES.strftime(f"%Y-%m-%dT%H:%M{zone}") for zone in ("+05:30", "-08:00", "Z"))
    ),
    "daylight offsets": [time.isoformat() for time in NEW_YORK],
    "daylight offsets with Z": [time.isoformat().replace("+00:00", "Z") for time in LONDON],
    "southern daylight offsets": MORNINGS.tz_localize("Australia/Adelaide").strftime("%d %b %Y %H:%M:%S %z"),
    "dotted meridiem": [text.replace("AM", "a.m.").replace("PM", "p.m.") for text in TIMES.strftime("%x %I:%M %p")],
    "narrow space": TIMES.strftime("%m/%d/%Y %I:%M\u202f%p"),
    "omitted midnight": interleave_cells(TIMES.strftime("%d/%m/%Y"), MORNINGS.strftime("%d/%m/%Y %H:%M")),
    "omitted ISO midnight": interleave_cells(TIMES.strftime("%Y-%m-%d"), MORNINGS.strftime("%Y-%m-%d %H:%M:%S")),
    "mixed patterns": interleave_cells(*(TIMES.strftime(pattern) for pattern in ("%Y-%m-%d", "%m/%d/%Y", "%d %b %Y"))),
    "Japanese": TIMES.strftime("%Y年%m月%d日"),
    "Apache log": NEW_YORK.strftime("%d/%b/%Y:%H:%M:%S %z"),
    "comma before milliseconds": TIMES.strftime("%Y-%m-%d %H:%M:%S,123"),
    "ctime": TIMES.strftime("%a %b %d %H:%M:%S %Y"),
    "compact timestamp": TIMES.strftime("%Y%m%d%H%M%S"),
    "pairs with a unit": [f"{total // 60 + 90}/{total % 40 + 60} mmHg" for total in SECONDS],
    "hhmm": TIMES.strftime("%H%M"),
    "mm:ss": [f"{total // 60}:{total % 60:02}" for total in SECONDS],
    "hours beyond 24": [f"{total // 60:02}:{total % 60:02}:{total % 59:02}" for total in SECONDS],
    "omitted hours": [f"{total // 3600}:{total // 60 % 60:02}:{total % 60:02}".removeprefix("0:") for total in SECONDS],
    "lap times": [f"1:{total % 60:02}.{total % 1000:03}" for total in SECONDS],
    "unit durations": [f"{total // 600}h {total % 60}m" for total in SECONDS],
    "ISO durations": [f"PT{total // 600}H" + f"{total % 60}M" * bool(total % 60) for total in SECONDS],
    "timedeltas": [str(pd.Timedelta(seconds=total * 97)) for total in SECONDS],
    "pairs": [f"{high}/{low}" for high, low in RNG.integers([100, 60], [160, 100], (ROW_COUNT, 2))],
    "Indian grouping": [f"₹{lakhs},{total % 100:02},{total % 1000:03}" for lakhs, total in enumerate(SECONDS[:99], 1)],
    "trailing minus": [f"{amount / 100:.2f}" + "-" * (amount % 3 == 0) for amount in AMOUNTS],
    "parentheses": [f"(${amount:,})" if amount % 3 else f"${amount:,}" for amount in AMOUNTS],
    "zero padding": [f"{total:05}" for total in SECONDS],
    "tiny": [f"{value:.2e}" for value in 10 ** RNG.uniform(-20, -3, ROW_COUNT)],
    "mixed notation": [f"{value:.3g}" for value in 10 ** RNG.uniform(-20, 0, ROW_COUNT)],
}


def fit_frequent_values(header, values):
    return fit_text_column(header, values.split("|") * 12)


def round_trip_cells(column, cells):
    column = from_stored_dict(type(column), to_stored_dict(column))
    return column.to_texts(column.from_variables(column.to_variables(column.read_cells(pd.Series(cells))))).tolist()


def test_column_kinds_are_inferred_and_overridable():
    expected = "id name email id category code integer category number integer number number integer date date"
    assert list(infer_column_kinds(make_people_table()).values()) == [
        *expected.split(),
        "boolean",
        "category",
        "constant",
    ]
    kinds = infer_column_kinds(
        make_people_table(), columns={"age": "category", "bonus": "id", "base": "drop", "ref": "integer"}
    )
    assert (kinds["age"], kinds["bonus"], kinds["ref"], "base" in kinds) == ("category", "id", "integer", False)
    for columns, message in (({"agee": "drop"}, "Did you mean 'age'"), ({"city": "date"}, "no such values")):
        with pytest.raises(FlowzooError, match=message):
            infer_column_kinds(make_people_table(), columns=columns)


def test_ambiguous_dates_and_invalid_cells_raise_with_column_name():
    rng = np.random.default_rng(0)
    days = [f"{day:02}/{month:02}/2024" for day in range(1, 13) for month in range(1, 13)]
    pd.DataFrame({"when": days, "dose": [*rng.random(134).round(3), *["<LOD"] * 10]}).to_csv("t.csv", index=False)
    with pytest.raises(FlowzooError, match=r"column 'when'.*data\.columns\.when=day-first"):
        infer_column_kinds("t.csv")
    with pytest.raises(FlowzooError, match=r"column 'dose'.*<LOD"):
        infer_column_kinds("t.csv", columns={"when": "day-first"})
    text = round_trip_table("t.csv", columns={"when": "month-first", "dose": "number"})[1]
    assert pd.to_datetime(text.when, format="%m/%d/%Y").notna().all() and (text.dose == "").sum() == 10


def test_table_below_minimum_row_count_is_rejected():
    Path("t.csv").write_text("a,b\nx,1\n")
    with pytest.raises(FlowzooError, match="At least 10 rows"):
        infer_column_kinds("t.csv")


@pytest.mark.parametrize("outlier", ["05.5", "007", "+4412345678", "tbd", "1,234", "35.5", "Mary Smith", "a@b.co"])
def test_single_outlier_cell_does_not_change_kind(outlier):
    rng = np.random.default_rng(0)
    columns = {
        "integer": [rng.integers(18, 80, ROW_COUNT), rng.integers(1, 6, ROW_COUNT)],
        "number": [rng.uniform(10, 60, ROW_COUNT).round(1)],
        "date": [TIMES.strftime("%Y%m%d"), TIMES.strftime("%d/%m/%Y %H:%M")],
        "boolean": [["true", "false"] * 75],
        "category": [["open", "closed"] * 75],
    }
    for expected, examples in columns.items():
        for cells in examples:
            column = fit_text_column("x", [outlier, *cells])
            assert column.kind == expected and round_trip_cells(column, [str(cells[0])]) == [str(cells[0])]


@pytest.mark.parametrize("name", FORMATS)
def test_column_round_trip_preserves_format(name):
    cells = list(FORMATS[name])
    column = fit_text_column("x", cells)
    assert column.kind in ("date", "number", "integer") and round_trip_cells(column, cells) == cells


def test_codec_round_trip_preserves_formats():
    names = ["mixed patterns", "daylight offsets", "several zones", "pairs", "mm:ss", "tiny"]
    real = pd.DataFrame({name: list(FORMATS[name]) for name in names})
    real.to_csv("table.csv", index=False)
    texts = round_trip_table("table.csv")[1]
    assert ((texts == real).mean() > 0.8).all()  # The extremes are clipped.
    assert texts["daylight offsets"].str.contains("T09:00:00-0[45]:00").all()
    assert texts["tiny"].str.fullmatch(r"\d\.\d\de-\d\d").all()


def test_parsed_values_match_pandas():
    for name, expected in (("mixed patterns", TIMES.normalize()), ("named daylight zones", MORNINGS)):
        cells = pd.Series(FORMATS[name])
        np.testing.assert_array_equal(fit_text_column("x", cells).read_cells(cells).round(), expected.as_unit("s").asi8)
    cells = pd.Series(FORMATS["timedeltas"])
    np.testing.assert_array_equal(
        fit_text_column("x", cells).read_cells(cells), pd.to_timedelta(cells).dt.total_seconds()
    )


def test_mixed_day_first_and_month_first_dates_are_rejected():
    with pytest.raises(FlowzooError, match="column 'x'"):
        fit_text_column("x", interleave_cells(TIMES.strftime("%d/%m/%Y"), TIMES.strftime("%m/%d/%Y")))


@pytest.mark.parametrize("values", ["250.00|250.0|428.0|486", "428.0|486|401.9|414.01", "1.1|1.10|1.2"])
def test_decimal_codes_are_preserved_verbatim(values):
    assert fit_frequent_values("x", values).levels == sorted(values.split("|"))


@pytest.mark.parametrize("rare_count", [1, 30])
@pytest.mark.parametrize("frequent", [["00000", "99999", "02205"], ["E11.9", "I10", "other"]])
def test_rare_codes_do_not_merge_into_frequent_codes(frequent, rare_count):
    cells = frequent * 50 + [frequent[0][:2] + str(101 + index) for index in range(rare_count)]
    output = round_trip_cells(fit_text_column("x", cells), cells)
    assert output[:150] == cells[:150] and not set(output[150:]) & set(cells)


def test_date_serials_are_converted_or_reported():
    serials = [str(days) for days in (TIMES - pd.Timestamp("1899-12-30")).days]
    assert "data.columns.x=date" in fit_text_column("x", serials).note
    assert not fit_text_column("salary", serials).note
    dates = list(TIMES.strftime("%Y-%m-%d"))
    assert round_trip_cells(fit_text_column("x", serials, kind="date"), serials) == dates
    assert round_trip_cells(fit_text_column("joined", serials), serials) == dates
    mixed = interleave_cells(serials, dates)
    assert round_trip_cells(fit_text_column("joined", mixed), mixed) == dates


def test_unicode_variants_map_to_one_category():
    cells = ["café noir"] * 20 + ["café\u00a0noir"] * 9 + ["cafe\u0301 noir\u200b"] * 9 + ["tea"] * 9
    assert round_trip_cells(fit_text_column("x", cells), cells) == ["café noir"] * 38 + ["tea"] * 9


def test_min_count_applies_to_entities():
    rng = np.random.default_rng(0)
    entities = np.arange(80).repeat(12)
    zip_codes = np.array([f"{code:05}" for code in rng.integers(1000, 99_999, 80)])[entities]
    column = fit_text_column("zip", zip_codes, entities)
    assert column.kind == "integer" and column.format_values(np.array([2116.0])) == ["02116"]
    assert fit_text_column("x", rng.integers(10**5, 10**6, 80)[entities], entities).kind == "integer"
    assert fit_text_column("x", np.where(entities < 2, "rare", "common"), entities).levels == ["common"]
    postcodes = np.array([f"N{index % 9} {index // 9}AB" for index in range(80)])[entities]
    generated = fit_text_column("postcode", postcodes, entities).format_values(np.arange(50))
    assert all(re.fullmatch(r"[A-Z]\d \d[A-Z]{2}", code) for code in generated) and len(set(generated)) > 40


def test_unit_row_is_dropped_and_row_with_invalid_cell_is_retained():
    rows = "".join(f"Reno,{index}.5,{index}\n" for index in range(20))
    for first_row, expected in ((",$,-", 20), ("Reno,tbd,", 21)):
        Path("table.csv").write_text(f"city,amount,visits\n{first_row}\n{rows}")
        assert len(read_table(Path("table.csv")).frame) == expected
