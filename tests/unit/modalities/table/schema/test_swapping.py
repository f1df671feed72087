"""Swapping of static values between entities."""

import re

import numpy as np
import pytest
from scipy.stats import ks_2samp

import flowzoo
from tests.support.tables import make_visits_table, round_trip_table

VISITS = make_visits_table(np.random.default_rng(0).integers(8, 16, 80))


def count_real_combinations(rows, real, columns):
    return len(rows[columns].astype(str).merge(real[columns].astype(str).drop_duplicates()))


@pytest.mark.parametrize("numbers", ["bins", "modes"])
def test_swapped_rows_contain_no_real_static_combination(numbers):
    rows = round_trip_table(VISITS, numbers=numbers)[0]
    assert count_real_combinations(rows, VISITS, ["birth_date", "zip", "income"]) == 0
    assert max(ks_2samp(rows[name], VISITS[name]).statistic for name in ("zip", "income", "cost")) < 0.08
    assert (rows.cost > 300).eq(rows.hiv == "pos").mean() > 0.97


def test_swapping_preserves_correlation_of_static_columns():
    frame = make_visits_table([5] * 300)
    frame["income"] = frame.income // 4 + 2000 * (2000 - frame.birth_date.str[:4].astype(int))
    rows = round_trip_table(frame)[0]
    actual, expected = (table.income.corr(table.birth_date.str[:4].astype(int)) for table in (rows, frame))
    assert actual == pytest.approx(expected, abs=0.12)


@pytest.mark.slow
def test_run_directory_and_samples_contain_no_real_entity():
    VISITS.to_csv("visits.csv", index=False)
    settings = {"data.path": "visits.csv", "train.steps": 20, "train.batch_size": 128, "eval.n": 100}
    run = flowzoo.train("table", settings, out="run")
    assert count_real_combinations(flowzoo.load(run).sample(2000), VISITS, ["birth_date", "zip"]) == 0
    text = "".join(
        path.read_text("latin-1") for path in run.rglob("*") if path.suffix in (".json", ".csv", ".md", ".html")
    )
    assert not re.search("|".join(f"{row.birth_date}.{{1,20}}{row.zip}" for row in VISITS.itertuples()), text)
    scores = flowzoo.evaluate(run, n=200)
    assert scores["leaks"] == [] and scores["copied_entities"] == 0 and "membership" in scores
