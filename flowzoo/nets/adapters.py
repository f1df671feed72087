"""Adapters that give third-party U-Nets flowzoo's calling convention, `net(x, t, label=...) -> Tensor`."""

from typing import Any

from torch import Tensor, nn

from flowzoo.utils.errors import FlowzooError

DIFFUSERS_TIMESTEP_COUNT = 1000


class UNetAdapter(nn.Module):
    """Wraps `unet`, whose class embedding has `embedding_count` entries (0 if it has none)."""

    def __init__(self, unet: Any, embedding_count: int | None) -> None:
        super().__init__()
        self.unet, self.embedding_count = unet, embedding_count or 0

    def validate_conditions(self, label_count: int, other_conditions: list[str]) -> None:
        """Raise unless the U-Net accepts exactly `label_count` labels plus the null label, and no other condition."""
        name, expected_count = type(self.unet).__name__, label_count + 1 if label_count else 0
        if other_conditions:
            raise FlowzooError(f"{name} accepts only labels, got {other_conditions}. Wrap it in a custom module.")
        if self.embedding_count < expected_count or (self.embedding_count and not label_count):
            raise FlowzooError(
                f"{name} has {self.embedding_count} class embeddings, but {label_count} labels require "
                f"{expected_count}: one for each label and one for the null label, or none without labels."
            )


class DiffusersUNetAdapter(UNetAdapter):
    """Calls a `UNet2DModel` with diffusers' timestep, which is 1000 for noise and 0 for data."""

    def __init__(self, unet: Any) -> None:
        if (embedding_type := unet.config.time_embedding_type) != "positional":
            raise FlowzooError(f"UNet2DModel's `time_embedding_type` must be 'positional', got {embedding_type!r}.")
        super().__init__(unet, unet.config.num_class_embeds)

    def forward(self, x: Tensor, t: Tensor, label: Tensor | None = None) -> Tensor:
        """Return the U-Net's output, with the shape of `x`."""
        output: Tensor = self.unet(x, DIFFUSERS_TIMESTEP_COUNT * (1 - t), class_labels=label).sample
        return output


class TorchCFMUNetAdapter(UNetAdapter):
    """Calls torchcfm's U-Net, which takes the same time as flowzoo, but as its first argument."""

    def __init__(self, unet: Any) -> None:
        super().__init__(unet, unet.num_classes)

    def forward(self, x: Tensor, t: Tensor, label: Tensor | None = None) -> Tensor:
        """Return the U-Net's output, with the shape of `x`."""
        output: Tensor = self.unet(t, x, label)
        return output


# Keyed by the module that defines `forward`, so no library is imported and a subclass can define its own convention.
ADAPTERS = {"diffusers.models.unets.unet_2d": DiffusersUNetAdapter, "torchcfm.models.unet.unet": TorchCFMUNetAdapter}


def adapt_network(net: nn.Module) -> nn.Module:
    """Wrap diffusers' `UNet2DModel` or torchcfm's U-Net in its adapter. Return any other network unchanged."""
    adapter_class = ADAPTERS.get(type(net).forward.__module__)
    return adapter_class(net) if adapter_class else net
