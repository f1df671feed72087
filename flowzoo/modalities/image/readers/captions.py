"""Captions from a `.txt` file per image, from `metadata.jsonl` or `metadata.csv`, or from label templates."""

import codecs
import json
import posixpath
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from flowzoo.codecs.text import normalize_text
from flowzoo.data.datasets import ArrayDataset
from flowzoo.data.file_names import normalize_file_name
from flowzoo.modalities.image.readers.files import METADATA_FILE_NAMES, ImageFiles
from flowzoo.utils.errors import FlowzooError, format_list

CAPTION_KEYS = ("text", "caption", "prompt", "captions")


class MissingCaptionsError(FlowzooError):
    """No image in the dataset has a caption."""


def read_text_file(files: ImageFiles, name: str) -> str:
    """Decode a file as Unicode or Windows-1252."""
    from bs4.dammit import UnicodeDammit

    if not (content := files.read_bytes(name)).removeprefix(codecs.BOM_UTF8):
        return ""
    decoded = UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"])
    text = (decoded.unicode_markup or "").rstrip("\0")
    # Non-Latin code pages decode as runs of accented letters in Windows-1252.
    if decoded.original_encoding == "windows-1252" and re.search("[^\0-\x7f]{4}", text):
        raise FlowzooError(f"The encoding of {files.path / name} cannot be detected. Save it as UTF-8.")
    return text


def parse_caption(cell: Any) -> str:
    """Return a string or integer as normalized text, and any other value, such as null or NaN, as ''."""
    return normalize_text(str(cell).rstrip("\0")) if type(cell) in (str, int) else ""


def fill_template(template: str, label: str) -> str:
    """Replace `{label}` in `template`. Underscores in the label become spaces."""
    return normalize_text(template.replace("{label}", label.replace("_", " ")))


def read_csv_records(files: ImageFiles, name: str) -> list[dict[Any, Any]]:
    """Read `metadata.csv` with the table reader."""
    from flowzoo.modalities.table.readers.files import read_table
    from flowzoo.modalities.table.readers.region import TableReadOptions

    with tempfile.TemporaryDirectory() as directory:  # The table reader needs a path, and this may be a zip member.
        (path := Path(directory, "metadata.csv")).write_bytes(files.read_bytes(name))
        try:
            return list(read_table(path, TableReadOptions(header=True, decimal=".")).frame.to_dict("records"))
        except FlowzooError as error:
            message = str(error).replace(str(path), str(files.path / name)).replace(", or set data.encoding", "")
            raise FlowzooError(message) from None


def read_json_records(files: ImageFiles, name: str) -> list[dict[Any, Any]]:
    """Read `metadata.jsonl`: one JSON object per line, or one JSON array of objects."""
    text = read_text_file(files, name)
    with suppress(ValueError, RecursionError):
        if text.lstrip().startswith("[") and all(isinstance(record, dict) for record in json.loads(text)):
            return list(json.loads(text))
    records = []
    for line_number, line in enumerate(re.split("\r\n?|\n", text), start=1):
        try:
            records += [dict(json.loads(line))] if line.strip() else []
        except (ValueError, TypeError, RecursionError) as error:
            raise FlowzooError(f"Line {line_number} of {files.path / name} is not one JSON object.") from error
    return records


def iterate_metadata_captions(files: ImageFiles, name: str) -> Iterator[tuple[str, list[str]]]:
    """Yield each record's image name, relative to the dataset root, and its captions."""
    for record in (read_csv_records if name.lower().endswith(".csv") else read_json_records)(files, name):
        fields = {str(key).strip().lower(): value for key, value in record.items()}
        caption_keys = [key for key in CAPTION_KEYS if key in fields]
        if "file_name" not in fields or len(caption_keys) > 1:
            raise FlowzooError(
                f"{files.path / name} needs the column file_name, and one of {format_list(CAPTION_KEYS[:3])}. "
                f"It has {format_list(record, 10)}."
            )
        captions = fields[caption_keys[0]] if caption_keys else None
        image_name = normalize_file_name(posixpath.join(posixpath.dirname(name), str(fields["file_name"]).strip()))
        yield image_name, [*filter(None, map(parse_caption, captions if isinstance(captions, list) else [captions]))]


def read_caption_files(files: ImageFiles) -> list[list[str]]:
    """Return each image's captions. Metadata files take precedence over `.txt` files."""
    metadata_captions: dict[str, list[str]] = {}
    for name in files.non_image_names:
        if posixpath.basename(name).lower() in METADATA_FILE_NAMES:
            for image_name, captions in iterate_metadata_captions(files, name):
                metadata_captions.setdefault(image_name, []).extend(captions)
    text_files = {
        normalize_file_name(name)[:-4]: name for name in files.non_image_names if name.lower().endswith(".txt")
    }

    def get_captions(image_name: str) -> list[str]:
        if metadata_captions.get(image_name):
            return list(dict.fromkeys(metadata_captions[image_name]))
        name = text_files.get(image_name) or text_files.get(posixpath.splitext(image_name)[0])
        return [*filter(None, [normalize_text(read_text_file(files, name))])] if name else []

    return [get_captions(normalize_file_name(name)) for name in files.names]


def build_template_captions(dataset: ArrayDataset, templates: Sequence[str]) -> list[list[str]]:
    """Return each image's captions: one per template, filled with its label."""
    placeholders = [placeholder for template in templates for placeholder in re.findall("{.*?}", template)]
    if unsupported := [placeholder for placeholder in placeholders if placeholder != "{label}"]:
        raise FlowzooError(f"data.captions contains {unsupported[0]}, but only {{label}} is supported.")
    if dataset.labels is None and placeholders:
        raise FlowzooError(
            "data.captions contains {label}, but the images have no labels. Use one subdirectory per label."
        )
    by_label = [[fill_template(template, name) for template in templates] for name in dataset.label_names or [""]]
    return [by_label[0]] * len(dataset) if dataset.labels is None else [by_label[label] for label in dataset.labels]


def add_captions(dataset: ArrayDataset, templates: Sequence[str] | None) -> ArrayDataset:
    """Add captions to an unsplit dataset. One error lists all images that have none."""
    if templates:
        caption_lists = build_template_captions(dataset, templates)
    else:
        caption_lists = read_caption_files(dataset.values) if isinstance(dataset.values, ImageFiles) else []
    if not any(caption_lists):
        raise MissingCaptionsError(
            "The images have no captions. Add a .txt file next to each image or a metadata.jsonl with the key text, "
            'or set a template: data.captions="a photo of a {label}".'
        )
    if uncaptioned := [dataset.get_item_name(row) for row, captions in enumerate(caption_lists) if not captions]:
        raise FlowzooError(
            f"These images have no caption, or an empty one: {format_list(uncaptioned, 10)}. Caption or remove them."
        )
    vectors = np.array([captions[row % len(captions)] for row, captions in enumerate(caption_lists)], object)
    return replace(dataset, captions=np.fromiter(caption_lists, object), vectors=vectors)
