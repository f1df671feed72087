"""The cache is disposable and bounded, and data files may change during a run."""

import gc
import hashlib
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, strategies
from PIL import Image

from flowzoo import FlowzooError
from flowzoo.data import array_files
from flowzoo.data.cached_arrays import get_or_compute_rows
from flowzoo.modalities.image import public_datasets as public
from flowzoo.modalities.image.readers import files as image_files
from flowzoo.modalities.image.readers.sets import open_images, resize_dataset
from flowzoo.utils.cache import get_or_create_cache_entry, iterate_entries, prune_cache
from flowzoo.utils.files import get_cache_directory, hash_values
from tests.support.runs import run_process

IMAGES = np.random.default_rng(0).integers(0, 256, (21, 16, 16, 3), np.uint8)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FLOWZOO_CACHE", str(tmp_path / "cache"))


def write_images(indices):
    Path("set").mkdir(exist_ok=True)
    for index in indices:
        Image.fromarray(IMAGES[index]).save(f"set/{index:02}.png")


def read_images(path="set"):
    return resize_dataset(open_images(Path(path)), None, "crop").values


def create_entry(key, byte_count=1000):
    name = f"features/{hash_values(key)}.safetensors"
    return get_or_create_cache_entry(name, lambda path: path.write_bytes(bytes(byte_count)), Path)


def flip_last_bit(content):
    return content[:-1] + bytes([content[-1] ^ 1]) if content else content


@pytest.mark.parametrize("corrupt_bytes", [flip_last_bit, lambda content: content[: len(content) // 2], None])
@pytest.mark.parametrize("path", ["set", "set.npz"])
def test_corrupt_or_missing_cache_files_are_rebuilt(path, corrupt_bytes):
    write_images(range(21))
    np.savez("set.npz", IMAGES)
    read_images(path)
    files = [file for file in get_cache_directory().rglob("*") if file.is_file()]
    assert len(files) >= 3
    for file in filter(Path.exists, files):
        file.write_bytes(corrupt_bytes(file.read_bytes())) if corrupt_bytes else file.unlink()
        assert np.array_equal(read_images(path), IMAGES), file


def test_cache_deletion_during_build_or_read_is_tolerated():
    attempts = []

    def build_entry(path):
        path.write_text("value")
        attempts.append(path)
        if len(attempts) == 1:
            shutil.rmtree(get_cache_directory())

    assert get_or_create_cache_entry("features/a", build_entry, Path.read_text) == "value" and len(attempts) == 2
    write_images(range(21))
    values = read_images()
    shutil.rmtree(get_cache_directory())
    assert np.array_equal(values, IMAGES)


def test_adding_an_image_decodes_and_stores_only_that_image(monkeypatch):
    write_images([*range(7), *range(8, 21)])
    read_images()
    decoded, decode = [], image_files.decode_image
    monkeypatch.setattr(
        image_files, "decode_image", lambda *args, **options: decoded.append(1) or decode(*args, **options)
    )
    before = sum(entry.byte_count for entry in iterate_entries())
    write_images([7])
    assert np.array_equal(read_images(), IMAGES) and len(decoded) == 1
    assert sum(entry.byte_count for entry in iterate_entries()) - before < 2 * IMAGES[0].nbytes


@given(strategies.lists(strategies.lists(strategies.integers(0, 20), min_size=1), min_size=1, max_size=3))
def test_cached_rows_equal_computed_rows_after_any_edits(versions):
    for rows in map(np.array, versions):
        digests = [hashlib.sha256(bytes([row])).digest() for row in rows]
        values = get_or_compute_rows("latents", versions, digests, lambda new, rows=rows: iter([IMAGES[rows[new]]]))
        assert values.shape == IMAGES[rows].shape
        for indices in (0, slice(None, None, 2), [len(rows) - 1, 0], np.arange(0)):
            assert np.array_equal(values[indices], IMAGES[rows][indices])


def test_changed_archive_replaces_its_cache_entry():
    for count in (19, 20, 21):
        np.savez("set.npz", IMAGES[:count])
        assert len(read_images("set.npz")) == count
    assert len(list(get_cache_directory().glob("arrays/*.npy"))) == 1


@pytest.mark.parametrize("max_in_memory_bytes", [0, 2**28])
def test_replacing_an_array_file_does_not_change_loaded_values(monkeypatch, max_in_memory_bytes):
    monkeypatch.setattr(array_files, "MAX_IN_MEMORY_BYTES", max_in_memory_bytes)
    np.save("set.npy", IMAGES)
    values = array_files.read_arrays(Path("set.npy")).values
    np.save("set.npy", np.zeros_like(IMAGES))
    assert np.array_equal(values, IMAGES)
    os.truncate("set.npy", 0)
    assert np.array_equal(values, IMAGES)


def test_image_modified_after_hashing_raises_with_its_name():
    write_images(range(3))
    examples = open_images(Path("set"))
    shutil.copyfile("set/00.png", "set/01.png")
    with pytest.raises(FlowzooError, match=r"01\.png changed"):
        examples.get_examples(slice(3))


def test_least_recently_used_entry_is_evicted(monkeypatch):
    monkeypatch.setenv("FLOWZOO_CACHE_GB", "0.0000025")
    first, second = create_entry(1), create_entry(2)
    for path in (first, second):
        os.utime(f"{path}.crc32", (0, 0))
    create_entry(1)
    third = create_entry(3)
    assert {entry.path for entry in iterate_entries()} == {first, third}


@pytest.mark.skipif(os.name == "nt", reason="flock")
def test_mapped_entry_is_not_evicted():
    write_images(range(3))
    values = read_images()[1:]
    prune_cache(0)
    assert len(list(iterate_entries())) == 1
    del values
    gc.collect()
    prune_cache(0)
    assert not list(iterate_entries())


def test_prune_keeps_unrelated_files_and_run_data(cli):
    create_entry(1)
    preserved_names = [
        f"arrays/{hash_values(1)}.npz",
        f"tables/{hash_values(1)}.feather",
        "images/cat.png",
        "arrays/mine.npy",
        "notes.txt",
    ]
    for name in preserved_names:
        (get_cache_directory() / name).parent.mkdir(exist_ok=True)
        (get_cache_directory() / name).write_text("x")
    assert json.loads(cli("cache", "info", "--json")[1])["kinds"]["features"] == {"entries": 1, "bytes": 1000}
    imports = run_process("-X", "importtime", "-m", "flowzoo", "cache", "prune").stderr
    assert "torch" not in imports and "numpy" not in imports
    assert {path for path in get_cache_directory().rglob("*") if path.is_file()} == {
        get_cache_directory() / name for name in preserved_names
    }


def test_corrupt_download_is_extracted_again_from_its_archive(monkeypatch):
    downloads = []

    def download_mock_dataset(root, download):
        root.mkdir(exist_ok=True)
        if not (root / "images.gz").exists():
            downloads.append((root / "images.gz").write_text("pixels"))
        shutil.copyfile(root / "images.gz", root / "images")

    monkeypatch.setattr("torchvision.datasets.MNIST", download_mock_dataset)
    (public.download_dataset("MNIST") / "images").write_text("pix")
    assert (public.download_dataset("MNIST") / "images").read_text() == "pixels" and len(downloads) == 1
