"""Escaping of spreadsheet formulas in CSV files."""

import csv
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowzoo import TableData
from flowzoo.codecs.table.codec import TableCodec
from flowzoo.codecs.table.csv_formulas import escape_formula, unescape_formula
from flowzoo.modalities.table.readers.files import read_table
from flowzoo.modalities.table.writer import TableWriter
from flowzoo.models.sampling.samples import Samples


@pytest.mark.parametrize("suffix", [".csv", ".tsv"])
def test_formulas_are_escaped_on_write_and_unescaped_on_read(suffix):
    formulas, literals = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "'=quoted"], ["-", "-5", "A+", "+1.5%", "+/-", "'tis"]
    data = TableData(pd.DataFrame({"=header": (formulas + literals) * 6, "n": np.arange(66) % 3 - 1}), holdout=0)
    codec, values, path = (
        data.space.require_codec(TableCodec),
        np.asarray(data.train_dataset.values),
        Path(f"rows{suffix}"),
    )
    TableWriter(data.space).write_samples(path, [Samples(values, None, 0)], len(values))
    header, *rows = csv.reader(path.read_text().splitlines(), delimiter="\t" if suffix == ".tsv" else ",")
    assert header[0] == "'=header" and {row[0] for row in rows} == {*(f"'{text}" for text in formulas), *literals}
    np.testing.assert_array_equal(codec.read_frame(read_table(path).frame, path), values)


@given(st.text("'=+-@1A( \t", max_size=6))
def test_unescape_inverts_escape(text):
    assert unescape_formula(escape_formula(text)) == text
