"""The model directory: `config.json`, `model.safetensors` and a card."""

import json
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from flowzoo.models.card import format_card
from flowzoo.models.locations import describe_locations, pop_moved_paths, replace_paths
from flowzoo.models.serialization import require_format
from flowzoo.utils.errors import DamagedModelError
from flowzoo.utils.files import get_utf8_path, write_atomically, write_text

CONFIG_FILE, WEIGHTS_FILE, CARD_FILE = "config.json", "model.safetensors", "README.md"
ADAPTERS_FILE = "pytorch_lora_weights.safetensors"  # the file name that diffusers expects
CODEC_KEYS = ("codec", "vector_codec")


def compute_checksum(tensors: Mapping[str, Tensor]) -> str:
    """Return the CRC-32 of the tensors' bytes. safetensors itself detects only truncation."""
    checksum = 0
    for name in sorted(tensors):
        if tensors[name].numel():
            checksum = zlib.crc32(tensors[name].detach().cpu().reshape(-1).view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"


def split_state(state: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Split a model state into its JSON config and its tensors. A codec's tensors are named `CODEC/NAME`."""
    config = {name: value for name, value in state.items() if name != "weights"}
    config["space"], tensors = dict(config["space"]), dict(state["weights"])
    for codec in CODEC_KEYS:
        if entries := config["space"][codec]:
            tensors |= {f"{codec}/{name}": value for name, value in entries.items() if isinstance(value, Tensor)}
            config["space"][codec] = {name: value for name, value in entries.items() if not isinstance(value, Tensor)}
    return config, tensors


def write_model_directory(state: dict[str, Any], directory: Path, write_card: bool = True) -> None:
    """Write the model `state` to `directory`. Each file is replaced atomically."""
    config, tensors = split_state(state)
    config_text = json.dumps(config | describe_locations(config, directory), indent=2)
    with write_atomically(directory / WEIGHTS_FILE) as temporary_path:
        temporary_path.write_bytes(save(tensors, {"crc32": compute_checksum(tensors)}))
    adapters = {
        re.sub(r"^net\.|\.default", "", name): value for name, value in state["weights"].items() if ".lora_" in name
    }
    if adapters:  # Their alpha equals their rank, as diffusers assumes.
        with write_atomically(directory / ADAPTERS_FILE) as temporary_path:
            temporary_path.write_bytes(save(adapters))
    if write_card:
        write_text(directory / CARD_FILE, format_card(state))
    write_text(directory / CONFIG_FILE, config_text + "\n")  # Written last, because it marks the directory as a model.


@contextmanager
def translate_read_errors(directory: Path) -> Iterator[None]:
    """Convert the errors of missing or corrupt files in `directory` to `DamagedModelError`."""
    try:
        yield
    except (OSError, ValueError, KeyError, AttributeError, SafetensorError) as error:
        raise DamagedModelError(f"The model in {directory} cannot be read: {error}") from error


def read_directory_config(directory: Path) -> dict[str, Any]:
    """Read `config.json`, and update the input paths that moved with `directory`."""
    with translate_read_errors(directory):
        config: dict[str, Any] = json.loads((directory / CONFIG_FILE).read_bytes())
        require_format(config.get("format"), directory)
        replace_paths(config, pop_moved_paths(config, directory))
    return config


def read_model_directory(directory: Path) -> dict[str, Any]:
    """Read the model state in `directory`, and verify the checksum of its tensors."""
    state = read_directory_config(directory)
    with translate_read_errors(directory):
        with (directory / WEIGHTS_FILE).open("rb") as stream, safe_open(get_utf8_path(stream), "pt") as file:
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 (not a dict)
            if (expected := (file.metadata() or {}).get("crc32")) and compute_checksum(tensors) != expected:
                raise ValueError(f"{WEIGHTS_FILE} does not match its checksum")
        state["weights"] = {}
        for key, tensor in tensors.items():
            codec, _, name = key.rpartition("/")
            (state["space"][codec] if codec else state["weights"])[name] = tensor
    return state
