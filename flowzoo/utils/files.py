"""Atomic writes, content hashes and the cache directory."""

import errno
import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from flowzoo.utils.errors import FlowzooError

REMEDIES = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), "Free some space"),
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), "Make the directory writable"),
}
LOCK_GRACE_PERIOD_SECONDS = 60
# Keyed by target path. `write_atomically` calls the hook with the partial file before the rename.
BEFORE_REPLACE_HOOKS: dict[Path, Callable[[Path], None]] = {}


def remove_path(path: Path) -> None:
    """Remove a file, a symbolic link or a directory tree, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()


@contextmanager
def translate_write_errors(target: Path) -> Iterator[None]:
    """Raise FlowzooError that names `target` for a full disk or a permission error in the block."""
    try:
        yield
    except OSError as error:
        if error.errno not in REMEDIES:
            raise
        raise FlowzooError(
            f"{target} cannot be written: {error.strerror}. Previously saved files are unchanged. "
            f"{REMEDIES[error.errno]}, and run the command again."
        ) from error


def find_stale_partials(directory: Path, name_pattern: str) -> Iterator[Path]:
    """Yield the partial files in `directory` whose process is dead, and remove their locks.

    Earlier versions named them by process ID. Those are yielded only if the target's name matches `name_pattern`.
    """
    from filelock import FileLock

    for path in list(directory.glob(".partial-*")):
        match = re.fullmatch(r"(\.partial-[0-9a-f]{16})(-.+|\.lock)", path.name, re.DOTALL)
        if re.fullmatch(rf"\.partial-\d{{1,7}}-({name_pattern})", path.name):
            yield path
        elif match:
            lock_path = directory / f"{match[1]}.lock"
            try:
                if path == lock_path and time.time() - path.stat().st_mtime < LOCK_GRACE_PERIOD_SECONDS:
                    continue  # Its process may be about to acquire it.
                with FileLock(lock_path, timeout=0):
                    pass
                lock_path.unlink(missing_ok=True)
            except OSError:  # The lock is held, or belongs to another user.
                continue
            yield path


def remove_stale_partials(directory: Path, name_pattern: str) -> None:
    """Remove the paths that `find_stale_partials` yields."""
    for path in find_stale_partials(directory, name_pattern):
        with suppress(OSError):
            remove_path(path)


@contextmanager
def reserve_partial(directory: Path, name: str) -> Iterator[Path]:
    """Yield an unused hidden path in `directory`, and remove it afterwards. A file lock marks it as in use."""
    from filelock import FileLock

    prefix = f".partial-{os.urandom(8).hex()}"
    partial, lock_path = (
        directory / f"{prefix}-{name[-50:].encode(errors='replace').decode()}",
        directory / f"{prefix}.lock",
    )
    try:
        with FileLock(lock_path):
            try:
                yield partial
            finally:
                remove_path(partial)
    finally:
        remove_path(lock_path)


@contextmanager
def write_atomically(target: Path) -> Iterator[Path]:
    """Yield a path beside `target` that replaces it atomically if the block succeeds."""
    with translate_write_errors(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        remove_stale_partials(target.parent, re.escape(target.name))
        with reserve_partial(target.parent, target.name) as partial:
            yield partial
            if partial.is_file():
                if hook := BEFORE_REPLACE_HOOKS.get(target.resolve()):
                    hook(partial)
                with partial.open("r+b") as file:
                    os.fsync(file.fileno())
            partial.replace(target)


def write_text(target: Path, text: str) -> None:
    """Write `text` to `target` atomically, as UTF-8."""
    with write_atomically(target) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def get_utf8_path(file: IO[bytes]) -> str:
    """Return a path of an open file for libraries that accept only UTF-8 paths."""
    return file.name if file.name.encode(errors="replace").decode() == file.name else f"/dev/fd/{file.fileno()}"


def hash_values(*values: object) -> str:
    """Return the SHA-256 hex digest of JSON-serializable values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def hash_file(path: Path) -> str:
    """Return the SHA-256 hex digest of a file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def get_cache_directory() -> Path:
    """Return FLOWZOO_CACHE, or by default the flowzoo directory in the XDG cache."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "flowzoo"
    return Path(os.environ.get("FLOWZOO_CACHE") or default).absolute()
