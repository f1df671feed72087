"""Derived columns, binned columns and date constraints hold in generated rows."""

import numpy as np
import pandas as pd
import pytest

from tests.support.tables import sample_random_rows


def test_products_unit_conversions_and_date_parts_are_preserved():
    rng = np.random.default_rng(0)
    price, count, celsius = rng.uniform(1, 90, 900).round(2), rng.integers(1, 30, 900), rng.normal(15, 9, 900)
    day = pd.Series(rng.choice(pd.bdate_range("2021-01-01", "2022-12-31"), 900))
    real = pd.DataFrame({"price": price, "count": count, "due": (price * count).round(2), "c": celsius.round(1)})
    rows = sample_random_rows(real.assign(f=(real.c * 1.8 + 32).round(2), day=day, month=day.dt.month))
    np.testing.assert_allclose(rows.due, rows.price * rows["count"], atol=0.006)
    np.testing.assert_allclose(rows.f, rows.c * 1.8 + 32, atol=0.006)
    assert (rows.day.dt.day_of_week < 5).all() and (rows.day.dt.month == rows.month).mean() > 0.97


@pytest.mark.parametrize("freq", ["D", "B"])
def test_chained_date_sum_and_product_relations_are_preserved(freq):
    rng = np.random.default_rng(2)
    real = pd.DataFrame({"week": rng.integers(1, 12, 900), "weekend": rng.integers(0, 5, 900)})
    real = real.assign(nights=real.week + real.weekend, rate=rng.uniform(40, 300, 900).round(2))
    real["arrival"] = rng.choice(pd.date_range("2016-07-01", "2017-08-31", freq=freq), 900)
    real["departure"] = real.arrival + pd.to_timedelta(real.nights, "D")
    rows = sample_random_rows(real.assign(bill=(real.nights * real.rate).round(2)))
    assert len(rows) > 500 and (rows.nights == rows.week + rows.weekend).all()
    np.testing.assert_allclose(rows.bill, rows.nights * rows.rate, atol=0.006)
    if freq == "D":
        assert ((rows.departure - rows.arrival).dt.days == rows.nights).all()
    else:
        assert (rows.arrival.dt.day_of_week < 5).all() and (rows.departure >= rows.arrival).all()


def test_date_order_weekdays_and_discrete_prices_are_preserved():
    rng = np.random.default_rng(0)
    ordered = rng.choice(pd.bdate_range("2021-01-01", "2022-12-31").to_numpy("datetime64[D]"), 900)
    price, discount = rng.choice(np.arange(1, 13) * 10 - 0.01, 900), rng.uniform(0, 5, 900).round(2)
    real = pd.DataFrame({"ordered": ordered, "price": price, "discount": discount, "net": (price - discount).round(2)})
    real["shipped"], real["left"] = (
        np.busday_offset(ordered, rng.integers(0, 4, 900)),
        ordered + rng.integers(1, 900, 900),
    )
    rows = sample_random_rows(real)
    assert (rows.shipped.dt.day_of_week < 5).all() and (rows.ordered <= rows[["shipped", "left"]].min(axis=1)).all()
    assert rows.price.isin(price.round(2)).all()


def test_sum_is_detected_despite_missing_dates():
    rng = np.random.default_rng(0)
    real = pd.DataFrame({"a": rng.integers(1, 99, 120), "b": rng.integers(1, 99, 120)})
    for name in "uvwxyz":
        real[name] = pd.Series(rng.choice(pd.date_range("2015", "2020"), 120)).where(rng.random(120) > 0.2)
    rows = sample_random_rows(real.assign(both=real.a + real.b))
    assert len(rows) and (rows.both == rows.a + rows.b).all()
