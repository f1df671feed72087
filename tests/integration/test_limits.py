"""Oversized inputs are rejected before they are decoded or decompressed."""

import gzip
import io
import re
import struct
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xlsxwriter
from PIL import Image
from pyarrow import feather, parquet

from flowzoo.data import size_limits
from flowzoo.modalities.image.datamodule import ImageData
from flowzoo.modalities.image.readers import files as image_files
from flowzoo.modalities.in_memory import resolve_data_path
from flowzoo.modalities.table.readers import region
from flowzoo.modalities.table.readers.files import read_table
from flowzoo.modalities.table.readers.region import TableReadOptions
from flowzoo.utils.errors import FlowzooError

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")
OVERSIZED_SHAPE = (1, 14_000, 14_000)
ODS = (
    '<office:document-content xmlns:office="urn:oasis:names:tc:opendocument:xmlns:office:1.0" '
    'xmlns:table="urn:oasis:names:tc:opendocument:xmlns:table:1.0"><office:body><office:spreadsheet>'
    '<table:table table:name="data">{}</table:table></office:spreadsheet></office:body></office:document-content>'
)


@pytest.fixture
def run_failing_command(cli):
    def run_command(*arguments):
        status, output, message = cli(*arguments) if len(arguments) > 1 else cli("data", "inspect", *arguments)
        assert (status, output) == (1, "") and message.startswith("Error: ")
        return message

    return run_command


def make_pgm_header(width, height):
    return f"P5 {width} {height} 255\n".encode()


def make_npy_header(shape):
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), {"descr": "|u1", "fortran_order": False, "shape": shape})
    return file.getvalue()


def write_zip(name, members, declared=None):
    with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as archive:
        for member, content in members.items():
            archive.writestr(member, content)
        for member, size in (declared or {}).items():
            archive.getinfo(member).file_size = size
    return name


def write_idx(shape, content=b""):
    Path("idx").mkdir()
    header = struct.pack(">4I", 0x803, *shape)
    Path("idx/train-images-idx3-ubyte.gz").write_bytes(gzip.compress(header + content))
    return "idx"


def write_table(name, rows, columns):
    frame = pd.DataFrame(np.zeros((rows, columns), int)).add_prefix("c")
    if name.endswith(".ods"):
        cell = (
            f'<table:table-cell office:value-type="float" office:value="0" table:number-columns-repeated="{columns}"/>'
        )
        content = ODS.format(f"<table:table-row>{cell}</table:table-row>" * rows)
        parts = {"mimetype": "application/vnd.oasis.opendocument.spreadsheet", "META-INF/manifest.xml": "<manifest/>"}
        write_zip(name, parts | {"content.xml": content})
    elif name.endswith(".feather"):
        frame.to_feather(name, compression="zstd")
    else:
        {".csv": frame.to_csv, ".xlsx": frame.to_excel, ".parquet": frame.to_parquet}[Path(name).suffix](
            name, index=False
        )
    return name


def test_image_over_pixel_limit_is_rejected_by_name(run_failing_command, monkeypatch):
    write_zip("set.zip", {"scan.pgm": make_pgm_header(*OVERSIZED_SHAPE[1:])})
    assert re.search("scan.pgm: .* over 179 megapixels", run_failing_command("set.zip"))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)  # as some libraries do
    assert re.search("scan.pgm: .* over 179 megapixels", run_failing_command("set.zip"))


def test_large_image_within_limit_emits_no_warning():
    files = image_files.ImageFiles(Path(write_zip("set.zip", {"scan.pgm": make_pgm_header(13_000, 13_000)})))
    assert files.shape == (1, 13_000, 13_000, 1)


def test_image_over_byte_limit_is_rejected_by_name(run_failing_command):
    write_zip("set.zip", {"a.pgm": make_pgm_header(1, 1)}, {"a.pgm": 2**30 + 1})
    assert re.search("a.pgm: .* over 1 GiB", run_failing_command("set.zip"))


@pytest.mark.parametrize("shape", [OVERSIZED_SHAPE, (*OVERSIZED_SHAPE, 3), (1, 3, *OVERSIZED_SHAPE[1:])])
def test_arrays_over_pixel_limit_are_rejected_before_copying(run_failing_command, shape):
    assert "179 megapixels" in run_failing_command(write_zip("a.npz", {"arr_0.npy": make_npy_header(shape)}))
    blank = np.broadcast_to(np.uint8(0), shape)
    for source in (blank, [(blank[0], 1)]):
        with pytest.raises(FlowzooError, match="179 megapixels"):
            resolve_data_path(source)


def test_idx_and_npy_files_have_the_same_pixel_limit(run_failing_command, monkeypatch):
    assert "179 megapixels" in run_failing_command(write_idx(OVERSIZED_SHAPE))
    monkeypatch.setattr(size_limits, "MAX_PIXELS", 64)
    np.save("fits.npy", np.zeros((100, 8, 8, 3), np.uint8))
    np.save("over.npy", np.zeros((100, 8, 9, 3), np.uint8))
    assert ImageData("fits.npy").read_dataset().shape == (8, 8, 3) and "megapixels" in run_failing_command("over.npy")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#" * 100_001, "over 100,000 bytes"),
        ("a: " + "[" * 40_000, "nested more than 20 levels deep"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)), "10,000 values"),
    ],
    ids=["size", "nesting", "aliases"],
)
def test_recipe_over_size_depth_or_value_limit_is_rejected(run_failing_command, text, message):
    Path("recipe.yaml").write_text(text)
    assert message in run_failing_command("show", "recipe.yaml")


