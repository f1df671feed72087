"""The model state that the diffusers and torchcfm readers build."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from torch import Tensor

from flowzoo.codecs.pixels import Pixels
from flowzoo.codecs.space import Space
from flowzoo.generators.base import SamplingConfig
from flowzoo.generators.velocity_field import VelocityField
from flowzoo.models.serialization import FORMAT_VERSION


def build_flow_state(
    weights: Mapping[str, Tensor],
    shape: tuple[int, ...],
    network: dict[str, Any],
    field: dict[str, Any],
    sampling: SamplingConfig,
) -> dict[str, Any]:
    """Return the state of a flow with a `UNet2DModel`'s `weights`. `network` and `field` are their options."""
    return {
        "format": FORMAT_VERSION,
        "network": {"name": "imported", **network},
        "data": {"size": list(shape[1:]), "labels": False},  # The image preprocessing.
        "generator": {"kind": VelocityField.kind, **field},
        "space": Space(Pixels(shape)).get_state(),
        "sampling": asdict(sampling),
        "knows_null": False,
        "weights": {f"net.unet.{name}": value.float().contiguous() for name, value in weights.items()},
    }
