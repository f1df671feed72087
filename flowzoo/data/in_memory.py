"""Writes in-memory data to files named by their hash, so that readers and resumed runs need only a path."""

import atexit
import os
import re
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from flowzoo.data.npy import write_npy
from flowzoo.data.size_limits import check_example_size
from flowzoo.utils.cache import KEY_PATTERN
from flowzoo.utils.errors import FlowzooError, summarize_exception
from flowzoo.utils.files import (
    get_cache_directory,
    hash_file,
    remove_stale_partials,
    reserve_partial,
    translate_write_errors,
)
from flowzoo.utils.progress import track_progress


class Serializer(NamedTuple):
    """A file format for in-memory data. `write(data, path)` must give equal files for equal data."""

    write: Callable[[Any, Path], object]
    suffix: str


def to_numpy(value: Any) -> np.ndarray:
    """Convert a tensor or an array-like to an array. Python objects are converted to text."""
    import torch

    if isinstance(value, torch.Tensor):
        value = value.detach().to("cpu", torch.float32 if value.dtype == torch.bfloat16 else value.dtype)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise FlowzooError(
            f"A list must contain examples of one shape. Pass (examples, labels) as a tuple. "
            f"NumPy reports: {summarize_exception(error)}"
        ) from error
    return array.astype(str) if array.dtype == object else array


def iterate_dataset_values(dataset: Any, annotations: list[list[np.ndarray]]) -> Iterator[np.ndarray]:
    """Yield the first element of each item as one row, and append its other elements to `annotations`."""
    shape = None
    for index in track_progress(range(len(dataset)), len(dataset), "Reading the Dataset"):
        item = dataset[index]
        if isinstance(item, dict):
            raise FlowzooError(
                f"A Dataset's items must be x or a tuple (x, label or condition), not a dict of {list(item)}."
            )
        value, *item_annotations = map(to_numpy, item if isinstance(item, tuple | list) else (item,))
        if shape is None:
            shape, dtype = value.shape, value.dtype
            check_example_size(shape, "the Dataset")
        if value.shape != shape or not np.can_cast(value.dtype, dtype, "same_kind"):
            raise FlowzooError(f"Item {index} is {value.dtype} {value.shape}, but item 0 is {dtype} {shape}.")
        annotations.append(item_annotations)
        yield value.astype(dtype)[None]


def write_arrays(data: Any, path: Path) -> None:
    """Save an array, a tuple of arrays or a Dataset as an `.npz`."""
    if not (hasattr(data, "__len__") and hasattr(data, "__getitem__") and len(data)):
        raise FlowzooError(
            f"The data must be a path, or an array or sized Dataset that is not empty, got {type(data).__name__}."
        )
    if isinstance(data, tuple):
        data = tuple(array for array in data if array is not None)
    elif hasattr(data, "__array__") or (isinstance(data, list) and not isinstance(data[0], tuple)):
        data = (data,)
    with zipfile.ZipFile(path, "w") as archive:

        def write_member(index: int, chunks: Iterable[np.ndarray], row_count: int) -> None:
            # A default ZipInfo has a fixed timestamp, so equal data gives an identical file.
            with archive.open(zipfile.ZipInfo(f"arr_{index}.npy"), "w", force_zip64=True) as file:
                write_npy(file, chunks, row_count)

        if isinstance(data, tuple):
            arrays = dict(enumerate(map(to_numpy, data)))
        else:
            annotations: list[list[np.ndarray]] = []
            write_member(0, iterate_dataset_values(data, annotations), len(data))
            arrays = dict(enumerate(map(np.stack, zip(*annotations, strict=True)), start=1))
        for index, array in arrays.items():
            check_example_size(array.shape[1:], "the array")
            write_member(index, np.array_split(array, array.nbytes // 2**26 + 1), len(array))


ARRAY_SERIALIZER = Serializer(write_arrays, ".npz")


def get_data_directory() -> Path:
    """Return the directory of persisted training data: outside the disposable cache and the shareable run."""
    default = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "flowzoo"
    return Path(os.environ.get("FLOWZOO_DATA") or default).expanduser().resolve()


@cache
def get_temporary_directory() -> Path:
    """Return a user-only directory that is removed when this process exits."""
    directory = Path(tempfile.mkdtemp(prefix="flowzoo-"))
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return directory


def write_by_digest(data: Any, directory: Path, serializer: Serializer = ARRAY_SERIALIZER) -> Path:
    """Write `data` to a user-only file in `directory` that is named by its SHA-256."""
    with translate_write_errors(directory):
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        remove_stale_partials(directory, "data")
        with reserve_partial(directory, "data") as partial:
            partial.touch(0o600)
            serializer.write(data, partial)
            return partial.replace(directory / f"{hash_file(partial)}{serializer.suffix}")


def locate_persisted_data(path: Path) -> Path:
    """Return the persisted copy of a file that is named by its SHA-256. Any other `path` is returned unchanged.

    Earlier versions persisted data in the cache. Such a file is copied, so that the cache can be deleted.
    """
    if not re.fullmatch(rf"{KEY_PATTERN}\.\w+", path.name):
        return path
    persisted_path = get_data_directory() / path.name
    if not persisted_path.exists() and path.parent.parent.resolve() == get_cache_directory().resolve():
        with suppress(OSError, FlowzooError):  # The cached file is missing, or remains the only copy.
            write_by_digest(path, persisted_path.parent, Serializer(shutil.copyfile, path.suffix))
    return persisted_path if persisted_path.is_file() else path


def materialize_to_path(data: Any, serializer: Serializer = ARRAY_SERIALIZER) -> Path:
    """Return the path of `data`. In-memory data is written to a file that is removed when this process exits."""
    if isinstance(data, str | Path):
        return Path(data).expanduser()
    # A model identifies its training data by the persisted path.
    return locate_persisted_data(write_by_digest(data, get_temporary_directory(), serializer))


def is_dataframe(data: Any) -> bool:
    """Detect a DataFrame without importing pandas."""
    return hasattr(data, "columns") and hasattr(data, "iloc")
