"""Synthetic tables with known column kinds and relations, and helpers that apply the table codec."""

import numpy as np
import pandas as pd
import torch

from flowzoo import TableData
from flowzoo.codecs.table.codec import TableCodec
from flowzoo.modalities.table.schema.column_types import infer_column
from flowzoo.modalities.table.schema.profile import ColumnProfile

CITIES = {"Boston": "02116", "Salem": "01970", "Austin": "73301", "Reno": "89501"}


def make_people_table(n=1500, seed=0):
    """Return `n` rows with a column of each kind."""
    rng = np.random.default_rng(seed)
    city, age = rng.choice(list(CITIES), n), rng.integers(18, 80, n)
    base, bonus = (30_000 + 500 * age + rng.normal(0, 3000, n)).round(2), rng.integers(0, 5000, n)
    joined = pd.Series(pd.to_datetime("2020-01-01") + pd.to_timedelta(rng.integers(0, 1000, n), "D"))
    return pd.DataFrame(
        {
            "customer_id": rng.permutation(n) + 1,
            "name": [f"Zelda Quimby{i}" for i in range(n)],
            "contact": [f"zq{i % 100}@mail.test" for i in range(n)],
            "ref": 4_000_123_400_000_000 + 7919 * rng.integers(0, 100, n),
            "city": city,
            "zip": [CITIES[name] for name in city],
            "age": age,
            "group": np.where(age < 40, "young", "old"),
            "base": base,
            "bonus": bonus,
            "total": (base + bonus).round(2),
            "claims": np.where(rng.random(n) < 0.92, 0, rng.exponential(900, n).round(1)),
            "children": pd.array(np.where(rng.random(n) < 0.2, None, rng.integers(0, 4, n)), "Int64"),
            "joined": joined,
            "left": joined + pd.to_timedelta(rng.integers(0, 30, n), "D"),
            "member": rng.random(n) < np.where(age < 40, 0.1, 0.9),
            "plan": np.where(np.arange(n) % 250 == 7, "platinum", rng.choice(["basic", "plus"], n)),
            "source": "web",
        }
    )


def fit_codec(source, **options) -> TableCodec:
    return TableData(source, **options).space.require_codec(TableCodec)


def infer_column_kinds(source, **options):
    return {column.name: column.kind for column in fit_codec(source, **options).columns}


def fit_text_column(header, cells, entities=None, kind=None):
    """Infer one column from `cells`, as if they were read from a CSV file."""
    texts = pd.Series([str(cell) for cell in cells], dtype="str")
    return infer_column(ColumnProfile(header, texts, is_raw_text=True, min_count=5, entities=entities), kind)


def decode_random_tokens(codec: TableCodec, row_count: int = 3000):
    """Decode uniformly random tokens and positions, and return the values of the valid rows."""
    rng = np.random.default_rng(1)
    tokens = np.stack([rng.integers(0, len(entry["counts"]), row_count) for entry in codec.vocabulary], axis=1)
    values = codec.decode(torch.tensor(np.stack([tokens, rng.uniform(-1, 1, tokens.shape)], axis=2)))
    return values[codec.mark_valid_rows(values)]


def sample_random_rows(source, **options):
    """Fit a codec on `source`, and return the DataFrame that an untrained model would generate."""
    codec = fit_codec(source, **options)
    return codec.to_frame(decode_random_tokens(codec))


def round_trip_table(source, **options):
    """Return the table's rows after encoding and decoding, as a DataFrame and as text."""
    data = TableData(source, holdout=0, **options)
    codec = TableCodec.from_config(data.space.codec.get_config())
    values = codec.decode(data.encoded_examples)
    return codec.to_frame(values), pd.DataFrame(dict(zip(codec.column_names, codec.to_texts(values), strict=True)))


STATIC_COLUMNS = ["birth_date", "zip", "sex", "income", "hiv"]


def make_visits_table(visit_counts, seed=0):
    """One row per visit: each patient repeats the values of STATIC_COLUMNS `visit_counts[patient]` times."""
    rng, patient_count = np.random.default_rng(seed), len(visit_counts)
    patients = pd.DataFrame(
        {
            "patient_id": [f"P{seed + 1}{index:05}" for index in range(patient_count)],
            "birth_date": (np.datetime64("1940-01-01") + rng.integers(0, 22_000, patient_count)).astype(str),
            "zip": rng.integers(10_000, 100_000, patient_count),
            "sex": rng.choice(["F", "M"], patient_count),
            "income": rng.integers(20_000, 150_000, patient_count),
            "hiv": rng.choice(["neg", "pos"], patient_count, p=[0.7, 0.3]),
        }
    )
    visits = patients.loc[patients.index.repeat(visit_counts)].reset_index(drop=True)
    visits["pulse"] = rng.normal(72, 9, len(visits)).round().astype(int)
    visits["cost"] = (rng.lognormal(5, 0.3, len(visits)) + 300 * (visits.hiv == "pos")).round(2)
    return visits
