"""Relocation of the input paths of a model that was moved or copied together with its inputs."""

import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

RELATIVE_PATHS, SIGNATURES = "relative_paths", "path_signatures"
SIGNATURE_BYTES = 2**16


def iterate_strings(value: Any) -> Iterator[str]:
    """Yield the string values of a nested mapping."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        for item in value.values():
            yield from iterate_strings(item)


def compute_signature(path: Path) -> int | None:
    """Return the CRC of the start of a file, or of a directory's first file. It distinguishes unrelated inputs."""
    with suppress(OSError, ValueError):
        while path.is_dir():
            path /= min(name for name in os.listdir(path) if not name.startswith("."))  # noqa: PTH208 (faster)
        if path.is_file():
            with path.open("rb") as file:
                return zlib.crc32(file.read(SIGNATURE_BYTES))
    return None


def describe_locations(settings: Mapping[str, Any], directory: Path) -> dict[str, Any]:
    """Return the keys to store for the absolute paths in the nested mapping `settings`, relative to `directory`."""
    relative_paths = {}
    for path in filter(os.path.isabs, iterate_strings(settings)):
        with suppress(ValueError):  # On Windows, the path may be on another drive.
            relative_paths[path] = os.path.relpath(path, directory.resolve())
    signatures = {path: compute_signature(Path(path)) for path in relative_paths}
    return {RELATIVE_PATHS: relative_paths, SIGNATURES: signatures} if relative_paths else {}


def pop_moved_paths(state: dict[str, Any], directory: Path) -> dict[str, str]:
    """Remove the keys of `describe_locations`, and map each path that moved with `directory` to its new location.

    If both locations exist, as after copying a project, the new one is used unless its signature differs.
    """
    signatures, moved_paths = state.pop(SIGNATURES, {}), {}
    exists = os.path.exists  # Path.exists raises for another user's home directory.
    for old_path, relative in state.pop(RELATIVE_PATHS, {}).items():
        new_path = os.path.normpath(directory.resolve() / relative)
        if new_path == old_path or not exists(new_path):
            continue
        if not exists(old_path) or compute_signature(Path(new_path)) == signatures.get(old_path):
            moved_paths[old_path] = new_path
    return moved_paths


def replace_paths(settings: dict[str, Any], moved_paths: Mapping[str, str]) -> None:
    """Replace each key of `moved_paths` by its value throughout the nested dict `settings`, in place."""
    for key, value in settings.items():
        if isinstance(value, dict):
            replace_paths(value, moved_paths)
        elif isinstance(value, str):
            settings[key] = moved_paths.get(value, value)
