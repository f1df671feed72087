"""The cache: entries that are verified before use, rebuilt if corrupt or missing, and evicted above a size limit."""

import json
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TypeVar

from flowzoo.utils.errors import FlowzooError
from flowzoo.utils.files import (
    get_cache_directory,
    hash_values,
    remove_path,
    remove_stale_partials,
    translate_write_errors,
    write_atomically,
    write_text,
)

Value = TypeVar("Value")
DEFAULT_LIMIT_GB, MAX_BUILD_ATTEMPTS = 20, 5
KEY_PATTERN = "[0-9a-f]{64}"
# Only matching names are cache entries: FLOWZOO_CACHE may also contain unrelated files.
ENTRY_PATTERNS = {
    "arrays": rf"{KEY_PATTERN}\.(npy|npz|json)",
    "captions": rf"{KEY_PATTERN}(\.npy)?",
    "downloads": "MNIST|FashionMNIST|CIFAR10|CelebA",
    "features": rf"{KEY_PATTERN}\.safetensors",
    "images": rf"{KEY_PATTERN}(\.json)?",
    "latents": rf"{KEY_PATTERN}(\.npy)?",
    "lexicon": rf"{KEY_PATTERN}\.json",
    "tables": rf"{KEY_PATTERN}\.feather",
}
SIDECAR_SUFFIXES = (".crc32", ".lock")


@dataclass(frozen=True)
class CacheEntry:
    """A cached file or directory. `last_used` is a Unix timestamp."""

    path: Path
    byte_count: int
    last_used: float

    @property
    def kind(self) -> str:
        return self.path.parent.name

    @property
    def is_rebuildable(self) -> bool:
        """False for data that earlier versions stored here for `train(data=...)`. It may be the only copy."""
        return self.path.suffix not in (".npz", ".feather")


def get_size_limit() -> int:
    """Return FLOWZOO_CACHE_GB in bytes."""
    text = os.environ.get("FLOWZOO_CACHE_GB", "").strip() or str(DEFAULT_LIMIT_GB)
    if not re.fullmatch(r"(\d+\.?\d*|\.\d+)(e-?\d)?", text):
        raise FlowzooError(f"FLOWZOO_CACHE_GB must be a number of gigabytes, such as 50, got {text!r}.")
    return round(float(text) * 1e9)


def list_files(path: Path) -> list[Path]:
    """Return the sorted files under the directory `path`, or the file `path` itself."""
    return sorted(file for file in path.rglob("*") if file.is_file()) if path.is_dir() else [path]


def compute_checksum(path: Path) -> str:
    """Return the CRC of an entry's names and contents, and its size in bytes."""
    checksum = byte_count = 0
    for file in list_files(path):
        byte_count += (size := file.stat().st_size)
        checksum = zlib.crc32(os.fsencode(f"{file.relative_to(path)}:{size}"), checksum)
        with file.open("rb") as stream:
            while block := stream.read(2**20):
                checksum = zlib.crc32(block, checksum)
    return f"{checksum:08x} {byte_count}"


def is_intact(path: Path) -> bool:
    """Return whether an entry matches its stored checksum."""
    try:
        return Path(f"{path}.crc32").read_bytes() == compute_checksum(path).encode()
    except OSError:
        return False


def read_cache_entry(name: str, load: Callable[[Path], Value]) -> Value | None:
    """Return `load(path)` of the entry `name`, or None if it is missing or corrupt."""
    path = get_cache_directory() / name
    if not is_intact(path):
        return None
    with suppress(OSError):  # A cache may be read-only.
        os.utime(f"{path}.crc32")
    try:
        return load(path)
    except Exception:
        if is_intact(path):
            raise
        return None  # It was deleted after the check.


def get_or_create_cache_entry(name: str, build: Callable[[Path], object], load: Callable[[Path], Value]) -> Value:
    """Return `load(path)` of the entry `name`. If it is missing or corrupt, one process calls `build(path)` first.

    The entry may be deleted at any time, so `load` must read or memory-map what it needs.
    """
    from filelock import FileLock

    if (value := read_cache_entry(name, load)) is not None:
        return value
    path, size_limit = get_cache_directory() / name, get_size_limit()
    for _ in range(MAX_BUILD_ATTEMPTS):
        partial = None
        try:
            with translate_write_errors(path):
                path.parent.mkdir(parents=True, exist_ok=True)
            with translate_write_errors(path), FileLock(f"{path}.lock"):
                if not is_intact(path):
                    with write_atomically(path) as partial:
                        build(partial)
                        remove_entry(path, (".crc32",))
                        write_text(Path(f"{path}.crc32"), compute_checksum(partial))
                value = read_cache_entry(name, load)
        except Exception as error:
            is_cache_file = isinstance(error, FileNotFoundError) and str(path.parent) in str(error)
            if not (is_cache_file or (partial and not path.parent.exists())):  # Retry if the cache was deleted.
                raise
        if value is not None:
            prune_cache(size_limit, keep=lambda entry: entry.path == path or entry.kind == "downloads")
            return value
    raise FlowzooError(
        f"{path} was deleted or corrupted after each of {MAX_BUILD_ATTEMPTS} builds. "
        "Set FLOWZOO_CACHE to another directory."
    )


