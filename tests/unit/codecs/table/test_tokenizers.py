"""Categorical, quantile and mixture tokenizers."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ks_2samp

from flowzoo.codecs.table.rounding import find_shortest_decimal
from flowzoo.codecs.table.tokenizers import MixtureTokenizer, QuantileTokenizer
from tests.support.tables import fit_codec, round_trip_table

RNG = np.random.default_rng(0)


def test_categories_beyond_token_limit_round_trip():
    real = pd.DataFrame({"species": [f"{a}{b}{c}" for a in "abcdefghij" for b in "klmnopqrst" for c in "uvwxyz"] * 6})
    assert len(fit_codec(real).vocabulary[0]["counts"]) <= 256
    pd.testing.assert_frame_equal(round_trip_table(real)[0], real)


@pytest.mark.parametrize("samples", [RNG.lognormal(0, 2, 20_000), RNG.poisson(400, 20_000), RNG.zipf(2, 20_000)])
def test_uniform_positions_reproduce_distribution(samples):
    rng = np.random.default_rng(0)
    tokenizer = QuantileTokenizer.fit(0, samples.astype(float), 5)
    values = tokenizer.decode(tokenizer.encode_values(samples.astype(float))[0], rng.uniform(-1, 1, len(samples)))[0]
    assert ks_2samp(values, samples).statistic < 0.004


def test_mixture_tokenizer_recovers_components():
    rng = np.random.default_rng(0)
    values = np.concatenate([rng.normal(-5, 1, 2000), rng.normal(20, 2, 1000), np.zeros(1000)])
    tokenizer = MixtureTokenizer.fit(0, values, 5)
    main_components = sorted((mean, std) for weight, mean, std in tokenizer.bins if weight > 0.2)
    assert tokenizer.point_masses == [0] and np.allclose(main_components, [(-5, 1), (20, 2)], atol=0.35)
    assert np.isclose(tokenizer.decode(*tokenizer.encode_values(values))[0], values).mean() > 0.99


@given(st.lists(st.one_of(st.floats(-1e12, 1e12), st.integers(-3, 3), st.just(np.nan)), min_size=1, max_size=80))
def test_quantile_tokenizer_preserves_range_and_missing_values(values):
    values = np.array([*values, 1.0] * 2, dtype=float)
    tokenizer = QuantileTokenizer.fit(0, values, 5)
    decoded = tokenizer.decode(*tokenizer.encode_values(values))[0]
    assert (np.isnan(decoded) == np.isnan(values)).all()
    assert np.nanmin(values) <= np.nanmin(decoded) and np.nanmax(decoded) <= np.nanmax(values)


@given(st.floats(-1e15, 1e15), st.floats(0, 1e9))
def test_shortest_decimal_is_within_interval(low, width):
    assert low <= find_shortest_decimal(low, low + width) <= low + width
