"""Cached arrays. Rows are content-addressed and stored in segments, so a changed dataset computes only new rows."""

import hashlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import numpy as np

from flowzoo.data.datasets import RowSource
from flowzoo.data.npy import write_npy
from flowzoo.utils.cache import get_or_create_cache_entry, read_cache_entry, try_lock
from flowzoo.utils.files import get_cache_directory, hash_values

DIGEST_BYTES, DIGESTS_FILE = 32, "digests.bin"
MAX_SEGMENTS = 32
MIN_USED_FRACTION = 1 / 16  # Below this, recomputing the rows costs less than verifying the entire segment.


def map_array(path: Path) -> np.ndarray:
    """Memory-map an `.npy`. A shared lock prevents its eviction while it is mapped."""
    file = path.open("rb")
    try_lock(file, exclusive=False)
    array = np.load(path, mmap_mode="r")
    weakref.finalize(array.base, file.close)
    return np.asarray(array)


class SegmentedArray:
    """A read-only array whose row i is `segments[segment_indices[i]][offsets[i]]`."""

    def __init__(self, segments: Sequence[np.ndarray], segment_indices: np.ndarray, offsets: np.ndarray) -> None:
        self.segments, self.segment_indices, self.offsets = segments, segment_indices, offsets
        self.shape, self.dtype = (len(offsets), *segments[0].shape[1:]), segments[0].dtype

    def __len__(self) -> int:
        return len(self.offsets)

    def __getitem__(self, indices: Any) -> np.ndarray:
        segment_indices, offsets = self.segment_indices[indices], self.offsets[indices]
        if offsets.ndim == 0:
            return self.segments[int(segment_indices)][offsets]
        rows = np.empty((*offsets.shape, *self.shape[1:]), self.dtype)
        for index in np.unique(segment_indices):
            mask = segment_indices == index
            rows[mask] = self.segments[index][offsets[mask]]
        return rows

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)


def hash_rows(chunks: Iterable[np.ndarray]) -> list[bytes]:
    """Return the SHA-256 of each row."""
    return [hashlib.sha256(row.tobytes()).digest() for chunk in chunks for row in chunk]


def read_digests(directory: Path) -> list[bytes]:
    """Return the input hash of each row of the segment in `directory`."""
    content = (directory / DIGESTS_FILE).read_bytes()
    return [content[start : start + DIGEST_BYTES] for start in range(0, len(content), DIGEST_BYTES)]


def find_segments(kind: str, prefix: str, digests: set[bytes]) -> list[str]:
    """Return the names of the segments that contain any of `digests`, by descending match count."""
    candidates = []
    for directory in (get_cache_directory() / kind).glob(prefix + "?" * (64 - len(prefix))):
        with suppress(OSError):
            stored_digests = read_digests(directory)
            if (count := len(digests.intersection(stored_digests))) > MIN_USED_FRACTION * len(stored_digests):
                candidates.append((-count, len(stored_digests), f"{kind}/{directory.name}"))
    return [name for *_, name in sorted(candidates)[:MAX_SEGMENTS]]


def get_or_compute_rows(
    kind: str, settings: object, digests: Sequence[bytes], compute_rows: Callable[[list[int]], Iterator[np.ndarray]]
) -> np.ndarray:
    """Return an array with a row for each of `digests`, the SHA-256 of that row's input.

    `compute_rows(indices)` yields, in chunks, the rows that are not in the cache.
    `settings` contains every other input that the rows depend on.
    """
    prefix, missing = hash_values(settings)[:32], set(digests)
    segments: list[np.ndarray] = []
    locations: dict[bytes, tuple[int, int]] = {}

    def load_segment(directory: Path) -> tuple[list[bytes], np.ndarray]:
        return read_digests(directory), map_array(directory / f"{kind}.npy")

    def add_segment(stored_digests: list[bytes], array: np.ndarray) -> None:
        locations.update({key: (len(segments), offset) for offset, key in enumerate(stored_digests) if key in missing})
        missing.difference_update(stored_digests)
        segments.append(array)

    def build_segment(directory: Path) -> None:
        directory.mkdir()
        with (directory / f"{kind}.npy").open("wb") as file:
            write_npy(file, compute_rows(indices), len(indices))
        (directory / DIGESTS_FILE).write_bytes(new_digests)

    for name in find_segments(kind, prefix, missing):
        if missing and (segment := read_cache_entry(name, load_segment)):
            if segment[0] == list(digests):
                return segment[1]
            add_segment(*segment)
    if indices := [index for index, key in enumerate(digests) if key in missing]:
        new_digests = b"".join(digests[index] for index in indices)
        name = f"{kind}/{prefix}{hashlib.sha256(new_digests).hexdigest()[:32]}"
        add_segment(*get_or_create_cache_entry(name, build_segment, load_segment))
        if len(indices) == len(digests):
            return segments[-1]
    rows: RowSource = SegmentedArray(segments, *np.array([locations[key] for key in digests]).T)
    return cast(np.ndarray, rows)
