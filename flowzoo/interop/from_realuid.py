"""Reads the teachers and generators of RealUID (arXiv 2509.22459): torchcfm's U-Net, with several EMAs."""

import re
from pathlib import Path
from typing import Any

from torch.nn import functional

from flowzoo.codecs.pixels import Pixels
from flowzoo.codecs.space import Space
from flowzoo.generators.base import SamplingConfig
from flowzoo.generators.one_step import OneStepGenerator
from flowzoo.interop.common import build_flow_state
from flowzoo.interop.from_torchcfm import convert_state_dict, infer_unet_config
from flowzoo.utils.errors import FlowzooError

TEACHER_KEY, GENERATOR_KEY = "ema_models", "ema_gens"  # Each maps a decay to a state dict.
DEFAULT_DECAY = "0.999"
HEAD_PREFIX, LABEL_KEY = "cls_pred_branch.", "label_emb.weight"
ATTENTION_SIZE = 16  # The level that has attention determines the image size.
CIFAR10_LABELS = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")


def is_realuid_checkpoint(checkpoint: dict[str, Any]) -> bool:
    """Return whether `checkpoint` has the layout of RealUID's scripts."""
    return any(isinstance(checkpoint.get(key), dict) for key in (TEACHER_KEY, GENERATOR_KEY))


def read_realuid(checkpoint: dict[str, Any], path: Path) -> dict[str, Any]:
    """Return the model state of one EMA in `checkpoint`. `emaDECAY` in the name of `path` selects it."""
    averages = checkpoint.get(GENERATOR_KEY) or checkpoint.get(TEACHER_KEY) or {}
    decay = match[1] if (match := re.search(r"ema[_-]?(0\.\d+)", path.name)) else DEFAULT_DECAY
    if decay not in averages:
        raise FlowzooError(
            f"{path} has the EMA decays {list(averages)}, not {decay}. Select one in the file name: NAME_emaDECAY.pt."
        )
    try:
        state_dict = {key: value for key, value in averages[decay].items() if not key.startswith(HEAD_PREFIX)}
        label_embedding = state_dict.pop(LABEL_KEY, None)
        weights = convert_state_dict(state_dict)
        config = infer_unet_config(weights)
        size = ATTENTION_SIZE * 2 ** config["down_block_types"].index("AttnDownBlock2D")
        shape = (len(weights["conv_out.bias"]), size, size)
    except (KeyError, ValueError, TypeError, AttributeError, RuntimeError) as error:
        raise FlowzooError(f"{path} does not contain the U-Net of RealUID's scripts.") from error
    labels: tuple[str, ...] = ()
    if label_embedding is not None:
        weights["class_embedding.weight"] = functional.pad(label_embedding, (0, 0, 0, 1))  # the untrained null label
        is_cifar10 = (len(label_embedding), size) == (len(CIFAR10_LABELS), 32)
        labels = CIFAR10_LABELS if is_cifar10 else tuple(map(str, range(len(label_embedding))))
    is_generator = GENERATOR_KEY in checkpoint
    generator = {"kind": OneStepGenerator.kind, "shape": list(shape)} if is_generator else {}
    sampling = SamplingConfig(steps=1 if is_generator else 100)
    state = build_flow_state(weights, shape, {"config": config}, generator, sampling)
    state["data"] |= {"labels": bool(labels), "flip": True}
    return state | {"space": Space(Pixels(shape), labels).get_state(), "ema_decay": float(decay)}
