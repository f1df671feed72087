"""Creates, locks and repairs a run directory, and finds its checkpoint to resume from."""

import itertools
import shutil
from contextlib import ExitStack
from pathlib import Path

from filelock import FileLock, Timeout

from flowzoo.config.loading import dump_recipe
from flowzoo.config.schema import Recipe
from flowzoo.models.checkpoint import is_valid_checkpoint, read_selected_model
from flowzoo.models.directory import read_model_directory, write_model_directory
from flowzoo.models.run_layout import (
    LAST_CHECKPOINT,
    MODEL_DIRECTORY,
    RECIPE,
    RUN_FILES,
    UNSTARTED_MARKER,
    list_checkpoints,
)
from flowzoo.utils.console import is_rank_zero
from flowzoo.utils.errors import DamagedModelError, FlowzooError, format_list
from flowzoo.utils.files import remove_path, remove_stale_partials, translate_write_errors, write_atomically, write_text
from flowzoo.utils.logs import logger


def create_numbered_directory(name: str) -> Path:
    """Create the next numbered directory under `runs/`."""
    runs = Path("runs")
    runs.mkdir(exist_ok=True)
    prefixes = (path.name.partition("-")[0] for path in runs.iterdir())
    for index in itertools.count(max((int(text) for text in prefixes if text.isdecimal()), default=0) + 1):
        try:
            (path := runs / f"{index:03d}-{name}").mkdir()
        except FileExistsError:  # A concurrent run created it.
            continue
        return path
    raise AssertionError


def find_resume_checkpoint(directory: Path) -> Path | None:
    """Return the run's latest valid checkpoint. Raise if a new run would overwrite files that flowzoo did not write."""
    if checkpoints := list_checkpoints(directory):
        if not (latest_valid := next(filter(is_valid_checkpoint, checkpoints), None)):
            raise FlowzooError(
                f"{checkpoints[0]} is truncated or damaged, and no earlier checkpoint is valid. Choose another `out`."
            )
        if latest_valid != checkpoints[0]:
            logger.info(f"{checkpoints[0]} is truncated or damaged, so the run resumes from {latest_valid.name}.")
        return latest_valid
    if directory.exists() and not directory.is_dir():
        raise FlowzooError(f"{directory} is a file. `out` must be a directory.")
    names = {path.name for path in directory.glob("[!.]*")}
    is_unstarted_run = (directory / UNSTARTED_MARKER).is_file() and not any(directory.glob("checkpoints/[!.]*"))
    if other_names := sorted(names - (RUN_FILES if is_unstarted_run else set())):
        raise FlowzooError(
            f"{directory} is not empty ({format_list(other_names)}), and contains no {LAST_CHECKPOINT} to resume from. "
            "Choose another `out`."
        )
    return None


def repair_finished_run(run_directory: Path, checkpoint: Path, recipe: Recipe) -> None:
    """Rebuild a damaged or missing `last.ckpt` and `model/` from the valid `checkpoint`, and a missing recipe."""
    if not is_rank_zero():
        return
    if not (run_directory / RECIPE).exists():  # `is_run_directory` depends on it.
        write_text(run_directory / RECIPE, dump_recipe(recipe))
    if checkpoint != run_directory / LAST_CHECKPOINT:
        with write_atomically(run_directory / LAST_CHECKPOINT) as partial:
            shutil.copyfile(checkpoint, partial)
    try:
        read_model_directory(run_directory / MODEL_DIRECTORY)
    except DamagedModelError:
        write_model_directory(read_selected_model(checkpoint), run_directory / MODEL_DIRECTORY)
        logger.info(f"{run_directory / MODEL_DIRECTORY} was damaged or missing, and is rebuilt from {checkpoint.name}.")


def lock_run_directory(directory: Path, recipe: Recipe) -> FileLock:
    """Lock `directory` against a concurrent run, and write the recipe."""
    lock = FileLock(directory / ".lock")
    with translate_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        if not list_checkpoints(directory):
            (directory / UNSTARTED_MARKER).touch()
        (directory / LAST_CHECKPOINT).parent.mkdir(exist_ok=True)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise FlowzooError(f"Another run is using {directory}. Wait for it, or choose another `out`.") from None
    with ExitStack() as cleanup_on_error:
        cleanup_on_error.callback(lock.release)
        for name in (MODEL_DIRECTORY, "checkpoints"):  # Only the holder of the lock writes to these.
            for partial in list((directory / name).glob(".partial-*")):
                remove_path(partial)
        for path in (directory, directory / "samples"):
            remove_stale_partials(path, r".+")
        write_text(directory / RECIPE, dump_recipe(recipe))
        cleanup_on_error.pop_all()
    return lock
