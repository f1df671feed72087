"""Reading the state or the config of a model in any supported format."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from flowzoo.interop.from_diffusers import read_pipeline
from flowzoo.interop.from_realuid import is_realuid_checkpoint, read_realuid
from flowzoo.interop.from_text_pipeline import read_text_pipeline
from flowzoo.interop.from_torchcfm import read_torchcfm
from flowzoo.models.checkpoint import (
    has_valid_checksums,
    is_valid_checkpoint,
    read_checkpoint,
    read_selected_model,
    read_torch_file,
)
from flowzoo.models.directory import read_directory_config, read_model_directory, split_state
from flowzoo.utils.errors import DamagedModelError, FlowzooError
from flowzoo.utils.logs import logger
from flowzoo.utils.pipeline_families import find_pipeline_family
from flowzoo.utils.pretrained import PIPELINE_INDEX, format_pinned_name
from flowzoo.zoo.catalog import ZOO, is_model_name
from flowzoo.zoo.lookup import (
    TORCHCFM_SUFFIXES,
    format_model_name,
    get_hub_name,
    list_fallback_checkpoints,
    require_model,
)


def read_model_or_checkpoint(directory: Path) -> dict[str, Any]:
    """Read a model directory. If it is damaged and inside a run, read the run's latest valid checkpoint."""
    try:
        return read_model_directory(directory)
    except DamagedModelError:
        if not (checkpoint := next(filter(is_valid_checkpoint, list_fallback_checkpoints(directory)), None)):
            raise
    logger.info(f"{directory} is damaged or missing, so the model is read from {checkpoint}.")
    return read_selected_model(checkpoint)


def read_path(path: Path, name: str | Path) -> dict[str, Any]:
    """Read the state of the model `name` from its local `path`."""
    if (path / PIPELINE_INDEX).is_file():
        hub_name = get_hub_name(format_model_name(name))
        family = find_pipeline_family(format_pinned_name(hub_name, path) if hub_name else str(path))
        return read_text_pipeline(family) if family else read_pipeline(path, name)
    if not path.is_file():
        return read_model_or_checkpoint(path)
    if path.suffix in TORCHCFM_SUFFIXES:
        checkpoint = read_torch_file(path)
        return (read_realuid if is_realuid_checkpoint(checkpoint) else read_torchcfm)(checkpoint, path)
    state: dict[str, Any] = read_checkpoint(path)["flowzoo"]["model"]
    if not has_valid_checksums(path):
        raise FlowzooError(f"{path} is damaged: it does not match its checksums. Use another checkpoint.")
    return state


def get_provenance(name: str | Path, path: Path) -> dict[str, Any]:
    """Return the metadata that follows from a Hub name or zoo name."""
    text = format_model_name(name)
    source = {"source": format_pinned_name(hub_name, path)} if (hub_name := get_hub_name(text)) else {}
    return source | (ZOO[text].metadata if text in ZOO and is_model_name(text) else {})


def read_state(name: str | Path) -> dict[str, Any]:
    """Return the state of the model `name`, including its weights."""
    path = require_model(name)
    return read_path(path, name) | get_provenance(name, path)


def read_config(name: str | Path) -> dict[str, Any]:
    """Return the state of the model `name` without its tensors. No network is built and no plugin is needed.

    The weights of a model directory or checkpoint are not read. Those of other libraries' formats are.
    """
    path, config = require_model(name), None
    if path.suffix == ".ckpt" and path.is_file():
        config = split_state(read_checkpoint(path)["flowzoo"]["model"])[0]
    else:
        with suppress(DamagedModelError):  # `read_path` handles other formats and damaged directories.
            config = read_directory_config(path)
    return (config or split_state(read_path(path, name))[0]) | get_provenance(name, path)


def read_generator_kind(name: str | Path) -> str:
    """Return the generator type of the model `name` without reading weights. Imported models count as flows."""
    path = require_model(name)
    if (path / PIPELINE_INDEX).is_file() or path.suffix in TORCHCFM_SUFFIXES:
        return "flow"
    return str(read_config(name)["generator"]["kind"])
