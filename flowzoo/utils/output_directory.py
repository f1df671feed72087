"""Fills a new or empty directory with files, so that a killed command never blocks its retry."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from flowzoo.utils.errors import FlowzooError
from flowzoo.utils.files import (
    find_stale_partials,
    remove_path,
    reserve_partial,
    translate_write_errors,
    write_atomically,
)
from flowzoo.utils.outputs import require_writable, resolve_path

MANIFEST = ".manifest.json"


def get_file_signature(path: Path) -> list[int]:
    """Return the size and the modification time of a file."""
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]


def undo_interrupted_writes(directory: Path) -> None:
    """Remove a killed command's partial directory, and the unmodified files that it had moved out of it."""
    for partial in find_stale_partials(directory, re.escape(directory.name)):
        with suppress(OSError, ValueError):
            signatures = json.loads((partial / MANIFEST).read_bytes())
            for path in list(directory.iterdir()):
                if path.name in signatures and signatures[path.name] == get_file_signature(path):
                    path.unlink()
        remove_path(partial)


def require_empty_directory(directory: Path) -> None:
    """Raise FlowzooError if `directory` is a file or has entries. Hidden ones, such as .gitkeep, are ignored."""
    if directory.exists() and (not directory.is_dir() or any(directory.glob("[!.]*"))):
        raise FlowzooError(f"{directory} exists and is not an empty directory. Choose another path, or remove it.")


@contextmanager
def fill_directory(directory: Path) -> Iterator[Path]:
    """Yield an empty directory whose files appear in `directory` if the block succeeds."""
    if not directory.is_dir():
        require_empty_directory(directory)
        require_writable(directory)
        with write_atomically(resolve_path(directory)) as partial:
            partial.mkdir()
            yield partial
        return
    with translate_write_errors(directory):
        undo_interrupted_writes(directory)
        require_empty_directory(directory)
        # Replacing the directory would invalidate the working directory of a shell that is in it.
        with reserve_partial(directory, "samples") as partial:
            partial.mkdir()
            yield partial
            require_empty_directory(directory)
            signatures = {path.name: get_file_signature(path) for path in partial.iterdir()}
            (partial / MANIFEST).write_text(json.dumps(signatures))
            for name in signatures:
                (partial / name).rename(directory / name)
