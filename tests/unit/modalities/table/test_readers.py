"""Common variants of a table file must give the same DataFrame as the canonical CSV."""

import csv
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowzoo import FlowzooError, TableData
from flowzoo.modalities.table.readers.files import read_table
from flowzoo.modalities.table.readers.region import TableReadOptions
from tests.support.tables import round_trip_table

ROW_COUNT = 60
EXPECTED = pd.DataFrame(
    {
        "town": np.resize(["Zürich", "Besançon, Doubs", "Cádiz; Sur"], ROW_COUNT),
        "price": np.resize([1234.5, 0.25, 17.0, np.nan], ROW_COUNT),
        "rooms": np.resize([1, 2, 3, 4, 12], ROW_COUNT),
        "zip": np.resize(["02116", "10001"], ROW_COUNT),
    }
)
CLEAN_CSV = EXPECTED.to_csv(index=False)
DECIMAL_COMMA_CSV = EXPECTED.to_csv(index=False, sep=";", decimal=",")
CSV_VARIANTS = {
    "tabs": EXPECTED.to_csv(index=False, sep="\t").encode(),
    "quoted": EXPECTED.to_csv(index=False, quoting=csv.QUOTE_ALL).encode(),
    "decimal commas": DECIMAL_COMMA_CSV.encode(),
    "thousands": DECIMAL_COMMA_CSV.replace("1234,5", "1.234,5").encode(),
    "sep line": f"sep=;\r\n{DECIMAL_COMMA_CSV}".encode(),
    "title": f"Houses for sale\nExported in May, by hand\n\n{CLEAN_CSV}".encode(),
    "padded title": f"Houses;;;\n;;;\n{DECIMAL_COMMA_CSV};;;\nSource: us;;;\n".encode(),
    "units and totals": (CLEAN_CSV.replace("\n", "\n,EUR,count,\n", 1) + "Total,18776.25,264,\n").encode(),
    "dashes for units": CLEAN_CSV.replace("\n", "\n,-,-,\n", 1).encode(),
    "code fence": f"```csv\n{CLEAN_CSV}```\n".encode(),
    "full-width digits": CLEAN_CSV.replace("1234.5", "１２３４.５", 1).encode(),
    "bank preamble": f"Account holder:,Tyrone Kowalski,IBAN DE89,main\n\n{CLEAN_CSV}".encode(),
    "concatenated files": CLEAN_CSV.replace("\nZürich", "\ntown,price,rooms,zip\nZürich", 3).encode(),
    "empty rows": CLEAN_CSV.replace("\n", "\n\n,,,\n", 7).encode(),
    "trailing delimiter": CLEAN_CSV.replace("\n", ",\n").encode(),
    "spaces": EXPECTED.to_csv(index=False, sep="|").replace("|", " | ").encode(),
    "CR line endings": CLEAN_CSV.replace("\n", "\r").encode(),
    **{encoding: CLEAN_CSV.replace("\n", "\r\n").encode(encoding) for encoding in ("utf-8-sig", "utf-16", "cp1252")},
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variants_parse_to_same_frame(variant):
    Path("t.csv").write_bytes(CSV_VARIANTS[variant])
    frame, text = round_trip_table("t.csv")
    pd.testing.assert_frame_equal(frame, EXPECTED)
    assert text.to_csv(index=False) == CLEAN_CSV


def test_parquet_and_workbook_with_title_parse_to_same_frame():
    EXPECTED.to_parquet("t.parquet")
    with pd.ExcelWriter("t.xlsx", engine="openpyxl") as workbook:
        pd.DataFrame({"Read me": ["Hello"]}).to_excel(workbook, sheet_name="Notes", index=False)
        EXPECTED.to_excel(workbook, sheet_name="Data", index=False, startrow=3, startcol=1, na_rep="n/a")
        workbook.sheets["Data"]["A1"] = "Houses for sale"
    for path in ("t.parquet", "t.xlsx"):
        pd.testing.assert_frame_equal(round_trip_table(path)[0], EXPECTED)
    with pytest.raises(FlowzooError, match="Did you mean 'Data'"):
        round_trip_table("t.xlsx", sheet="Date")


def test_data_row_is_not_detected_as_header():
    EXPECTED.assign(person=[f"Person {i}" for i in range(ROW_COUNT)]).to_csv("t.data", index=False, header=False)
    frame = read_table(Path("t.data")).frame
    assert list(frame) == [f"column_{i}" for i in range(1, 6)] and len(frame) == ROW_COUNT
    EXPECTED.set_axis(["town", "2019", "2020", "2021"], axis=1).to_csv("years.csv", index=False)
    assert list(read_table(Path("years.csv")).frame) == ["town", "2019", "2020", "2021"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", b"", "is empty"),
        ("t.csv", b"a,b\n", "no rows"),
        ("t.csv", b"a,a\nx,1\n", "several columns named a"),
        ("t.csv", CLEAN_CSV.encode() + b"Bath, Avon,1,2,10001\n", "Row 62 .* more fields"),
        ("t.csv", CLEAN_CSV.encode() * 5 + b"a,b,c,d,e,f,g\n", "line 306"),
        ("t.csv", CLEAN_CSV.encode() + b'"Bath,1,2,10001\n', "inside string"),
        ("t.csv", b'a,b\n"x,1\ny,2\ny,3\ny,4\n"z,5\n', "row 2 .* unclosed quote"),
        ("t.csv", b"a\n" + "$1\n€2\n".encode() * 9, "mixes"),
        ("t.csv", b"a;b\nx;1.234\ny;999\n", "column 'b'.*data.decimal"),
        ("t.csv", b"\x89PNG\0\0\0", "not text"),
        ("t.csv", b"a," * 3000 + b"b\n", "at most 2,000"),
        ("t.xlsx", b"a,b\n", "not a spreadsheet"),
        ("t.parquet", b"PAR1", "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_files_are_rejected(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(FlowzooError, match=message):
        TableData(name).format_details()


@pytest.mark.parametrize(
    ("text", "last_row"),
    [
        ("color,size\n" + "red,S\nblue,M\n" * 9, ["blue", "M"]),
        ("weight\n" + "51,13\n48,8\n" * 9, ["48.8"]),
        ("options,pay\n" + '1,"900"\n"1,2","47,416"\n' * 9, ["1,2", "47,416"]),
        ("a,b,c,d\n" + "x,1,2,3\n" * 9 + "y,,,\n" * 9, ["y", "", "", ""]),
    ],
)
def test_narrow_and_sparse_tables_keep_every_row(text, last_row):
    Path("t.csv").write_text(text)
    frame = read_table(Path("t.csv")).frame
    assert len(frame) == 18 and frame.iloc[-1].tolist() == last_row


def test_read_options_resolve_ambiguous_decimal_mark_and_encoding():
    Path("t.csv").write_bytes("город;b\nМосква;1.234\nТула;999\n".encode("cp1251"))
    frame = read_table(Path("t.csv"), TableReadOptions(decimal=",", encoding="cp1251")).frame
    assert frame.to_dict("list") == {"город": ["Москва", "Тула"], "b": ["1234", "999"]}


@given(
    st.lists(st.text('ab ,;"\n\té=', max_size=6).map(lambda text: f"<{text}>"), min_size=1, max_size=8),
    st.sampled_from(",;\t|"),
)
def test_csv_module_output_round_trips(tmp_path_factory, cells, delimiter):
    path, rows = tmp_path_factory.mktemp("cells") / "t.csv", [[cell, str(i), cell] for i, cell in enumerate(cells)]
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([["x", "y", "z"], *rows])
    assert read_table(path).frame.to_numpy().tolist() == rows
