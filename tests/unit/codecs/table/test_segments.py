"""Sentinels are exact, and no value is generated in a wide gap."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowzoo.codecs.table.tokenizers import MixtureTokenizer, QuantileTokenizer
from tests.support.tables import decode_random_tokens, fit_codec


def decode_every_token(tokenizer):
    tokens = np.repeat(np.arange(len(tokenizer.counts)), 41)
    return tokenizer.decode(tokens, np.tile(np.linspace(-1, 1, 41), len(tokenizer.counts)))[0]


@pytest.mark.parametrize("tokenizer_class", [QuantileTokenizer, MixtureTokenizer])
@pytest.mark.parametrize("count", [1, 4, 5, 12, 40, 3000])
@pytest.mark.parametrize("sentinels", [[-999], [-1], [999.9], [-9999, -999, 99999]])
def test_sentinels_are_exact_at_any_frequency(tokenizer_class, count, sentinels):
    regular = np.random.default_rng(0).normal(60, 8, 300).round(1)
    values = np.append(regular, np.repeat(sentinels, count))
    tokenizer = tokenizer_class.fit(0, values, 5)
    assert (tokenizer.decode(*tokenizer.encode_values(values))[0][300:] == values[300:]).all()
    decoded = decode_every_token(tokenizer)
    assert (np.isin(decoded, sentinels) | ((decoded >= regular.min()) & (decoded <= regular.max()))).all()


@given(st.lists(st.tuples(st.integers(-50, 50), st.integers(1, 60), st.booleans()), max_size=4), st.integers(0, 99))
def test_quantile_tokenizer_generates_no_value_between_clusters(clusters, seed):
    rng = np.random.default_rng(seed)
    parts = [1000 * center + rng.uniform(0, 10 * is_spread, size) for center, size, is_spread in clusters]
    values = np.concatenate([rng.uniform(0, 10, 300), *parts]).round(2)
    tokenizer = QuantileTokenizer.fit(0, values, 5)
    assert abs(decode_every_token(tokenizer)[:, None] - values).min(1).max() < 10


def test_mixture_tokenizer_generates_no_value_between_clusters():
    values = np.random.default_rng(0).uniform(0, 10, 330) + np.repeat([0, 1e6], [300, 30])
    tokenizer = MixtureTokenizer.fit(0, values, 5)
    assert abs(decode_every_token(tokenizer)[:, None] - values).min(1).max() < 10
    assert abs(tokenizer.decode(*tokenizer.encode_values(values))[0] - values).max() < 10


@pytest.mark.parametrize("numbers", ["bins", "modes"])
@pytest.mark.parametrize("count", [2, 8, 200])
@pytest.mark.parametrize("unit", ["D", "s"])
def test_date_sentinels_are_exact(numbers, count, unit):
    rng, sentinel = np.random.default_rng(0), np.datetime64("9999-12-31T23:59:59").astype(f"M8[{unit}]")
    start = (np.datetime64("2020-01-01T00:00:00") + rng.integers(0, 10**8, 500)).astype(sentinel.dtype)
    end = (start + rng.integers(10**5, 10**7, 500).astype("m8[s]")).astype(sentinel.dtype)
    end[:count] = sentinel
    pd.DataFrame({"start": start.astype(str), "end": end.astype(str)}).to_csv("t.csv", index=False)
    codec = fit_codec("t.csv", numbers=numbers)
    texts = codec.to_texts(decode_random_tokens(codec))[1]
    assert {text for text in texts if not "2020" < text < "2024"} == {str(sentinel)}
