"""The file layout of a run directory."""

from pathlib import Path

RECIPE, REPORT, MODEL_DIRECTORY = "recipe.yaml", "report.html", "model"
RUN_FILES = {RECIPE, REPORT, MODEL_DIRECTORY, "checkpoints", "samples", "metrics.csv", "logs"}
UNSTARTED_MARKER = ".flowzoo-unstarted"  # Exists until the first checkpoint. Only then may a new run replace this one.
LAST_CHECKPOINT = Path("checkpoints/last.ckpt")


def list_step_checkpoints(run_directory: Path) -> list[Path]:
    """Return a run's `step-N.ckpt` files, oldest first."""
    paths = [path for path in (run_directory / "checkpoints").glob("step-*.ckpt") if path.stem[5:].isdecimal()]
    return sorted(paths, key=lambda path: int(path.stem[5:]))


def list_checkpoints(run_directory: Path) -> list[Path]:
    """Return a run's checkpoint files, newest first."""
    return [
        path
        for path in (run_directory / LAST_CHECKPOINT, *reversed(list_step_checkpoints(run_directory)))
        if path.is_file()
    ]


def get_sample_grid_path(run_directory: Path, step: int) -> Path:
    """Return the path of the sample grid of `step`."""
    return run_directory / "samples" / f"step-{step}.png"


def is_run_directory(directory: Path) -> bool:
    """Return whether `directory` contains a recipe and a checkpoint directory."""
    return (directory / RECIPE).is_file() and (directory / LAST_CHECKPOINT).parent.is_dir()
