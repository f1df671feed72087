"""IT-GAN's field (arXiv 2202.03636): tanh layers that each interpolate two linear maps."""

from itertools import pairwise
from typing import Annotated, Literal

import torch
from annotated_types import Gt
from torch import Tensor, nn
from torch.nn import functional

from flowzoo.nets.layers import Layout, Size
from flowzoo.utils.registry import networks


class GatedLayer(nn.Module):
    """(1 − m)·FC₁(x) + m·FC₂(x), with m = t or m = sigmoid(FC(x ⊕ t))."""

    def __init__(self, input_width: int, output_width: int, learned: bool) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(input_width, output_width), nn.Linear(input_width, output_width)
        self.gate = nn.Linear(input_width + 1, 1) if learned else None

    def forward(self, x: Tensor, t: float) -> Tensor:
        if self.gate is None:  # m is equal for all rows, so interpolating the weights halves the FLOPs.
            weight, bias = self.first.weight.lerp(self.second.weight, t), self.first.bias.lerp(self.second.bias, t)
            return functional.linear(x, weight, bias)
        gate = self.gate(functional.pad(x, (0, 1), value=t)).sigmoid()
        return torch.lerp(self.first(x), self.second(x), gate)


@networks.register("gated")
class GatedMLP(nn.Module):
    """IT-GAN's field, on latents of `size` values. Its `depth` hidden layers are `ratio` times as wide.

    A layer interpolates two linear maps, by the `time` or by a `learned` gate.
    """

    def __init__(
        self,
        layout: Layout | None = None,
        *,
        size: Size = 128,
        ratio: Annotated[float, Gt(0)] = 1.0,
        depth: Size = 3,
        gate: Literal["time", "learned"] = "time",
    ) -> None:
        super().__init__()
        self.size, widths = size, [size, *[max(round(ratio * size), 1)] * depth, size]
        self.layers = nn.ModuleList(GatedLayer(*pair, gate == "learned") for pair in pairwise(widths))

    def forward(self, x: Tensor, t: float) -> Tensor:
        *hidden, output = self.layers
        h = x
        for layer in hidden:
            h = layer(h, t).tanh()
        return output(h, t) - x
