"""Reads `.npz` and `.npy` files. Values come from a snapshot, so replacing the file later has no effect."""

import math
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from flowzoo.data.cached_arrays import map_array
from flowzoo.data.datasets import ArrayDataset, get_chunk_size
from flowzoo.data.size_limits import check_decompressed_size, check_example_size
from flowzoo.utils.cache import get_or_create_cache_entry, supersede_entry
from flowzoo.utils.errors import FlowzooError, format_list
from flowzoo.utils.files import get_cache_directory, hash_file
from flowzoo.utils.logs import logger

ARRAY_SUFFIXES = (".npz", ".npy")
MAX_IN_MEMORY_BYTES = 2**28  # A larger .npy is copied to the cache and memory-mapped.
VALUE_NAMES = ("arr_0", "x", "images", "values")
ANNOTATION_NAMES = ("arr_1", "arr_2", "y", "label", "labels", "condition", "conditions")
STATISTICS_NAMES = ("mu", "sigma", "mu_s", "sigma_s")  # Reference batches store these next to their images.


@contextmanager
def open_array_file(path: Path) -> Iterator[Any]:
    """Yield the memory-mapped array of an `.npy`, or the archive of an `.npz`."""
    try:
        content = np.load(path, mmap_mode="r")
        with nullcontext(content) if isinstance(content, np.ndarray) else content as archive:
            yield archive
    except (ValueError, KeyError, EOFError, OverflowError, zipfile.BadZipFile, zlib.error) as error:
        raise FlowzooError(
            f"{path} is damaged, or contains Python objects instead of plain arrays. Save text with .astype(str)."
        ) from error


def select_members(archive: Any, path: Path) -> tuple[str, list[str]]:
    """Return the names of the value array and the annotation arrays, after checking their declared sizes."""
    candidates = archive.files if len(archive.files) == 1 else VALUE_NAMES
    if (value_name := next((name for name in candidates if name in archive), None)) is None:
        raise FlowzooError(f"{path} contains {format_list(archive.files)}, but no arr_0 with the examples.")
    annotation_names = [name for name in ANNOTATION_NAMES if name in archive and name != value_name]
    check_member_sizes(path, archive.zip, [value_name], in_memory=False)
    check_member_sizes(path, archive.zip, annotation_names, in_memory=True)
    return value_name, annotation_names


def read_arrays(path: Path) -> ArrayDataset:
    """Read examples of any dtype, with their integer or text labels and continuous conditions."""
    if not path.is_file():
        raise FlowzooError(f"{path} is not a file. Expected an .npz or .npy file.")
    if path.suffix.lower() not in ARRAY_SUFFIXES:
        raise FlowzooError(f"{path} is not an .npz or .npy file. Save the arrays with numpy.savez.")
    version = get_file_version(path)
    key, annotations = hash_file(path), {}
    with open_array_file(path) as archive:
        if isinstance(archive, np.ndarray):
            check_example_size(archive.shape[1:], path)
            values = load_npy_snapshot(path, key, version)
        else:
            value_name, annotation_names = select_members(archive, path)
            check_example_size(read_member_header(archive.zip, value_name)[0][1:], path)
            annotations = {name: read_member(archive, name) for name in annotation_names}
            if unused_names := sorted(set(archive.files) - {value_name, *annotations, *STATISTICS_NAMES}):
                logger.info(
                    f"Skipping {format_list(unused_names)} in {path}: "
                    f"only 'labels' and 'conditions' are read with {value_name}."
                )
            values = copy_to_cache(lambda: archive.zip.open(f"{value_name}.npy"), key, path, version)
    require_unchanged(path, version)
    if values.ndim == 0 or values.size == 0:
        raise FlowzooError(f"{path} contains no examples: its array has shape {values.shape}.")
    return ArrayDataset.from_arrays(np.asarray(values), key, *classify_annotations(annotations, values, path))


def check_member_sizes(path: Path, archive: zipfile.ZipFile, names: Sequence[str], *, in_memory: bool) -> None:
    """Check the total decompressed size of the arrays `names`."""
    members = (member for member in archive.infolist() if member.filename.removesuffix(".npy") in names)
    remedy = "If that size is correct, save the file uncompressed with numpy.savez."
    check_decompressed_size(path, sum(member.file_size for member in members), remedy, in_memory=in_memory)


def read_member_header(archive: zipfile.ZipFile, name: str) -> tuple[tuple[int, ...], np.dtype]:
    """Return the shape and dtype of the array `name`."""
    with archive.open(f"{name}.npy") as file:
        is_first_version = npy.read_magic(file) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0)(file)
    return shape, dtype


def read_values_header(path: Path) -> tuple[tuple[int, ...], np.dtype]:
    """Return the shape and dtype of the value array without reading it."""
    with open_array_file(path) as archive:
        if isinstance(archive, np.ndarray):
            return archive.shape, archive.dtype
        return read_member_header(archive.zip, select_members(archive, path)[0])


