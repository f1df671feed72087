"""The guard for output paths. It protects inputs, and files that flowzoo did not write."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from flowzoo.utils.errors import FlowzooError
from flowzoo.utils.files import BEFORE_REPLACE_HOOKS, hash_file, hash_values, write_text

RECORD_ATTRIBUTE = "user.flowzoo.output"


def resolve_path(path: str | Path) -> Path:
    """Return the absolute `path` with `~` and symbolic links resolved."""
    return Path(os.path.realpath(Path(path).expanduser()))


def get_record_path(path: Path) -> Path:
    """Return the file that stores the fingerprints of `path` where extended attributes are unavailable."""
    state_directory = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    return state_directory / "flowzoo" / "outputs" / hash_values(str(path))


def read_fingerprints(path: Path) -> list[str]:
    """Return the fingerprints that `record_output` stored for the resolved `path`."""
    with suppress(AttributeError, OSError):
        return [os.getxattr(path, RECORD_ATTRIBUTE).decode(errors="replace")]
    with suppress(OSError):
        return get_record_path(path).read_text(errors="replace").split()
    return []


def record_output(partial: Path, path: Path, kind: str) -> None:
    """Record that flowzoo wrote `partial`, which is about to replace `path`.

    An extended attribute moves with the file. Where there are none, the record goes to the user's state directory.
    """
    fingerprint = f"{kind}:{hash_file(partial)}"
    try:
        os.setxattr(partial, RECORD_ATTRIBUTE, fingerprint.encode())
    except (AttributeError, OSError):
        with suppress(FlowzooError, OSError):  # Without a record, the next command needs `overwrite`.
            # The previous fingerprint stays valid in case the process is killed before the rename.
            write_text(get_record_path(path), "\n".join([*read_fingerprints(path)[-1:], fingerprint]))


def get_file_status(path: str | Path) -> os.stat_result | None:
    """Return the `stat` result of `path`, or None if it is inaccessible."""
    with suppress(OSError, ValueError):
        return Path(path).expanduser().stat()
    return None


def find_containing_input(path: Path, inputs: Iterable[object]) -> Path | None:
    """Return the input that is `path` or one of its ancestors. Inodes are compared, so links and aliases match."""
    statuses = [(Path(value), get_file_status(value)) for value in inputs if isinstance(value, str | Path) and value]
    for ancestor in filter(None, map(get_file_status, (path, *path.parents))):
        for input_path, status in statuses:
            if status and os.path.samestat(ancestor, status):
                return input_path.expanduser()
    return None


def require_writable(path: Path, parameter: str = "out") -> None:
    """Raise FlowzooError, naming `parameter`, if `path` cannot be created."""
    directory = next(parent for parent in resolve_path(path).parents if os.path.lexists(parent))
    if not directory.is_dir():
        raise FlowzooError(f"{path} cannot be written: {directory} is not a directory. Choose another `{parameter}`.")
    if not os.access(directory, os.W_OK | os.X_OK):
        raise FlowzooError(f"{path} cannot be written: {directory} is not writable. Choose another `{parameter}`.")


def require_new_path(path: Path) -> None:
    """Reject an `out` that exists, also as a dangling symbolic link, or that cannot be created."""
    if os.path.lexists(path) or os.path.lexists(resolve_path(path)):
        raise FlowzooError(f"{path} exists. Choose another `out`, or remove it.")
    require_writable(path)


@contextmanager
def guard_output_file(
    path: Path,
    kind: str,
    inputs: Iterable[object] = (),
    *,
    parameter: str = "out",
    overwrite: bool | None = None,
    is_unrecorded_output: Callable[[Path], bool] = lambda _: False,
) -> Iterator[Path]:
    """Yield the resolved `path` to write with `write_atomically`. It is checked on entry and before the rename.

    An existing file is replaced if it is flowzoo's unmodified output of this `kind`, if it is empty, or with
    `overwrite`. None of these applies to one of `inputs`, and only the first applies inside an input directory.
    `overwrite` is None for a command without that option. Errors name `parameter`.
    `is_unrecorded_output` recognizes an output by its content if it has no record, as after a copy.
    """
    target, inputs = resolve_path(path), list(inputs)
    remedy = "remove it" if overwrite is None else "pass `overwrite=True` to replace it"

    def is_unmodified_output() -> bool:
        fingerprints = read_fingerprints(target)
        return f"{kind}:{hash_file(target)}" in fingerprints if fingerprints else is_unrecorded_output(target)

    def require_replaceable() -> None:
        if not os.path.lexists(target):
            return
        if not target.is_file():
            raise FlowzooError(f"{path} exists and is not a regular file. Choose another `{parameter}`.")
        containing_input = find_containing_input(target, inputs)
        if containing_input and (containing_input.is_file() or not is_unmodified_output()):
            subject = path if containing_input.is_file() else f"{path} is inside {containing_input}, which"
            raise FlowzooError(
                f"{subject} is an input, a model or a model's training data. Choose another `{parameter}`."
            )
        if not (containing_input or overwrite or target.stat().st_size == 0 or is_unmodified_output()):
            raise FlowzooError(
                f"{path} exists, and flowzoo did not write it as its {kind} or it was modified since. "
                f"Choose another `{parameter}`, or {remedy}."
            )

    def check_and_record(partial: Path) -> None:
        require_replaceable()
        record_output(partial, target, kind)

    require_replaceable()
    require_writable(path, parameter)
    BEFORE_REPLACE_HOOKS[target] = check_and_record
    try:
        yield target
    finally:
        BEFORE_REPLACE_HOOKS.pop(target, None)
