"""The `where` filter of the table codec."""

import numpy as np
import pandas as pd
import pytest
import torch

from flowzoo import FlowzooError
from flowzoo.codecs.table.codec import TableCodec
from tests.support.tables import decode_random_tokens, fit_codec, make_people_table


@pytest.mark.parametrize("seed", range(5))
def test_where_accepts_year_derived_from_date(seed):
    day = pd.Series(np.random.default_rng(seed).choice(pd.date_range("1995-01-01", "2019-12-31"), 3000))
    assert fit_codec(pd.DataFrame({"day": day, "year": day.dt.year})).build_sample_filter({"year": 2005}).condition


@pytest.fixture(scope="module")
def people_codec():
    return fit_codec(make_people_table())


@pytest.mark.parametrize("where", [{"city": "Reno", "member": True}, {"zip": "02116"}, {"children": None}])
def test_filter_accepts_exactly_the_rows_that_pandas_selects(people_codec: TableCodec, where):
    values = decode_random_tokens(people_codec)
    rows = people_codec.to_frame(values)
    expected = np.all([rows[name].isna() if cell is None else rows[name] == cell for name, cell in where.items()], 0)
    assert 0 < expected.sum() < len(rows)
    np.testing.assert_array_equal(people_codec.build_sample_filter(where).accept(values), expected)


def test_allowed_tokens_decode_only_to_requested_value(people_codec: TableCodec):
    allowed = people_codec.build_sample_filter({"city": "Reno"}).condition["allowed"]
    masks = allowed.split([len(entry["counts"]) for entry in people_codec.vocabulary])
    generator = torch.Generator().manual_seed(0)
    tokens = torch.stack([torch.multinomial(mask.float(), 500, True, generator=generator) for mask in masks], dim=1)
    rows = people_codec.to_frame(people_codec.decode(torch.stack([tokens, torch.zeros_like(tokens)], dim=2)))
    assert set(zip(rows.city, rows.zip, strict=True)) == {("Reno", "89501")}
    assert sum(not mask.all() for mask in masks) == 1


def test_filter_without_where_rejects_only_constraint_violations(people_codec: TableCodec):
    sample_filter, values = people_codec.build_sample_filter(None), decode_random_tokens(people_codec)
    values[0, people_codec.get_column_index("total")] = 1e9
    assert not sample_filter.condition and np.flatnonzero(~sample_filter.accept(values)).tolist() == [0]


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ({"town": "Reno"}, "no column 'town'"),
        ({"plan": "platnum"}, "Did you mean 'platinum'"),
        ({"age": "old"}, "requires a valid integer, got 'old'"),
        ({"city": ["Reno"]}, r"one value.*got \{'city': \['Reno'\]\}"),
        ({"city": "Reno", "zip": "02116"}, "zip=02116 never occurs"),
        ({"name": "Zelda"}, "'name': the column is PII"),
        ({"total": 50_000}, "'total': the column is computed"),
        ({"base": 41234.5}, "Too few rows.*base=41234.5"),
    ],
)
def test_invalid_where_is_rejected(people_codec: TableCodec, where, message):
    with pytest.raises(FlowzooError, match=message):
        people_codec.build_sample_filter(where)