def read_member(archive: Any, name: str) -> np.ndarray:
    """Read the array `name`. Its header is checked first, because NumPy allocates the declared size."""
    shape, dtype = read_member_header(archive.zip, name)
    if math.prod(shape) * dtype.itemsize > archive.zip.getinfo(f"{name}.npy").file_size:
        raise EOFError(f"{name} is shorter than its declared shape {shape}")
    return archive[name]


def get_file_version(path: Path) -> tuple[int, ...]:
    """Return the inode, size and modification time."""
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def require_unchanged(path: Path, version: tuple[int, ...]) -> None:
    """Raise `FlowzooError` if the file no longer has `version`."""
    if get_file_version(path) != version:
        raise FlowzooError(f"{path} changed while it was being read. Run the command again once it is complete.")


def copy_to_cache(open_source: Callable[[], IO[bytes]], key: str, path: Path, version: tuple[int, ...]) -> np.ndarray:
    """Memory-map a copy of an `.npy` stream from `path`, whose content at `version` has the hash `key`."""

    def copy_stream(target: Path) -> None:
        with open_source() as source, target.open("wb") as file:
            shutil.copyfileobj(source, file, 2**20)
        require_unchanged(path, version)

    supersede_entry(name := f"arrays/{key}.npy", path)
    return get_or_create_cache_entry(name, copy_stream, map_array)


def load_npy_snapshot(path: Path, key: str, version: tuple[int, ...]) -> np.ndarray:
    """Copy an `.npy` to memory or the cache. Mapping the original would expose later writes, and SIGBUS."""
    if (byte_count := path.stat().st_size) <= MAX_IN_MEMORY_BYTES:
        return np.load(path)
    entry = get_cache_directory() / "arrays" / f"{key}.npy"
    free_bytes = shutil.disk_usage(next(parent for parent in entry.parents if parent.exists())).free
    if byte_count > free_bytes and not entry.exists():
        raise FlowzooError(
            f"{path} ({byte_count / 1e9:,.1f} GB) is read from a copy in {get_cache_directory()}, which has "
            f"{free_bytes / 1e9:,.1f} GB free. Set FLOWZOO_CACHE to a directory on a larger disk."
        )
    return copy_to_cache(lambda: path.open("rb"), key, path, version)


def classify_annotations(
    annotations: dict[str, np.ndarray], values: np.ndarray, path: Path
) -> tuple[np.ndarray | None, np.ndarray | None]:
    """Return the labels and the continuous conditions, identified by array name or else by dtype and shape."""
    arrays_by_role: dict[str, np.ndarray] = {}
    example_count = len(values)
    for name, array in annotations.items():
        if array.shape[:1] != (example_count,):
            raise FlowzooError(f"{path}: {name} has shape {array.shape}, but there are {example_count:,} examples.")
        is_float, is_scalar = array.dtype.kind == "f", array.size == example_count
        is_integral = not is_float or bool((array == array.round()).all() and np.isfinite(array).all())
        # Image classes are often stored as 0.0, 1.0.
        is_discrete = not is_float or (is_integral and values.dtype == np.uint8)
        is_label = name.startswith("label") or (not name.startswith("condition") and is_discrete and is_scalar)
        role = "labels" if is_label else "conditions"
        if role in arrays_by_role:
            raise FlowzooError(f"{path} contains two arrays of {role}: {name} is the second. Remove one.")
        if is_label and not (is_scalar and is_integral):
            raise FlowzooError(
                f"{path}: {name} must contain one integer or string per example, got {array.dtype} {array.shape}."
            )
        if is_label:
            array = np.char.decode(array, "utf-8", "backslashreplace") if array.dtype.kind == "S" else array
            arrays_by_role[role] = array.reshape(example_count).astype(int if is_float else array.dtype)
        elif array.dtype.kind not in "fiub" or not np.isfinite(array).all():
            raise FlowzooError(f"{path}: the conditions in {name} ({array.dtype}) must be finite numbers.")
        else:
            arrays_by_role[role] = array[:, None] if array.ndim == 1 else array
    return arrays_by_role.get("labels"), arrays_by_role.get("conditions")


def read_tensors(path: Path) -> ArrayDataset:
    """Read examples that consist of finite real numbers. Scalar examples get the shape (1,)."""
    dataset = read_arrays(path)
    values = np.asarray(dataset.values)
    if values.dtype.kind not in "fiub":
        raise FlowzooError(f"{path} must contain real numbers, got dtype {values.dtype}.")
    dataset = replace(dataset, values=values[:, None] if values.ndim == 1 else values)
    rows_per_chunk = get_chunk_size(dataset)
    for chunk_index, chunk in enumerate(dataset.iterate_chunks(rows_per_chunk)):
        is_finite = np.isfinite(chunk).reshape(len(chunk), -1).all(1)
        if not is_finite.all():
            row = chunk_index * rows_per_chunk + is_finite.argmin()
            raise FlowzooError(f"Example {row} of {path} contains a non-finite value (NaN or infinity).")
    return dataset
