"""`eval` reports unknown values, copied identifiers and copied entities, and validates all sources first."""

import json

import numpy as np
import pandas as pd
import pytest

import flowzoo
from flowzoo.modalities.table.evaluation_sources import SourceReader
from flowzoo.modalities.table.evaluator import TableEvaluator
from tests.support.tables import STATIC_COLUMNS, make_visits_table


def make_customer_table(seed, row_count=150):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "customer_id": np.arange(row_count) + 1,
            "email": [f"user{seed}x{index}@mail.test" for index in range(row_count)],
            "country": ["Nauru", *rng.choice(["Peru", "Chile"], row_count - 1, p=[0.9, 0.1])],
            "pay": rng.normal(50, 9, row_count).round(3),
        }
    )


def test_unknown_values_and_copied_identifiers_are_reported(cli):
    train, independent = make_customer_table(0), make_customer_table(2)
    frames = {"train": train, "test": make_customer_table(1), "independent": independent}
    frames["category"], frames["number"] = independent.assign(country="zzz"), independent.assign(pay="abc")
    frames["emails"] = independent.assign(email=independent.email.mask(independent.index < 2, train.email.str.upper()))
    for name, frame in frames.items():
        frame.to_csv(f"{name}.csv", index=False)
    real = "--data", "train.csv", "--holdout", "test.csv"
    output = cli("eval", "independent.csv", "category.csv", "number.csv", "emails.csv", *real, "--json")[1]
    valid, category, number, emails = map(json.loads, output.splitlines())
    assert (valid["leaks"], valid["unknown_values"]) == ([], {})  # Nauru is rare, but real.
    assert category["unknown_values"] == {"country": {"rows": 150, "fraction": 1, "examples": ["zzz"]}}
    assert number["unknown_values"] == {"pay": {"rows": 150, "fraction": 1, "examples": ["abc"]}}
    for scores in (category, number):
        assert scores["detection"] > 0.99 and scores["precision"] < 0.05 and scores["shape_error"] > 0.5
    assert emails["leaks"] == [{"kind": "email", "columns": ["email"], "rows": 2, "fraction": 2 / 150}]
    notes = "\n".join(TableEvaluator.format_results([category, emails])[1])
    assert "country is 'zzz' in 150 rows" in notes and "LEAK in emails.csv: 2 rows" in notes


def test_every_source_is_validated_before_any_is_scored(monkeypatch):
    monkeypatch.setattr(TableEvaluator, "compute_metrics", lambda *_: pytest.fail("A source was scored."))
    valid, real = make_customer_table(2), {"data": make_customer_table(0), "holdout": make_customer_table(1)}
    for invalid, message in ((valid.drop(columns="pay"), "source 2 lacks the columns pay"), (valid[:9], "too few")):
        with pytest.raises(flowzoo.FlowzooError, match=message):
            flowzoo.evaluate(valid, invalid, **real)


@pytest.mark.parametrize("dropped_columns", [[], ["patient_id"]])
def test_copied_entities_are_reported_and_new_entities_are_not(dropped_columns):
    train, validation, independent = (
        make_visits_table([5] * 60, seed).drop(columns=dropped_columns) for seed in range(3)
    )
    copy = independent.assign(**{name: train[name] for name in STATIC_COLUMNS})
    one_copy = pd.concat([copy[:5], independent[5:]])
    copied, partly_copied, new = flowzoo.evaluate(copy, one_copy, independent, data=train, holdout=validation)
    assert copied["leaks"] == [{"kind": "entities", "columns": STATIC_COLUMNS, "rows": 300, "fraction": 1}]
    assert [copied[key] for key in ("copied_entities", "near_copies", "membership", "distance")] == [1, 1, 1, 0]
    assert [leak["rows"] for leak in partly_copied["leaks"]] == [5]
    assert new["leaks"] == [] and new["membership"] == pytest.approx(0.5, abs=0.15)
    assert new["real"]["detection"] == pytest.approx(0.5, abs=0.2)


def test_copies_are_reported_against_a_codec_that_was_fitted_by_row():
    visits = make_visits_table([8] * 60)
    data = flowzoo.TableData(visits)
    data.apply_space(flowzoo.TableData(visits, entity_column=False).space, "the model")
    copy = visits.drop(columns="patient_id").assign(pulse=70)
    leaks = SourceReader(TableEvaluator(data, 1000), False).read_file("copy", copy, None).leaks
    assert leaks == [{"kind": "entities", "columns": STATIC_COLUMNS, "rows": 480, "fraction": 1}]
