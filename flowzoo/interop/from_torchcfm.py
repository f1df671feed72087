"""Reads the checkpoints of torchcfm's CIFAR-10 scripts, whose U-Net is a `UNet2DModel` with different keys."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from flowzoo.generators.base import SamplingConfig
from flowzoo.interop.common import build_flow_state
from flowzoo.utils.errors import FlowzooError

STATE_DICT_KEYS = ("ema_model", "net_model")  # In order of preference.
IMAGE_SIZE, HEAD_WIDTH, DROPOUT = 32, 64, 0.1  # Fixed by the scripts; not inferable from the weights.
TOP_LEVEL_LAYER_NAMES = {
    "time_embed.0": "time_embedding.linear_1",
    "time_embed.2": "time_embedding.linear_2",
    "input_blocks.0.0": "conv_in",
    "out.0": "conv_norm_out",
    "out.2": "conv_out",
}
BLOCK_LAYER_NAMES = {
    "in_layers.0": "resnets.{}.norm1",
    "in_layers.2": "resnets.{}.conv1",
    "emb_layers.1": "resnets.{}.time_emb_proj",
    "out_layers.0": "resnets.{}.norm2",
    "out_layers.3": "resnets.{}.conv2",
    "skip_connection": "resnets.{}.conv_shortcut",
    "norm": "attentions.{}.group_norm",
    "qkv": "attentions.{}.qkv",
    "proj_out": "attentions.{}.to_out.0",
    "op": "downsamplers.0.conv",
    "conv": "upsamplers.0.conv",
}


def convert_layer_name(layer: str, depth: int) -> str:
    """Return the diffusers name of `layer`. torchcfm indexes blocks consecutively, with `depth` + 1 per level."""
    if layer in TOP_LEVEL_LAYER_NAMES:
        return TOP_LEVEL_LAYER_NAMES[layer]
    group, block_index, sublayer = layer.split(".", 2)
    if group == "middle_block":
        return "mid_block." + BLOCK_LAYER_NAMES[sublayer].format(int(block_index) // 2)
    direction, offset = {"input_blocks": ("down", 1), "output_blocks": ("up", 0)}[group]
    level, index = divmod(int(block_index) - offset, depth + 1)
    return f"{direction}_blocks.{level}." + BLOCK_LAYER_NAMES[sublayer.partition(".")[2]].format(index)


def convert_state_dict(state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return a torchcfm `state_dict` with the keys and shapes of `UNet2DModel`."""
    downsamplers = [
        int(match[1]) for key in state_dict if (match := re.fullmatch(r"input_blocks\.(\d+)\.0\.op\.bias", key))
    ]
    converted: dict[str, Tensor] = {}
    for key, value in state_dict.items():
        layer, parameter = key.rsplit(".", 1)
        layer = convert_layer_name(layer, min(downsamplers) - 1)
        value = value[..., 0] if value.ndim == 3 else value  # Attention projections are 1-D convolutions.
        if layer.endswith("qkv"):
            projections = value.unflatten(0, (-1, 3, HEAD_WIDTH)).unbind(1)  # (head, qkv, channel)
            converted |= {
                f"{layer[:-3]}to_{name}.{parameter}": tensor.flatten(0, 1)
                for name, tensor in zip("qkv", projections, strict=True)
            }
        else:
            converted[f"{layer}.{parameter}"] = value
    return converted


def infer_unet_config(weights: dict[str, Tensor]) -> dict[str, Any]:
    """Return the `UNet2DModel` arguments that match `weights`."""

    def count_keys(pattern: str) -> int:
        return sum(bool(re.fullmatch(pattern, key)) for key in weights)

    levels = range(count_keys(r"down_blocks.\d+.resnets.0.conv1.bias"))
    prefixes = ["Attn" if f"down_blocks.{level}.attentions.0.to_q.bias" in weights else "" for level in levels]
    return {
        "block_out_channels": [len(weights[f"down_blocks.{level}.resnets.0.conv1.bias"]) for level in levels],
        "down_block_types": [f"{prefix}DownBlock2D" for prefix in prefixes],
        "up_block_types": [f"{prefix}UpBlock2D" for prefix in reversed(prefixes)],
        "layers_per_block": count_keys(r"down_blocks.0.resnets.\d+.conv1.bias"),
        "attention_head_dim": HEAD_WIDTH,
        "dropout": DROPOUT,
    }


def read_torchcfm(checkpoint: dict[str, Any], path: Path) -> dict[str, Any]:
    """Return the model state of the `checkpoint` that was loaded from `path`."""
    if (state_dict := next((checkpoint[key] for key in STATE_DICT_KEYS if key in checkpoint), None)) is None:
        raise FlowzooError(
            f"{path} is not a torchcfm checkpoint: it contains neither {' nor '.join(STATE_DICT_KEYS)}. "
            "If it contains samples, save them as .npz or .npy."
        )
    try:
        weights = convert_state_dict(
            {key.removeprefix("module."): torch.as_tensor(value) for key, value in state_dict.items()}
        )
        config, shape = infer_unet_config(weights), (len(weights["conv_out.bias"]), IMAGE_SIZE, IMAGE_SIZE)
    except (KeyError, ValueError, TypeError, AttributeError, RuntimeError) as error:
        raise FlowzooError(
            f"{path} does not contain the U-Net of torchcfm's CIFAR-10 scripts: "
            f"no labels, and {HEAD_WIDTH} channels per head. Other torchcfm networks cannot be imported."
        ) from error
    method = re.split(r"[_.-]", path.name)[0]  # Only the file name records the training method.
    field = {
        "path": "cosine" if method == "si" else "straight",
        "coupling": "optimal-transport" if method == "otcfm" else "independent",
    }
    return build_flow_state(weights, shape, {"config": config}, field, SamplingConfig(steps=100))
