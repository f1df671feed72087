"""Reads hidden activations from a network of any architecture."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from flowzoo.codecs.space import Space
from flowzoo.utils.errors import FlowzooError

PROBE_BATCH_SIZE = 3


class ForwardInterrupt(Exception):
    """Ends a forward pass after the last layer of interest."""


@contextmanager
def observe_inputs(layers: Iterable[nn.Module], callback: Callable[[nn.Module, Tensor], None]) -> Iterator[None]:
    """Call `callback` with each of `layers` that runs in the block, and its input."""
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(lambda layer, inputs: callback(layer, inputs[0])))
        yield


def select_layers(frozen_net: nn.Module, space: Space, depths: Iterable[float]) -> dict[str, int]:
    """Return the name and the input width of the linear layer or convolution at each of the relative `depths`.

    Layers are ordered by execution, and only those whose input depends on the example are counted.
    """
    kinds = nn.Linear | nn.modules.conv._ConvNd
    names: dict[nn.Module, str] = {
        layer: name for name, layer in frozen_net.named_modules() if isinstance(layer, kinds)
    }
    widths: dict[str, int] = {}

    def record_width(layer: nn.Module, activation: Tensor) -> None:
        if activation.requires_grad and len(activation) == PROBE_BATCH_SIZE:
            widths.setdefault(names[layer], convert_to_tokens(layer, activation).shape[2])

    device = next(frozen_net.parameters()).device
    x = torch.zeros(PROBE_BATCH_SIZE, *space.shape, device=device, requires_grad=True)
    with torch.enable_grad(), observe_inputs(names, record_width):
        frozen_net(x, x.new_full(x.shape[:1], 0.5), **space.build_null_condition(len(x), device))
    if not widths:
        raise FlowzooError(f"The teacher's {type(frozen_net).__name__} has no linear layer or convolution to read.")
    layers = list(widths.items())
    return dict(layers[int(depth * len(layers))] for depth in depths)


def read_activations(net: Any, layer_names: Iterable[str], *inputs: Tensor, **condition: Tensor) -> list[Tensor]:
    """Run `net` up to the last of `layer_names`. Return their inputs, each (batch_size, token_count, width)."""
    layers = [net.get_submodule(name) for name in layer_names]
    activations: dict[nn.Module, Tensor] = {}

    def record_activation(layer: nn.Module, activation: Tensor) -> None:
        activations.setdefault(layer, convert_to_tokens(layer, activation))
        if len(activations) == len(layers):
            raise ForwardInterrupt

    with observe_inputs(layers, record_activation), suppress(ForwardInterrupt):
        net(*inputs, **condition)
    return [activations[layer] for layer in layers]


def convert_to_tokens(layer: nn.Module, activation: Tensor) -> Tensor:
    """Reshape the input of `layer` to (batch_size, token_count, width)."""
    if isinstance(layer, nn.Linear):
        return activation.reshape(len(activation), -1, activation.shape[-1])
    return activation.flatten(2).mT
