"""A U-ViT (arXiv 2410.19324): residual convolutions at the fine resolutions, and a transformer at the coarsest.

Activations are (batch, height, width, channels) and stay in the autocast dtype, so the network is fast uncompiled.
"""

import math
from typing import Annotated

import torch
from annotated_types import Ge
from torch import Tensor, nn
from torch.nn import functional

from flowzoo.nets.layers import ConditionEmbedding, Dropout, Layout, Size, count_heads, init_to_zero, pad_to_multiple
from flowzoo.utils.registry import networks

MAX_WIDTH_MULTIPLIER = 4


def normalize_channels(h: Tensor) -> Tensor:
    """Apply RMS normalization. Autocast would convert the result to float32, and double the memory traffic."""
    with torch.autocast(h.device.type, enabled=False):
        return functional.rms_norm(h, h.shape[-1:], eps=1e-5)


def apply_convolution(layer: nn.Module, h: Tensor) -> Tensor:
    """Apply `layer` to channels-last activations."""
    return layer(h.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class ResidualBlock(nn.Module):
    """Two convolutions, modulated by the condition embedding."""

    def __init__(self, width: int, context_width: int, dropout: float) -> None:
        super().__init__()
        self.modulation = init_to_zero(nn.Linear(context_width, 2 * width))
        self.conv1 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.dropout = nn.Dropout(dropout)
        self.conv2 = init_to_zero(nn.Conv2d(width, width, 3, padding=1, bias=False))

    def forward(self, h: Tensor, context: Tensor) -> Tensor:
        scale, shift = self.modulation(context).chunk(2, dim=-1)
        hidden = apply_convolution(self.conv1, normalize_channels(h))
        hidden = self.dropout(functional.silu(torch.addcmul(shift, hidden, 1 + scale)))
        return h + apply_convolution(self.conv2, hidden)


class TransformerBlock(nn.Module):
    """Self-attention and a modulated MLP."""

    def __init__(self, width: int, context_width: int, dropout: float) -> None:
        super().__init__()
        self.head_count = count_heads(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.project = init_to_zero(nn.Linear(width, width, bias=False))
        self.modulation = init_to_zero(nn.Linear(context_width, 2 * width))
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width, bias=False),
            nn.SiLU(),
            nn.Dropout(dropout),
            init_to_zero(nn.Linear(4 * width, width, bias=False)),
        )

    def forward(self, h: Tensor, context: Tensor) -> Tensor:
        qkv = self.qkv(normalize_channels(h)).flatten(1, 2).unflatten(-1, (3 * self.head_count, -1))
        # Normalized queries and keys bound the logits, which grow without limit under Muon.
        query, key, value = normalize_channels(qkv).transpose(1, 2).chunk(3, dim=1)
        attended = functional.scaled_dot_product_attention(query, key, value)
        h = h + self.project(attended.transpose(1, 2).reshape(h.shape))
        scale, shift = self.modulation(context).chunk(2, dim=-1)
        return h + self.mlp(torch.addcmul(shift, normalize_channels(h), 1 + scale))


class CoarserLevel(nn.Module):
    """Adds the result of `blocks`, run at half the resolution."""

    def __init__(self, outer_width: int, width: int, blocks: list[nn.Module]) -> None:
        super().__init__()
        self.down = nn.Conv2d(outer_width, width, 2, stride=2, bias=False)
        self.blocks = nn.ModuleList(blocks)
        self.up = nn.ConvTranspose2d(width, outer_width, 2, stride=2, bias=False)

    def forward(self, h: Tensor, context: Tensor) -> Tensor:
        hidden = apply_convolution(self.down, h)
        for block in self.blocks:
            hidden = block(hidden, context)
        return h + apply_convolution(self.up, hidden)


class PositionEmbedding(nn.Module):
    """Adds a learned vector to each spatial position."""

    def __init__(self, size: list[int], width: int) -> None:
        super().__init__()
        self.embedding = nn.Parameter(0.02 * torch.randn(*size, width))

    def forward(self, h: Tensor, context: Tensor) -> Tensor:
        return h + self.embedding.to(h.dtype)


@networks.register("uvit")
class UViT(nn.Module):
    """For GPUs. Each level has `blocks` residual blocks on either side, and the coarsest `depth` transformer blocks.

    `width` is that of the first level, and doubles twice. `patch` defaults to 2 under 128 pixels and 4 beyond, and
    `levels` to as many as leave about 8 tokens per side, or 16 from 128 pixels.
    """

    def __init__(
        self,
        layout: Layout,
        *,
        width: Size = 128,
        blocks: Annotated[int, Ge(0)] = 2,
        depth: Annotated[int, Ge(0)] = 4,
        patch: Size | None = None,
        levels: Size | None = None,
        dropout: Dropout = 0.0,
    ):
        super().__init__()
        channels, *size = layout.get_image_shape("uvit")
        self.patch = patch = patch or (2 if max(size) < 128 else 4)
        tokens_per_side = 8 if max(size) < 128 else 16
        levels = levels or 1 + max(0, math.ceil(math.log2(max(size) / patch / tokens_per_side)))
        self.sizes, self.multiple = {"patch": patch, "levels": levels}, patch * 2 ** (levels - 1)
        widths = [width * min(2**level, MAX_WIDTH_MULTIPLIER) for level in range(levels)]
        context_width = 2 * width
        self.context = ConditionEmbedding(layout, context_width)
        self.input = nn.Conv2d(channels * patch**2, width, 3, padding=1)
        layers: list[nn.Module] = [PositionEmbedding([math.ceil(side / self.multiple) for side in size], widths[-1])]
        layers += [TransformerBlock(widths[-1], context_width, dropout) for _ in range(depth)]
        for level in reversed(range(levels)):
            count = min(blocks, 1) if level == levels - 1 and depth else blocks
            residual = [ResidualBlock(widths[level], context_width, dropout) for _ in range(2 * count)]
            layers = [*residual[:count], *layers, *residual[count:]]
            layers = [CoarserLevel(widths[level - 1], widths[level], layers)] if level else layers
        self.blocks = nn.ModuleList(layers)
        self.modulation = init_to_zero(nn.Linear(context_width, width))
        self.output = init_to_zero(nn.Conv2d(width, channels * patch**2, 3, padding=1))

    def forward(self, x: Tensor, t: Tensor, **condition: Tensor) -> Tensor:
        context = self.context(t, **condition)[:, None, None]
        patches = functional.pixel_unshuffle(pad_to_multiple(x, self.multiple), self.patch)
        h = apply_convolution(self.input, patches.permute(0, 2, 3, 1).contiguous())
        for block in self.blocks:
            h = block(h, context)
        h = h * (1 + self.modulation(context))
        output = functional.pixel_shuffle(self.output(h.permute(0, 3, 1, 2)), self.patch)
        return output[..., : x.shape[-2], : x.shape[-1]]
