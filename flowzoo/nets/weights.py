"""Reading and hashing state dicts."""

import hashlib
import pickle
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from flowzoo.utils.errors import FlowzooError


def hash_weights(weights: Mapping[str, Tensor]) -> str:
    """Return a hash of the tensors' names and values, independent of the file format."""
    hasher = hashlib.sha256()
    for name in sorted(weights):
        hasher.update(name.encode())
        hasher.update(weights[name].detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return hasher.hexdigest()[:16]


def read_weights(path: Path) -> dict[str, Tensor]:
    """Read a state dict without running any code from its file."""
    if not path.is_file():
        raise FlowzooError(f"The feature weights file {path} does not exist.")
    try:
        with path.open("rb") as file:  # A resolved link into the Hub's cache has no suffix.
            is_safetensors = file.read(9)[8:] == b"{"
        weights = load_file(path) if is_safetensors else torch.load(path, "cpu", weights_only=True)
    except (RuntimeError, OSError, EOFError, KeyError, pickle.UnpicklingError, SafetensorError) as error:
        raise FlowzooError(f"The feature weights {path} are corrupt, or not a plain state dict.") from error
    if not (isinstance(weights, dict) and weights) or not all(isinstance(value, Tensor) for value in weights.values()):
        raise FlowzooError(f"The feature weights {path} are not a plain state dict.")
    return weights