@pytest.mark.parametrize(
    ("name", "members", "gib"),
    [
        ("set.zip", [f"{n}.pgm" for n in range(65)], 1),
        ("a.npz", ["arr_0.npy"], 65),
        ("a.npz", ["arr_0.npy", "labels.npy"], 5),
        *((f"t.{suffix}", ["sheet.xml"], 5) for suffix in ("xlsx", "xlsb", "ods")),
    ],
)
def test_zip_is_rejected_by_declared_size(run_failing_command, name, members, gib):
    write_zip(name, dict.fromkeys(members, b""), dict.fromkeys(members, gib * 2**30))
    assert "at most 100-fold" in run_failing_command(name)


def test_idx_file_is_rejected_by_header_size(run_failing_command):
    assert "to 7.3 GiB" in run_failing_command(write_idx((10**7, 28, 28)))


def test_size_mismatch_is_reported_as_corruption(run_failing_command):
    assert "not a valid idx file" in run_failing_command(write_idx((2, 8, 8), bytes(10**6)))
    members = {"arr_0.npy": make_npy_header((2, 2)) + bytes(4), "labels.npy": make_npy_header((2**60,))}
    assert "damaged" in run_failing_command(write_zip("a.npz", members))
    assert "a.pgm" in run_failing_command(
        write_zip("set.zip", {"a.pgm": make_pgm_header(1, 1) + bytes(10**6)}, {"a.pgm": 100})
    )


@pytest.mark.parametrize("name", ["t.parquet", "t.feather"])
def test_arrow_files_are_rejected_by_metadata(run_failing_command, monkeypatch, name):
    write_table(name, 60_000, 2)
    assert read_table(Path(name)).frame.shape == (60_000, 2)
    monkeypatch.setattr(size_limits, "IN_MEMORY_BYTES", 2**19)
    monkeypatch.setattr(parquet if name == "t.parquet" else feather, "read_table", None)
    assert "at most 100-fold" in run_failing_command(name)


def test_parquet_size_estimate_includes_long_strings(run_failing_command, monkeypatch):
    parquet.write_table(pa.table({"text": ["a" * 2**20]}), "t.parquet", compression="zstd")
    monkeypatch.setattr(size_limits, "IN_MEMORY_BYTES", 2**19)
    assert "at most 100-fold" in run_failing_command("t.parquet")


def test_highly_compressible_masks_below_size_limit_are_accepted():
    masks = np.zeros((1000, 64, 64), np.uint8)
    masks[0, :8] = 255
    np.savez_compressed("masks.npz", masks)
    assert masks.nbytes > 500 * Path("masks.npz").stat().st_size
    for source in ("masks.npz", write_idx(masks.shape, masks.tobytes())):
        assert np.array_equal(ImageData(source).read_dataset().values[..., 0], masks)


def test_size_limit_applies_only_above_compression_ratio_limit(run_failing_command, monkeypatch):
    monkeypatch.setattr(size_limits, "STREAMED_BYTES", 1000)
    masks = np.zeros((100, 64, 64), np.uint8)
    np.savez_compressed("packed.npz", masks)
    np.savez("plain.npz", masks)
    assert "numpy.savez" in run_failing_command("packed.npz") and len(ImageData("plain.npz").read_dataset()) == 100


@pytest.mark.parametrize("name", ["t.csv", "t.xlsx", "t.ods", "t.parquet", "t.feather"])
def test_table_over_column_limit_is_rejected(run_failing_command, monkeypatch, name):
    assert "2,001 columns, and at most 2,000" in run_failing_command(write_table(name, 2, 2001))
    monkeypatch.setattr(region, "MAX_COLUMN_COUNT", 3)
    assert read_table(Path(write_table(name, 12, 3))).frame.shape[1] == 3


def test_dataframe_over_column_limit_is_rejected():
    with pytest.raises(FlowzooError, match="The DataFrame has 2,001 columns"):
        resolve_data_path(pd.DataFrame(np.zeros((2, 2001))))


@pytest.mark.parametrize("cells", [["A1", "XFD1048576"], ["ZZ1048576"]])
def test_sheet_over_cell_limit_is_rejected_unless_another_is_selected(cells):
    with xlsxwriter.Workbook("t.xlsx") as book:
        book.add_worksheet("data").write_column(0, 0, ["size", 1, 2, 3])
        notes = book.add_worksheet()
        for cell in cells:
            notes.write(cell, "note")
    assert read_table(Path("t.xlsx"), TableReadOptions(sheet="data")).frame.shape == (3, 1)
    with pytest.raises(FlowzooError, match="spans over 100,000,000 cells"):
        read_table(Path("t.xlsx"))


def test_oversized_batch_is_rejected_before_training(run_failing_command):
    assert "train.batch_size" in run_failing_command("train", "moons", "train.batch_size=1000000000000")
