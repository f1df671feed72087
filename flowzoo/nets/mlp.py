"""A residual MLP for examples of any shape."""

import math

from torch import Tensor, nn

from flowzoo.nets.layers import ConditionEmbedding, Dropout, Layout, Size, apply_adaptive_norm, init_to_zero
from flowzoo.utils.registry import networks


class ResidualBlock(nn.Module):
    """Two linear layers with a residual connection, modulated by the condition embedding."""

    def __init__(self, width: int, context_width: int, dropout: float) -> None:
        super().__init__()
        self.modulation = init_to_zero(nn.Linear(context_width, 2 * width))
        self.body = nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Dropout(dropout), nn.Linear(width, width))

    def forward(self, h: Tensor, context: Tensor) -> Tensor:
        scale, shift = self.modulation(context).chunk(2, dim=1)
        return h + self.body(apply_adaptive_norm(h, scale, shift))


@networks.register("mlp")
class MLP(nn.Module):
    """`width` defaults to four times an example's size, within 128 to 1,024."""

    def __init__(self, layout: Layout, *, width: Size | None = None, depth: Size = 3, dropout: Dropout = 0.0):
        super().__init__()
        size = math.prod(layout.shape)
        width = width or min(max(4 * size, 128), 1024)
        self.sizes = {"width": width}
        context_width = max(width // 4, 64)
        self.context = ConditionEmbedding(layout, context_width)
        self.input = nn.Linear(size, width)
        self.blocks = nn.ModuleList(ResidualBlock(width, context_width, dropout) for _ in range(depth))
        self.output = init_to_zero(nn.Linear(width, size))
        # A hidden width below the example size cannot represent the noise, so the input has a gated skip connection.
        self.output_gate = init_to_zero(nn.Linear(context_width, size))

    def forward(self, x: Tensor, t: Tensor, **condition: Tensor) -> Tensor:
        context, flat = self.context(t, **condition), x.reshape(x.shape[0], -1)
        h = self.input(flat)
        for block in self.blocks:
            h = block(h, context)
        return (self.output(h) + self.output_gate(context) * flat).reshape(x.shape)