def try_lock(file: IO[bytes], exclusive: bool) -> bool:
    """Return False if another open file holds a conflicting lock. Windows needs no lock for mapped files."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
    return True


def is_mapped(path: Path) -> bool:
    """Return whether a process maps an array of this entry. On NFS, its removal would cause a SIGBUS there."""
    for array_path in [path] if path.is_file() else path.glob("*.npy"):
        with array_path.open("r+b") as file:
            if not try_lock(file, exclusive=True):
                return True
    return False


def remove_entry(path: Path, sidecar_suffixes: tuple[str, ...] = SIDECAR_SUFFIXES) -> None:
    """Remove an entry and its sidecar files."""
    for suffix in ("", *sidecar_suffixes):
        remove_path(Path(f"{path}{suffix}"))


def supersede_entry(name: str, source: Path) -> None:
    """Record that the entry `name` is the copy of `source`, and remove the copy of its previous content."""
    path = get_cache_directory() / name
    pointer = path.with_name(f"{hash_values(str(source.resolve()))}.json")
    with suppress(OSError, ValueError):
        previous_name = json.loads(pointer.read_bytes())
        if previous_name == path.name:
            return
        if re.fullmatch(rf"{KEY_PATTERN}\.npy", str(previous_name)) and not is_mapped(path.with_name(previous_name)):
            remove_entry(path.with_name(previous_name))
    with suppress(OSError, FlowzooError):  # A cache may be read-only.
        write_text(pointer, json.dumps(path.name))


def measure_entry(path: Path) -> int:
    """Return the size of an entry in bytes."""
    with suppress(OSError, ValueError, IndexError):  # A download can have 200,000 files.
        return int(Path(f"{path}.crc32").read_bytes().split()[1])
    return sum(file.stat().st_size for file in list_files(path))


def iterate_entries() -> Iterator[CacheEntry]:
    """Yield all cache entries."""
    for kind, pattern in ENTRY_PATTERNS.items():
        for path in (get_cache_directory() / kind).glob("*"):
            if re.fullmatch(pattern, path.name):
                with suppress(OSError):  # Another process removed it.
                    checksum_path = Path(f"{path}.crc32")
                    last_used = (checksum_path if checksum_path.exists() else path).stat().st_mtime
                    yield CacheEntry(path, measure_entry(path), last_used)


def summarize_cache() -> dict[str, Any]:
    """Return the cache's directory, size and size limit, and the entry count and size of each kind."""
    kinds: dict[str, dict[str, int]] = {}
    for entry in iterate_entries():
        row = kinds.setdefault(entry.kind if entry.is_rebuildable else "run data (kept)", {"entries": 0, "bytes": 0})
        row["entries"] += 1
        row["bytes"] += entry.byte_count
    total = sum(row["bytes"] for row in kinds.values())
    return {"directory": str(get_cache_directory()), "bytes": total, "limit_bytes": get_size_limit(), "kinds": kinds}


def prune_cache(size_limit: float, keep: Callable[[CacheEntry], bool] = lambda _: False) -> list[CacheEntry]:
    """Remove the least recently used entries until the rebuildable ones fit in `size_limit` bytes. Return them."""
    for kind in ENTRY_PATTERNS:
        remove_stale_partials(get_cache_directory() / kind, ENTRY_PATTERNS[kind])
    entries = sorted((entry for entry in iterate_entries() if entry.is_rebuildable), key=lambda entry: entry.last_used)
    excess, removed = sum(entry.byte_count for entry in entries) - size_limit, []
    for entry in entries:
        with suppress(OSError):  # It belongs to another user, or was already removed.
            if (excess > 0 or size_limit == 0) and not keep(entry) and not is_mapped(entry.path):
                remove_entry(entry.path)
                excess -= entry.byte_count
                removed.append(entry)
    return removed
