"""Entity inference, and its effect on the split, the codec's thresholds and stored DataFrames."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import adjusted_rand_score

from flowzoo import FlowzooError, TableData
from flowzoo.codecs.space import Space
from flowzoo.modalities.table.readers.files import write_frame
from flowzoo.modalities.table.redaction import redact_frame
from flowzoo.modalities.table.splits import get_entities
from tests.support.tables import STATIC_COLUMNS, fit_codec, make_people_table, make_visits_table

RNG = np.random.default_rng(0)
VISIT_COUNTS = {
    "even": RNG.integers(8, 16, 80),
    "skewed": RNG.zipf(1.7, 150).clip(max=200),
    "mostly_single": np.where(np.arange(600) % 40, 1, 20),
    "pairs": np.full(300, 2),
}
VISITS = make_visits_table(VISIT_COUNTS["even"])


def infer_entities(frame, **options):
    return get_entities(TableData(frame, holdout=0, **options).train_dataset)


@pytest.mark.parametrize("distribution", VISIT_COUNTS)
@pytest.mark.parametrize("identifier", ["id", "none", "no headers", "email"])
def test_entities_are_inferred_in_any_row_order(distribution, identifier):
    visits = make_visits_table(VISIT_COUNTS[distribution]).sample(frac=1, random_state=0)
    frame = visits if identifier == "id" else visits.drop(columns="patient_id")
    if identifier == "no headers":
        frame = frame.set_axis(list("abcdefg"), axis=1)
    elif identifier == "email":
        frame = frame[["pulse", "cost"]].assign(contact=visits.patient_id + "@mail.test")
    assert adjusted_rand_score(visits.patient_id, infer_entities(frame)) == 1


@pytest.mark.parametrize("has_ids", [False, True])
def test_changed_and_missing_values_do_not_split_an_entity(has_ids):
    rng, frame = np.random.default_rng(1), VISITS.copy()
    frame["zip"] = frame.zip.mask(rng.random(len(frame)) < 0.05, frame.zip + 1)
    frame["income"] = frame.income.mask(rng.random(len(frame)) < 0.1)
    frame["patient_id"] = frame.patient_id.mask(rng.random(len(frame)) < 0.1)
    entities = infer_entities(frame if has_ids else frame.drop(columns="patient_id"))
    assert adjusted_rand_score(VISITS.patient_id, entities) > 0.99


def test_entities_are_inferred_from_low_cardinality_attributes():
    rng = np.random.default_rng(2)
    ranges = {"age": (18, 90), "district": (1, 30), "height": (150, 200), "sex": (0, 2), "education": (1, 15)}
    patients = pd.DataFrame({name: rng.integers(*bounds, 1000) for name, bounds in ranges.items()})
    frame = patients.loc[patients.index.repeat(4)].assign(pulse=rng.integers(50, 100, 4000))
    assert adjusted_rand_score(frame.index, infer_entities(frame)) > 0.98


def test_patient_id_takes_precedence_over_visit_and_doctor_ids():
    frame = VISITS.assign(visit_id=[f"V{index // 2:06}{id}" for index, id in enumerate(VISITS.patient_id)])
    frame["doctor_id"] = [f"D{index:05}" for index in np.random.default_rng(0).integers(0, 30, len(frame))]
    assert adjusted_rand_score(VISITS.patient_id, infer_entities(frame)) == 1
    assert adjusted_rand_score(VISITS.patient_id, infer_entities(frame.drop(columns=["patient_id", "visit_id"]))) == 1


def test_lookup_tables_and_independent_rows_have_no_entities():
    rng, row_count = np.random.default_rng(3), 2000
    stores = pd.DataFrame(
        {"store_id": [f"S{1000 + index}" for index in range(60)], "area": rng.integers(500, 9000, 60)}
    )
    stores = stores.assign(rent=rng.integers(1000, 9000, 60), region=rng.choice(["north", "south"], 60))
    days = pd.DataFrame({"day": pd.date_range("2022-01-01", periods=200), "oil": rng.normal(80, 9, 200).round(2)})
    days = days.assign(rain=rng.exponential(5, 200).round(2), weekday=days.day.dt.day_name())
    price, quantity = rng.integers(100, 200, row_count), rng.integers(1, 20, row_count)
    noise = {"age": rng.integers(18, 80, row_count), "sex": rng.choice(["F", "M"], row_count)}
    for frame in (
        stores.sample(row_count, replace=True, random_state=0).assign(**noise),
        days.sample(row_count, replace=True, random_state=0).assign(**noise),
        pd.DataFrame({"price": price, "quantity": quantity, "total": price * quantity, **noise}),
        pd.DataFrame(rng.integers(0, 4, (row_count, 5))),
        make_people_table(),
    ):
        assert infer_entities(frame) is None, list(frame)


@pytest.mark.parametrize("store_count", [12, 40])
@pytest.mark.parametrize(
    ("key", "attribute"), [("store_id", "age"), ("country", "median_age"), ("Kanton", "mean_age"), ("store", "manager")]
)
def test_stores_with_age_or_manager_column_are_not_entities(store_count, key, attribute):
    rng = np.random.default_rng(4)
    given_names = ("John", "Mary", "Peter", "Susan", "David")
    surnames = ("Smith", "Jones", "Miller", "Brown", "Davis", "Clark", "Lewis", "Young")
    names = [f"{given_name} {surname}" for given_name in given_names for surname in surnames][:store_count]
    keys = [f"S{1000 + index}" if key == "store_id" else "Zq" + "x" * index for index in range(store_count)]
    stores = pd.DataFrame({key: keys, "area": rng.integers(500, 9000, store_count)})
    stores[attribute] = names if attribute == "manager" else rng.integers(1, 60, store_count)
    frame = stores.loc[stores.index.repeat(20)].assign(sales=rng.normal(50, 9, 20 * store_count).round(2))
    assert infer_entities(frame) is None


@pytest.mark.parametrize("seed", range(3))
def test_household_members_are_entities_without_id_column(seed):
    rng = np.random.default_rng(seed)
    visits = make_visits_table(rng.integers(2, 9, 300), seed)
    households, patients = rng.integers(0, 100, 300), visits.drop_duplicates("patient_id")
    for name in ("zip", "income"):
        visits[name] = patients[name].to_numpy()[households][pd.factorize(visits.patient_id)[0]]
    entities = infer_entities(visits.drop(columns="patient_id"))
    assert entities is not None and pd.Series(entities).groupby(visits.patient_id).nunique().max() == 1


@pytest.mark.parametrize("visit_counts", [[20] * 12, [40, 40, *[1] * 18_000]], ids=["few", "dense birth dates"])
def test_entities_are_inferred_without_headers_in_small_and_large_tables(visit_counts):
    visits = make_visits_table(visit_counts)
    entities = infer_entities(visits.drop(columns="patient_id").set_axis(list("abcdefg"), axis=1))
    assert adjusted_rand_score(visits.patient_id, entities) > 0.99


def test_identifying_columns_of_single_repeated_entity_are_static():
    frame = make_visits_table([100, *[1] * 500]).drop(columns="patient_id")
    assert {"birth_date", "zip", "income"} <= set(fit_codec(frame).entity_key.static_columns)


def test_default_id_is_treated_as_missing():
    ids = VISITS.patient_id.str[1:].astype(int).mask(np.random.default_rng(0).random(len(VISITS)) < 0.3, 0)
    assert adjusted_rand_score(VISITS.patient_id, infer_entities(VISITS.assign(patient_id=ids))) == 1


def test_entity_column_overrides_inference():
    frame = VISITS.assign(ward=np.arange(len(VISITS)) % 30)
    assert infer_entities(frame, entity_column=False) is None
    assert adjusted_rand_score(frame.ward, infer_entities(frame, entity_column="ward")) == 1
    with pytest.raises(FlowzooError, match="Did you mean 'ward'"):
        infer_entities(frame, entity_column="wards")
    with pytest.raises(FlowzooError, match=r"4 entities.*data.entity_column=false"):
        infer_entities(make_visits_table([10] * 4))


@pytest.mark.parametrize("distribution", VISIT_COUNTS)
def test_splits_have_disjoint_entities(distribution):
    visits = make_visits_table(VISIT_COUNTS[distribution])
    train, validation = (visits.patient_id[split.rows] for split in TableData(visits).splits)
    assert set(train).isdisjoint(validation) and 0.095 <= len(validation) / len(visits) <= 0.15


@pytest.mark.parametrize("numbers", ["bins", "modes"])
def test_codec_config_is_independent_of_single_repeated_entity(numbers):
    def fit_codec_state(income, occupation, cost):
        frame = make_visits_table([60, *[5] * 79])
        frame["occupation"] = np.where(frame.sex == "F", "pilot", "nurse")
        frame.loc[:59, ["income", "occupation"]] = income, occupation
        frame.loc[:59, "cost"] = cost + np.arange(60)
        return fit_codec(frame, numbers=numbers).get_config()

    assert fit_codec_state(987_654, "astronaut", 50_000) == fit_codec_state(7_654_321, "senator", 80_000)


def test_codec_omits_static_values_and_summary_reports_key():
    data = TableData(VISITS.drop(columns="patient_id"))
    stored_numbers = {float(text) for text in re.findall(r"\d+\.?\d*", json.dumps(data.space.codec.get_config()))}
    assert stored_numbers.isdisjoint([*VISITS.zip, *VISITS.income])
    assert (
        "80 entities, identified by the recurring values of birth_date, zip, sex, income, hiv" in data.format_summary()
    )
    assert [line[0] for line in data.format_details() if "entity key" in line[-1]] == STATIC_COLUMNS


def test_codec_stored_without_entity_key_splits_by_row():
    released = TableData(VISITS, entity_column=False)
    state = released.space.get_state()
    state["codec"] = {key: value for key, value in state["codec"].items() if key not in ("entity_key", "sentinels")}
    data = TableData(VISITS)
    data.restore_space(state)
    data.apply_space(Space.from_state(state), "the init model", is_finetuning=True)
    assert data.compute_fingerprint() == released.compute_fingerprint() != TableData(VISITS).compute_fingerprint()


def test_fine_tuning_infers_entities_from_new_data():
    data = TableData(VISITS)
    data.apply_space(TableData(make_visits_table([1] * 300, seed=1)).space, "the init model", is_finetuning=True)
    assert data.space.codec.entity_key.id_column == "patient_id" and get_entities(data.validation_dataset) is not None


def test_redacted_frame_has_no_pii_and_reproduces_codec_and_split():
    frame = VISITS.assign(email=(VISITS.patient_id + "@mail.test").mask(VISITS.pulse > 85), notes="classified")
    options = {"columns": {"notes": "drop"}}
    write_frame(redact_frame(frame, options), Path("copy.feather"))
    assert not re.search(r"P1\d{5}|mail\.test|classified", pd.read_feather("copy.feather").to_csv())
    original, copy = TableData(frame, **options), TableData("copy.feather", **options)
    assert copy.space.codec == original.space.codec and copy.compute_fingerprint() == original.compute_fingerprint()
    with pytest.raises(FlowzooError, match="needs the original DataFrame"):
        TableData("copy.feather", columns={"email": "category"}).format_details()


@pytest.mark.parametrize("row_count", [1000, 4000])
def test_rows_of_default_values_are_not_entities(row_count):
    rng = np.random.default_rng(0)
    is_active = rng.random(row_count) > 0.08
    sessions = {
        "pages": np.where(is_active, rng.integers(2, 90, row_count), rng.integers(1, 3, row_count)),
        "seconds": is_active * rng.integers(1, 10**6, row_count) / 100,
        "exit_rate": np.where(is_active, rng.integers(1, 10**5, row_count) / 10**6, 0.2),
        "downloads": is_active * rng.poisson(1, row_count),
        **{name: rng.integers(5, size=row_count) for name in ("browser", "channel", "weekday")},
    }
    assert infer_entities(pd.DataFrame(sessions)) is None
