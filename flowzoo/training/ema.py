"""An exponential moving average (EMA) of a network's weights."""

import copy
from typing import TypeVar

import torch
from torch import Tensor, nn

from flowzoo.nets.layers import is_running_statistic

Module = TypeVar("Module", bound=nn.Module)


def create_frozen_copy(module: Module) -> Module:
    """Return a copy of `module` without gradients. Parameters that are already frozen are shared."""
    shared = {id(parameter): parameter for parameter in module.parameters() if not parameter.requires_grad}
    return copy.deepcopy(module, dict(shared)).requires_grad_(False)


class EMA:
    """Updates `ema_module` toward `source_module`. Both must already be on their final device."""

    def __init__(self, ema_module: nn.Module, source_module: nn.Module, decay: float) -> None:
        self.decay = decay
        pairs = zip(ema_module.parameters(), source_module.parameters(), strict=True)
        averaged_pairs = [(ema_weight, weight) for ema_weight, weight in pairs if self.is_averaged(ema_weight, weight)]
        self.ema_weights = [ema_weight.detach() for ema_weight, _ in averaged_pairs]
        self.source_weights = [weight.detach() for _, weight in averaged_pairs]
        self.averaged_buffers: list[tuple[Tensor, Tensor]] = []  # running statistics
        self.copied_buffers: list[tuple[Tensor, Tensor]] = []
        for (name, ema_buffer), buffer in zip(ema_module.named_buffers(), source_module.buffers(), strict=True):
            (self.averaged_buffers if is_running_statistic(name) else self.copied_buffers).append((ema_buffer, buffer))

    def is_averaged(self, ema_weight: Tensor, weight: Tensor) -> bool:
        """Return whether to average `weight`. A frozen one counts unless it is shared: a callback may unfreeze it."""
        return ema_weight is not weight

    def compute_weight(self, step: int) -> float:
        """Return 1 − decay at `step`. The decay warms up, so that the initial weights lose influence quickly."""
        return 1 - min(self.decay, (1 + step) / (10 + step))

    def update_weights(self, weight: float | Tensor) -> None:
        """Interpolate toward the source weights by `weight`, which is a scalar tensor in a CUDA graph."""
        if isinstance(weight, Tensor):  # `_foreach_lerp_` does not accept a scalar tensor.
            differences = torch._foreach_sub(self.source_weights, self.ema_weights)
            torch._foreach_mul_(differences, weight)
            torch._foreach_add_(self.ema_weights, differences)
        else:
            torch._foreach_lerp_(self.ema_weights, self.source_weights, weight)
        for ema_buffer, buffer in self.averaged_buffers:
            ema_buffer.lerp_(buffer, weight)
        for ema_buffer, buffer in self.copied_buffers:
            ema_buffer.copy_(buffer)

    def gather_weights(self) -> None:
        """Assemble the EMA module from the ranks' shards, if it is sharded. All ranks must call it."""
