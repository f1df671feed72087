"""Decoding of high-bit-depth images, large metadata, mixed sizes and multi-frame files."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin

from flowzoo import ImageData
from flowzoo.modalities.image.readers.decoding import decode_image, read_16_bit_values
from flowzoo.modalities.image.readers.png_chunks import PNG_SIGNATURE
from flowzoo.modalities.image.readers.sizes import choose_default_size


def encode_16_bit_png(values):
    """Pillow cannot write 16-bit color."""
    height, width, channels = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    chunks = (b"IHDR" + header, b"IDAT" + rows, b"IEND")
    return PNG_SIGNATURE + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


def encode_16_bit_color_tiff(values, byte_order, compression):
    height, width, _ = values.shape
    pixels = values.astype(f"{byte_order}u2").tobytes()
    pixels = zlib.compress(pixels) if compression == 8 else pixels
    tags = {256: width, 257: height, 258: 16, 259: compression, 262: 2, 273: 122, 277: 3, 278: height, 279: len(pixels)}
    entries = b"".join(struct.pack(f"{byte_order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    signature = b"II" if byte_order == "<" else b"MM"
    return signature + struct.pack(f"{byte_order}HIH", 42, 8, len(tags)) + entries + bytes(4) + pixels


def read_images(path, version=None, **options):
    data = ImageData(path, **{"holdout": 0} | options)
    data.version = version or data.version
    return (data.validation_dataset or data.train_dataset).get_examples(slice(None))[0]


@given(st.integers(1, 5), st.integers(1, 5), st.integers(1, 4), st.integers(0, 100))
def test_all_16_bits_are_read(height, width, channels, seed):
    values = np.random.default_rng(seed).integers(2**16, size=(height, width, channels))
    assert (read_16_bit_values(encode_16_bit_png(values)) == values).all()
    for byte_order, compression in (("<", 1), (">", 1), ("<", 8), (">", 8)) if channels == 3 else ():
        assert (read_16_bit_values(encode_16_bit_color_tiff(values, byte_order, compression)) == values).all()


@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
@pytest.mark.parametrize(("channels", "suffix"), [(1, "png"), (3, "png"), (1, "tif")])
def test_dataset_is_scaled_by_its_effective_bit_depth(bit_depth, channels, suffix):
    white = 2**bit_depth - 1
    values = np.random.default_rng(0).integers(white + 1, size=(3, 4, 4, channels))
    values[1:] //= 5  # A dark image keeps the scale of its dataset, also in the validation set.
    for directory, image in zip(("train", "train", "validation"), values, strict=True):
        Path(directory).mkdir(exist_ok=True)
        path = Path(directory, f"{len(list(Path(directory).iterdir()))}.{suffix}")
        if suffix == "png":
            path.write_bytes(encode_16_bit_png(image))
        else:
            Image.fromarray(image[..., 0].astype(np.uint16)).save(path)
    actual = np.concatenate([read_images("train"), read_images("train", holdout="validation")])
    assert abs(actual - values * 255 / white).max() <= 1
    assert abs(read_images("train", version=1) - values[:2] * 255 / 65535).max() <= 1


def test_orientation_of_10_bit_image_is_applied():
    values, exif = np.arange(6, dtype=np.uint16).reshape(2, 3) * 200, Image.Exif()
    exif[0x0112] = 6
    for path in (Path("image.png"), Path("image.tif")):
        Image.fromarray(values).save(path, exif=exif)
        assert (
            decode_image(path.read_bytes(), bit_depth=10)[..., 0] == np.rot90(values / 1023 * 255, -1).round()
        ).all()


@pytest.mark.parametrize("method", ["add_text", "add_itxt"])
@pytest.mark.parametrize("is_compressed", [False, True])
def test_large_text_chunks_are_skipped(method, is_compressed):
    values, info = np.arange(48, dtype=np.uint8).reshape(4, 4, 3), PngImagePlugin.PngInfo()
    getattr(info, method)("workflow", "x" * 1_200_000, zip=is_compressed)
    Image.fromarray(values).save("image.png", pnginfo=info)
    assert (decode_image(Path("image.png").read_bytes()) == values).all()


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ([(24, 48)] * 50 + [(24, 47)], (24, 48)),
        ([(24, 48)] * 5 + [(500, 100)], (24, 48)),
        ([(100, 200), (200, 400), (400, 800)], (32, 64)),
        ([(30, 60), (60, 30)], (30, 30)),
    ],
)
def test_default_size_has_majority_aspect_ratio(sizes, expected):
    assert choose_default_size(np.array(sizes)) == expected


def test_version_1_keeps_its_square_size_and_extra_frames_are_reported(capsys):
    Path("images").mkdir()
    for index, width in enumerate((48, 48, 47)):
        frames = [Image.new("L", (width, 24), index + level) for level in (0, 100)]
        frames[0].save(f"images/{index}.tif", save_all=True, append_images=frames[1:])
    assert [read_images("images", version).shape[1:3] for version in (1, 2)] == [(24, 24), (24, 48)]
    assert "Only the first frame" in capsys.readouterr().err
