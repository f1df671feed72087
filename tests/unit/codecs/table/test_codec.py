"""Round trips through the table codec, and the privacy of its stored config."""

import datetime
import json
import re
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from tests.support.tables import fit_codec, make_people_table, round_trip_table, sample_random_rows


@pytest.mark.parametrize("numbers", ["bins", "modes"])
def test_random_tokens_decode_to_rows_that_satisfy_all_constraints(numbers):
    real = make_people_table()
    rows = sample_random_rows(real, numbers=numbers)
    assert len(rows) > 1000 and rows.dtypes.equals(real.dtypes)
    assert set(zip(rows.city, rows.zip, strict=True)) == set(zip(real.city, real.zip, strict=True))
    assert ((rows.age < 40) == (rows.group == "young")).all() and (rows.left >= rows.joined).all()
    np.testing.assert_allclose(rows.total, rows.base + rows.bonus, atol=1e-6)
    for name in ("age", "base", "total", "claims", "children", "joined", "left"):
        assert real[name].min() <= rows[name].min() and rows[name].max() <= real[name].max()
    assert rows.customer_id.is_unique and not set(rows.customer_id) & set(real.customer_id)


def test_round_trip_preserves_every_dtype():
    row_indices = np.arange(120) % 4
    times = pd.to_datetime(["2021-03-01 08:30:15.25", "2021-07-09 17:00:00.00", "2022-01-01 00:00:00.00", None])
    columns = {
        "int8": np.array([-3, 0, 5, 100], "int8"),
        "uint": pd.array([1, None, 7, 9], "UInt16"),
        "float32": np.array([0.1, np.nan, 2.5, -7.3], "float32"),
        "nullable": pd.array([0.5, None, 1.5, 2], "Float64"),
        "flag": pd.array([True, None, False, True], "boolean"),
        "ordered": pd.Categorical(["low", "high", None, "mid"], ["low", "mid", "high"], ordered=True),
        "coded": pd.Categorical([3, 1, 2, 1]),
        "string": pd.array(["a", None, "NA", "=1+1"], "string"),
        "objects": pd.Series(["x", None, "y", "z"], dtype=object),
        "digits": ["007", "012", "100", "007"],
        "naive": times,
        "zoned": times.tz_localize("Europe/Berlin"),
        "days": [datetime.date(2020, 1, day) for day in (1, 2, 15)] + [None],
        "compact": [20230623, 20230624, 20240101, 20230623],
        "span": pd.to_timedelta([1, 90, 3600, None], "s"),
        "money": [Decimal("1.50"), Decimal("2.25"), None, Decimal("10.00")],
        "arrow": pd.array([1, 2, None, 4], "int32[pyarrow]"),
        "empty": np.full(4, np.nan),
        "never": pd.array([None] * 4, "datetime64[us]"),
    }
    for name, cells in columns.items():
        real = pd.DataFrame({name: cells}).iloc[row_indices].reset_index(drop=True)
        pd.testing.assert_frame_equal(round_trip_table(real)[0], real)
    real = pd.DataFrame(columns).iloc[row_indices].reset_index(drop=True)
    pd.testing.assert_frame_equal(round_trip_table(real)[0], real)


@pytest.mark.parametrize("numbers", ["bins", "modes"])
def test_config_is_independent_of_extremes_and_rare_categories(numbers):
    def fit_config(extreme, rare):
        real = make_people_table()[["base", "plan", "age"]]
        real.loc[:1, "base"], real.loc[:3, "plan"] = [extreme, -extreme], rare
        return fit_codec(real.astype({"plan": "category"}), numbers=numbers).get_config()

    assert fit_config(987_654.32, "secret") == fit_config(123_456_789.01, "other secret")


def test_scaled_and_sparse_columns_leak_no_value():
    rng = np.random.default_rng(0)
    pay = np.append(rng.integers(26_000, 90_000, 599), 2_345_678)
    real = pd.DataFrame({"pay": pay, "share": pay / pay.max(), "severance": [123_457, *[np.nan] * 599]})
    real["fine"] = ["123457", *["?"] * 599]
    config_text = json.dumps(fit_codec(real).get_config())
    assert not re.search(r"(?<![\d.])(23456|12345)\d", config_text) and "4.26316" not in config_text


def test_nested_and_binary_arrow_types_are_accepted():
    columns = {
        "customer_id": [Decimal(1000 + i) for i in range(40)],
        "blob": [bytes([255, i % 2]) for i in range(40)],
        "tags": pd.array([[i % 2] for i in range(40)], pd.ArrowDtype(pa.list_(pa.int64()))),
        "coded": pd.array(["a", "b"] * 20, pd.ArrowDtype(pa.dictionary(pa.int8(), pa.string()))),
        "clock": pd.array([datetime.time(i % 2) for i in range(40)], pd.ArrowDtype(pa.time64("us"))),
        "user_id": pd.array([None, *range(39)], "int16[pyarrow]"),
    }
    pd.DataFrame(columns).to_parquet("t.parquet")
    for source in (pd.DataFrame(columns), "t.parquet"):
        assert round_trip_table(source)[1].coded.tolist() == ["a", "b"] * 20
