"""Pretrained timm models, for evaluation and as the features of a training objective."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

import timm
import torch
from torch import nn
from torch.nn import functional

from flowzoo.nets.weights import hash_weights, read_weights
from flowzoo.utils.errors import FlowzooError, format_list, format_suggestion, summarize_exception

PUBLISHED_DINOV2 = "vit_large_patch14_dinov2.lvd142m"


class TimmModel(NamedTuple):
    """A network in evaluation mode, its name with the tag of its weights, their hash, and its input size in pixels."""

    network: Any
    name: str
    weights_hash: str
    input_size: int


def resize_dinov2(network: Any, input_size: int) -> None:
    """Interpolate the position embedding as DINOv2's reference code does. timm's interpolation changes the features."""
    embedding, old_size, new_size = network.pos_embed.detach(), network.patch_embed.grid_size[0], input_size // 14
    network.set_input_size(img_size=(input_size, input_size))
    if new_size != old_size and not network.num_reg_tokens:
        grid = embedding[:, 1:].unflatten(1, (old_size, old_size)).permute(0, 3, 1, 2)
        grid = functional.interpolate(grid, scale_factor=(new_size + 0.1) / old_size, mode="bicubic")
        network.pos_embed = nn.Parameter(torch.cat([embedding[:, :1], grid.flatten(2).mT], dim=1))


def load_timm_model(name: str, weights_path: Path | None, remedy: str) -> Any:
    """Return the model `name` without its classifier, with weights from `weights_path` or else from the Hub."""
    if not timm.is_model(name):
        hint = format_suggestion(name, ["inception", "dinov2", "pixels", *timm.list_models()], max_count=0)
        raise FlowzooError(f"There are no features named '{name}'. Use inception, pixels or a timm name. {hint}")
    for library in ("timm", "huggingface_hub"):
        logging.getLogger(library).setLevel(logging.ERROR)
    weights = read_weights(weights_path) if weights_path else None
    try:
        overlay = {"state_dict": weights} if weights else None
        network = timm.create_model(name, pretrained=True, num_classes=0, pretrained_cfg_overlay=overlay).eval()
    except Exception as error:  # The Hub client's exceptions have no common base class.
        raise FlowzooError(
            f"The weights of '{name}' cannot be loaded ({summarize_exception(error)}). {remedy}"
        ) from error
    # When it removes a classifier, timm loads non-strictly and leaves missing weights at their random initial values.
    required_keys = {key for key in network.state_dict() if not key.endswith("num_batches_tracked")}
    if weights and network.pretrained_cfg.get("num_classes") and (missing_keys := sorted(required_keys - set(weights))):
        raise FlowzooError(
            f"{weights_path} does not contain the weights of '{name}': it lacks {format_list(missing_keys, 3)}."
        )
    return network


def build_timm_model(spec: str, weights_path: Path | None, remedy: str) -> TimmModel:
    """Load `NAME` or `NAME@SIZE`. `remedy` ends the error for weights that cannot be loaded."""
    name, separator, size_text = spec.partition("@")
    name = PUBLISHED_DINOV2 if name == "dinov2" else name
    if separator and not (size_text.isdecimal() and 14 <= int(size_text) <= 2048):
        raise FlowzooError(f"In the features '{spec}', @ must be followed by a size of 14 to 2048 pixels.")
    network = load_timm_model(name, weights_path, remedy)
    config, weights_hash = network.pretrained_cfg, hash_weights(network.state_dict())
    pretrained_size = config["input_size"][-1]
    input_size = int(size_text or (224 if "dinov2" in name else pretrained_size))
    if "dinov2" in name:
        resize_dinov2(network, input_size)
    elif hasattr(network, "set_input_size"):
        network.set_input_size(img_size=(input_size, input_size))
    elif config.get("fixed_input_size") and input_size != pretrained_size:
        raise FlowzooError(f"'{name}' has a fixed input size of {pretrained_size} pixels, got {input_size}.")
    tagged_name = ".".join(filter(None, (config["architecture"], config.get("tag"))))
    return TimmModel(network.to(memory_format=torch.channels_last), tagged_name, weights_hash, input_size)
