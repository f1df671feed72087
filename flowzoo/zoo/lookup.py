"""Resolution of a MODEL argument to a path: a run, model directory, checkpoint, pipeline, zoo name or `hf:` name."""

from pathlib import Path

from flowzoo.models.directory import CONFIG_FILE, WEIGHTS_FILE
from flowzoo.models.run_layout import MODEL_DIRECTORY, list_checkpoints
from flowzoo.utils.errors import FlowzooError, format_suggestion
from flowzoo.utils.pretrained import PIPELINE_INDEX
from flowzoo.zoo.catalog import SHIPPED_DIRECTORY, ZOO, is_model_name
from flowzoo.zoo.hub import download_model

TORCHCFM_SUFFIXES = (".pt", ".pth")


def format_model_name(name: str | Path) -> str:
    """Return `name` as a string with forward slashes, as in Hub names."""
    return name.as_posix() if isinstance(name, Path) else name


def get_hub_name(name: str) -> str | None:
    """Return the `hf:` name that the model `name` is downloaded from, or None for a local model."""
    return (ZOO[name].hub if name in ZOO else name) if is_model_name(name) else None


def list_fallback_checkpoints(model_directory: Path) -> list[Path]:
    """Return the checkpoints of the run that contains `model_directory`, newest first."""
    return list_checkpoints(model_directory.parent) if model_directory.name == MODEL_DIRECTORY else []


def find_model(name: str | Path) -> Path | None:
    """Return the directory or file of the model `name`, or None. A Hub model is downloaded."""
    text = format_model_name(name)
    if hub_name := get_hub_name(text):
        return download_model(hub_name)
    path = SHIPPED_DIRECTORY / text if is_model_name(text) else Path(name).expanduser()
    for directory in (path, path / MODEL_DIRECTORY):
        if (directory / CONFIG_FILE).is_file() and (directory / WEIGHTS_FILE).is_file():
            return directory
    if (path / PIPELINE_INDEX).is_file() or (path.suffix in (*TORCHCFM_SUFFIXES, ".ckpt") and path.is_file()):
        return path
    # `read_model_or_checkpoint` restores a run's missing model from its checkpoints.
    return next(filter(list_fallback_checkpoints, (path / MODEL_DIRECTORY, path)), None)


def require_model(name: str | Path) -> Path:
    """Return the directory or file of the model `name`, or raise."""
    if path := find_model(name):
        return path
    if is_model_name(format_model_name(name)):
        raise FlowzooError(f"The files of {name} are missing from this installation. Reinstall flowzoo.")
    problem = "contains no model yet" if Path(name).is_dir() else "is not a model"
    problem = problem if Path(name).exists() else "does not exist"
    raise FlowzooError(
        f"{name} {problem}. Pass a run directory, a model directory, a .ckpt file, a diffusers pipeline, "
        f"a name from `flowzoo list` or hf:OWNER/NAME. {format_suggestion(str(name), ZOO, 0)}".rstrip()
    )
