import csv
import json
import shutil
import tempfile
import unicodedata
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from flowzoo import FlowzooError
from flowzoo.modalities.image.readers.captions import add_captions
from flowzoo.modalities.image.readers.sets import open_images

CAPTIONS = {"a.png": "A café, at night", "b.v2.png": '=1+1 "quoted"', "c.png": "NA"}


def write_images(directory, names=CAPTIONS):
    for name in names:
        (path := Path(directory, name)).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4)).save(path)
    return Path(directory)


def read_captions(path, templates=None):
    dataset = add_captions(open_images(Path(path), labels=None, captions=True), templates)
    return {Path(name).name: captions for name, captions in zip(dataset.names, dataset.captions, strict=True)}


def write_captions(directory, file_format, captions):
    if file_format == "jsonl":
        lines = (json.dumps({"file_name": name, "text": text}, ensure_ascii=False) for name, text in captions.items())
        (directory / "metadata.jsonl").write_text("\r\n".join(lines) + "\n\n", "utf-8-sig")
    elif file_format in ",;":
        with (directory / "metadata.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, delimiter=file_format).writerows([("file_name", "Caption"), *captions.items()])
    else:
        for name, text in captions.items():
            (directory / name).with_suffix(".txt").write_text(text + "\r\n", file_format)


@pytest.mark.parametrize("file_format", ["utf-8", "utf-8-sig", "utf-16", "cp1252", "jsonl", ",", ";"])
def test_all_formats_give_equal_captions_in_directory_and_zip(file_format, capsys):
    write_captions(write_images("set/train"), file_format, CAPTIONS)
    expected = {name: [text] for name, text in CAPTIONS.items()}
    assert read_captions("set") == read_captions(shutil.make_archive("set", "zip", "set")) == expected
    assert "Skipping" not in capsys.readouterr().err


@given(
    st.text(st.characters(categories=["L", "N", "P", "S", "Zs"]), min_size=1).filter(str.strip),
    st.sampled_from(["utf-8", "jsonl", ","]),
)
def test_arbitrary_unicode_caption_round_trips(text, file_format):
    with tempfile.TemporaryDirectory() as directory:
        write_captions(write_images(directory), file_format, CAPTIONS | {"a.png": text})
        assert read_captions(directory)["a.png"] == [unicodedata.normalize("NFC", " ".join(text.split()))]


def test_multiple_captions_per_image_and_label_templates():
    directory = write_images("set", ["hot_dog/a.png", "cat/b.png"])
    rows = [("hot_dog\\a.png", ["one", "two"]), ("./cat/b.png", "three"), ("cat/b.png", "four")]
    (directory / "metadata.jsonl").write_text(
        "\n".join(json.dumps({"file_name": name, "text": text}) for name, text in rows)
    )
    assert read_captions(directory) == {"a.png": ["one", "two"], "b.png": ["three", "four"]}
    assert read_captions(directory, ["a {label}", "food"])["a.png"] == ["a hot dog", "food"]
    with pytest.raises(FlowzooError, match=r"only \{label\}"):
        read_captions(directory, ["a {class}"])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "only one", r"no caption, or an empty one: b\.v2\.png, c\.png"),
        ("metadata.jsonl", '{"file_name": "a.png", "text": "x"}\n{"file_name": "c.png", "text": NaN}', "c.png"),
        ("a.txt", "красная птица", "Save it as UTF-8"),
        ("notes.md", "", "have no captions"),
        ("metadata.jsonl", '{"file_name": "a.png", "text": "x"}\n{broken', "Line 2 of"),
        ("metadata.csv", "image,text\na.png,x", "needs the column file_name"),
        ("metadata.csv", "file_name,text,caption\na.png,x,y", "one of text, caption"),
    ],
)
def test_missing_or_ambiguous_captions_are_rejected(name, content, message):
    (write_images("set") / name).write_text(content, "cp1251")
    with pytest.raises(FlowzooError, match=message):
        read_captions("set")
