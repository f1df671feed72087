"""Reading checkpoints without executing code from them."""

import pickle
import zipfile
import zlib
from pathlib import Path
from typing import Any

import torch

from flowzoo.models.locations import pop_moved_paths, replace_paths
from flowzoo.models.serialization import require_format
from flowzoo.utils.console import escape_surrogates
from flowzoo.utils.errors import FlowzooError

RUN_STATE_KEY = "flowzoo_run"  # the checkpoint key of a run's recipe and input locations
BEST_METADATA_KEYS = ("step", "scores", "real_scores", "protocol", "ema_decay")  # specific to a run's best model


def has_valid_checksums(path: Path) -> bool:
    """Verify the CRCs of the checkpoint's zip archive, which `torch.load` ignores."""
    with path.open("rb") as file:
        try:
            return zipfile.ZipFile(file).testzip() is None
        except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, OSError):
            return False


def read_torch_file(path: Path, mmap: bool = True, remedy: str = "Use another checkpoint.") -> dict[str, Any]:
    """Load a dict of tensors and primitive values with `weights_only=True`. `remedy` ends the error message."""
    mmap = mmap and escape_surrogates(str(path)) == str(path)  # torch memory-maps only UTF-8 paths.
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except (RuntimeError, OSError, EOFError, ValueError, pickle.UnpicklingError) as error:
        raise FlowzooError(
            f"{path} is truncated, damaged, or contains more than tensors and plain values. {remedy}"
        ) from error
    return dict(content) if isinstance(content, dict) else {}


def is_valid_checkpoint(path: Path) -> bool:
    """Return whether the checkpoint is intact."""
    if not has_valid_checksums(path):
        return False
    try:
        read_torch_file(path)  # The CRCs do not cover the archive's index, which torch validates.
    except FlowzooError as error:
        return isinstance(error.__cause__, pickle.UnpicklingError)  # It is intact, and `read_checkpoint` rejects it.
    return True


def read_checkpoint(path: Path, mmap: bool = True) -> dict[str, Any]:
    """Read a flowzoo checkpoint, and update the input paths that moved with it."""
    checkpoint = read_torch_file(path, mmap, "Use another checkpoint; to resume from one, copy it over last.ckpt.")
    require_format(checkpoint.get("flowzoo", {}).get("format"), path)
    if run_state := checkpoint.get(RUN_STATE_KEY):
        moved_paths = pop_moved_paths(run_state, path.parent)
        for settings in (checkpoint["flowzoo"], run_state):
            replace_paths(settings, moved_paths)
        run_state["moved_paths"] = moved_paths
    return checkpoint


def read_selected_model(path: Path) -> dict[str, Any]:
    """Return the state that the run wrote to `model/` at this checkpoint: its best model, or else its latest."""
    checkpoint = read_checkpoint(path)
    callback_states = checkpoint.get("callbacks", {}).values()
    best: dict[str, Any] = next((state["best"] for state in callback_states if state.get("best")), {})
    keys = ("weights", *BEST_METADATA_KEYS)
    return dict(checkpoint["flowzoo"]["model"]) | {key: best[key] for key in keys if key in best}
