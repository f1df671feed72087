"""`flowzoo.load` and `flowzoo.save`."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from flowzoo.models.card import format_card
from flowzoo.models.directory import CARD_FILE, CONFIG_FILE, WEIGHTS_FILE, read_model_directory, write_model_directory
from flowzoo.models.run_layout import list_checkpoints
from flowzoo.models.sampling.sampler import Sampler, get_default_device
from flowzoo.models.serialization import build_model, get_model_state
from flowzoo.nets.target_device import set_target_device
from flowzoo.utils.errors import FlowzooError
from flowzoo.utils.files import write_atomically
from flowzoo.utils.logs import logger
from flowzoo.utils.pretrained import PIPELINE_INDEX, read_json
from flowzoo.zoo.lookup import list_fallback_checkpoints
from flowzoo.zoo.reading import read_state
from flowzoo.zoo.scorers import load_scorer


def load(model: str | Path, *, device: str | torch.device | None = None, net: nn.Module | None = None) -> Sampler:
    """Load a model. No code in its files is executed.

    Args:
        model: A run directory, a model directory, a `.ckpt` file, a diffusers pipeline directory, a torchcfm `.pt`
            file, a zoo name or `hf:OWNER/NAME[@REVISION]`.
        device: The target device. By default, the available accelerator or else the CPU.
        net: A module that receives the weights of an unregistered network.
    """
    device = torch.device(device or get_default_device())
    with set_target_device(device.type):
        sampler = build_model(read_state(model), model, net)
    sampler.generator.to(device)
    return replace(sampler, load_scorer=load_scorer)


def has_generated_card(directory: Path) -> bool:
    """Return whether the card in `directory` is unedited."""
    try:
        return (directory / CARD_FILE).read_text("utf-8", "replace") == format_card(read_model_directory(directory))
    except FlowzooError:  # The model is damaged, or requires a plugin.
        return False


def save(model: Sampler, folder: str | Path) -> None:
    """Write a model directory that `load` reads.

    Args:
        model: The model to save.
        folder: A new directory, or one that contains a saved model to replace. An edited `README.md` is kept.
    """
    directory = Path(folder).expanduser()
    has_model_files = any((directory / name).exists() for name in (CONFIG_FILE, WEIGHTS_FILE, CARD_FILE))
    conflict = None
    if (directory / PIPELINE_INDEX).exists():
        conflict = "a diffusers pipeline"
    elif has_model_files and not (
        (directory / CONFIG_FILE).is_file() and "generator" in read_json(directory / CONFIG_FILE, directory)
    ):
        conflict = "files that do not belong to a flowzoo model"
    elif list_fallback_checkpoints(directory) or list_checkpoints(directory):
        conflict = "the model of a run"
    if conflict:
        raise FlowzooError(f"{directory} contains {conflict}, which would be lost. Choose another directory.")
    if not directory.exists():
        # After an interruption, weights without a config.json would make the retry fail the check above.
        with write_atomically(directory.resolve()) as temporary_directory:
            return write_model_directory(get_model_state(model), temporary_directory)
    has_edited_card = (directory / CARD_FILE).is_file() and not has_generated_card(directory)
    write_model_directory(get_model_state(model), directory, write_card=not has_edited_card)
    if has_edited_card:
        logger.info(f"{directory / CARD_FILE} was edited, so it is kept and may describe the previous model.")
