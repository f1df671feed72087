"""Variants of `metadata.jsonl`."""

from pathlib import Path

import pytest
from PIL import Image

from flowzoo.modalities.image.readers.captions import read_caption_files
from flowzoo.modalities.image.readers.files import ImageFiles


@pytest.mark.parametrize("template", ["{}\r{}\r", "[\n{},\n{}\n]"])
def test_metadata_is_read_with_carriage_returns_or_as_json_array(template):
    for name in "ab":
        Image.new("L", (2, 2)).save(f"{name}.png")
    rows = ('{"file_name": "a.png", "text": "a cat"}', '{"file_name": "b.png", "text": "a dog\\u0000"}')
    Path("metadata.jsonl").write_bytes(template.format(*rows).encode())
    assert read_caption_files(ImageFiles(Path(), captions=True)) == [["a cat"], ["a dog"]]
