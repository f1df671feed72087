"""Number and date formats."""

import datetime

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowzoo.codecs.table.date_formats import DateFormat
from flowzoo.codecs.table.number_formats import NumberFormat
from tests.support.tables import infer_column_kinds, round_trip_table


@pytest.mark.parametrize(
    ("kind", "cells"),
    [
        ("code", ["02116", "10001", "00501"]),
        ("number", ["1.50", "12.00", "-0.25"]),
        ("number", ["3", "2.25", "1.5"]),
        ("number", ["$1,200.00", "-$3.50", "$17.25"]),
        ("number", ["12.5%", "7.0%", "NA"]),
        ("number", [f"{weight}.5 kg" for weight in range(50, 62)]),
        ("integer", ["1,234", "12,345", "7,000"]),
        ("boolean", ["TRUE", "FALSE", ""]),
        ("category", ["NA", "ZA", "DE"]),
        ("date", ["20230623", "20240229", "20230101"]),
        ("date", ["3/25/2024 9:05", "12/1/2023 17:30", "1/2/2024 0:00"]),
        ("date", ["25/03/2024", "01/12/2023", "02/01/2024"]),
        ("date", ["25.03.2024", "01.12.2023", ""]),
        ("date", ["05-Mar-24", "25-Dec-23", "01-Jan-24"]),
        ("date", ["202403", "202312", "202401"]),
        ("date", ["05-Mar-55", "25-Dec-71", "01-Jan-99"]),
        ("code", ["038.9", "250.00", "250.0"]),
        ("category", ["none", "1", "2", "unknown"]),
        ("number", ["EUR 51.13", "EUR 7.00"]),
        ("date", ["2024-03", "2023-12", "2024-01"]),
        ("date", ["2024-03-25T09:05:00Z", "2023-12-01T17:30:10Z", "2024-01-02T00:00:00Z"]),
        ("date", ["2024-03-25 09:05:00.250+05:30", "2023-12-01 17:30:10.000+05:30", ""]),
        ("date", ["20141013T000000", "20150225T000000", "20141209T000000"]),
        ("date", ["9:05 AM", "11:30 PM", "12:00 PM"]),
        ("date", ["3/25/2024 9:05am", "12/1/2023 11:30pm", "1/2/2024 12:00pm"]),
        ("date", ["1899-05-04", "9999-12-31", "1969-12-31"]),
        ("category", ["03/04/2024", "04/05/2024", "01/02/2024"]),
    ],
)
def test_csv_round_trip_preserves_text(kind, cells):
    real = pd.DataFrame({"x": cells * 20, "y": np.arange(20 * len(cells)) % 2})
    real.to_csv("table.csv", index=False)
    assert infer_column_kinds("table.csv")["x"] == kind
    assert round_trip_table("table.csv")[1].x.tolist() == real.x.tolist()


@given(st.integers(-(10**12), 10**12), st.integers(0, 3), st.booleans(), st.sampled_from(["", "$", "€ "]))
def test_number_parsing_inverts_formatting(significand, decimals, has_digit_grouping, prefix):
    number_format, value = NumberFormat(decimals, 0, has_digit_grouping, prefix), np.array([significand / 10**decimals])
    assert number_format.parse_texts(pd.Series(number_format.format_values(value))) == pytest.approx(value, rel=1e-15)


@given(
    st.lists(st.datetimes(datetime.datetime(1900, 1, 1), datetime.datetime(2099, 1, 1)), max_size=4),
    st.sampled_from(["%Y-%m-%d %H:%M:%S", "%d/%m/%Y", "%m/%d/%Y %I:%M %p", "%d %B %Y", "%Y-%m-%dT%H:%M:%S.%f"]),
)
def test_inferred_date_format_reproduces_strftime_output(times, pattern):
    texts = pd.Series([time.strftime(pattern) for time in (*times, datetime.datetime(2001, 2, 23, 4, 5, 6, 7))])
    if "%f" in pattern:  # Seconds in float64 have microsecond precision only near 1970.
        texts = texts.str[:-3]
    (date_format,) = DateFormat.infer_formats(texts)
    assert date_format.format_values(date_format.parse_texts(texts)) == texts.tolist()
