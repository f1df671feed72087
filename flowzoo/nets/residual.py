"""A residual MLP for the token posteriors of a table's flow."""

import math

import torch
from torch import Tensor, nn

from flowzoo.nets.layers import Dropout, Layout, Size, init_to_zero
from flowzoo.nets.linear import OneDNNLinear
from flowzoo.utils.errors import FlowzooError
from flowzoo.utils.registry import networks


@networks.register("residual")
class ResidualMLP(nn.Module):
    """For tables: the time is an additional input. `width` defaults to a third of the inputs, within 128 to 512."""

    def __init__(self, layout: Layout, *, width: Size | None = None, depth: Size = 2, dropout: Dropout = 0.0):
        super().__init__()
        if len(layout.shape) != 1 or layout.classes or layout.vector or layout.span or layout.text:
            raise FlowzooError(
                f"The network 'residual' takes flat examples and no condition, got {layout}. Use network.name=mlp."
            )
        (size,) = layout.shape
        width = width or min(max(64 * math.floor(size / 192), 128), 512)
        self.sizes = {"width": width}
        self.input = OneDNNLinear(size, width)
        self.time = nn.Parameter(torch.zeros(width))
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(width, elementwise_affine=False),
                OneDNNLinear(width, width),
                nn.SiLU(),
                nn.Dropout(dropout),
                OneDNNLinear(width, width),
            )
            for _ in range(depth)
        )
        self.output = nn.Sequential(
            nn.LayerNorm(width, elementwise_affine=False), init_to_zero(OneDNNLinear(width, size))
        )

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        h = torch.addcmul(self.input(x), t[:, None], self.time)
        for block in self.blocks:
            h = h + block(h)
        return self.output(h)
