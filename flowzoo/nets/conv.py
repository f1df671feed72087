"""A small convolutional U-Net that works on patches, with attention at its coarsest level."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from flowzoo.nets.layers import (
    ConditionEmbedding,
    Dropout,
    Layout,
    Size,
    apply_self_attention,
    count_heads,
    init_to_zero,
    pad_to_multiple,
)
from flowzoo.nets.micro_batch import BatchChannelNorm, StandardizedConv
from flowzoo.utils.registry import networks


@dataclass(frozen=True)
class BlockConfig:
    """The options common to all blocks."""

    context_width: int
    dropout: float
    norm: Callable[[int, int], nn.Module]
    convolution: type[nn.Conv2d]


class ResidualBlock(nn.Module):
    """A residual convolution, modulated by the condition embedding."""

    def __init__(self, width: int, config: BlockConfig) -> None:
        super().__init__()
        self.norm = config.norm(math.gcd(width, 4), width)
        self.modulation = init_to_zero(nn.Linear(config.context_width, 2 * width))
        self.body = nn.Sequential(
            config.convolution(width, width, 3, padding=1),
            nn.SiLU(),
            nn.Dropout(config.dropout),
            init_to_zero(nn.Conv2d(width, width, 1)),
        )

    def forward(self, h: Tensor, context: Tensor) -> Tensor:
        scale, shift = self.modulation(context)[..., None, None].chunk(2, dim=1)
        return h + self.body(self.norm(h) * (1 + scale) + shift)


class Attention(nn.Module):
    """Residual self-attention over spatial positions."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.head_count = count_heads(width)
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.project = init_to_zero(nn.Linear(width, width))

    def forward(self, h: Tensor, context: Tensor) -> Tensor:
        attended = self.project(apply_self_attention(self.qkv(h.flatten(2).mT), self.head_count))
        return h + attended.mT.unflatten(2, h.shape[2:])


class Level(nn.Module):
    """One resolution of the U-Net: `block_count` blocks before and after all coarser levels."""

    def __init__(self, width: int, inner_width: int, inner: nn.Module, block_count: int, config: BlockConfig):
        super().__init__()
        self.before, self.after = ResidualBlock(width, config), ResidualBlock(width, config)
        self.down = nn.Conv2d(width, inner_width, 2, stride=2)
        self.inner = inner
        self.up = nn.ConvTranspose2d(inner_width, width, 2, stride=2)
        self.encoder, self.decoder = (
            nn.ModuleList(ResidualBlock(width, config) for _ in range(block_count - 1)) for _ in range(2)
        )

    def forward(self, h: Tensor, context: Tensor) -> Tensor:
        for block in (self.before, *self.encoder):
            h = block(h, context)
        h = h + self.up(self.inner(self.down(h), context))
        for block in (*self.decoder, self.after):
            h = block(h, context)
        return h


class MiddleBlock(nn.Module):
    """The coarsest resolution: `depth` blocks with attention between them."""

    def __init__(self, width: int, size: list[int], depth: int, config: BlockConfig) -> None:
        super().__init__()
        self.position_embedding = nn.Parameter(0.02 * torch.randn(*size, width))
        self.layers = nn.ModuleList([ResidualBlock(width, config)])
        for _ in range(depth - 1):
            self.layers.extend([Attention(width), ResidualBlock(width, config)])

    def forward(self, h: Tensor, context: Tensor) -> Tensor:
        h = h + self.position_embedding.permute(2, 0, 1)
        for layer in self.layers:
            h = layer(h, context)
        return h


def choose_patch(size: Sequence[int]) -> int:
    """Return the default patch size for images of `size`."""
    return 1 if max(size) < 16 else 2 if max(size) < 128 else 4


def choose_width(patch: int) -> int:
    """Return the default width of the first level, which must exceed the values in a patch."""
    return max(32, 16 * patch)


@networks.register("conv")
class ConvNet(nn.Module):
    """Downsamples to about 8 patches per side, where it has `depth` blocks with attention between them.

    Each finer level has `blocks` blocks on either side. `patch` defaults to 1 under 16 pixels, 2 under 128, and 4
    beyond; `width`, at the first level, to 32, or 64 for patches of 4. `standardise` and `norm=batch-channel` are
    meant for batches of one or two.
    """

    def __init__(
        self,
        layout: Layout,
        *,
        width: Size | None = None,
        depth: Size = 3,
        blocks: Size = 1,
        patch: Size | None = None,
        dropout: Dropout = 0.0,
        norm: Literal["group", "batch-channel"] = "group",
        standardise: bool = False,
    ):
        super().__init__()
        channels, *size = layout.get_image_shape("conv")
        patch = patch or choose_patch(size)
        width = width or choose_width(patch)
        self.sizes = {"width": width, "patch": patch}
        downsample_count = max(0, math.ceil(math.log2(max(size) / patch / 8)))
        widths, context_width = [width * min(level + 1, 4) for level in range(downsample_count + 1)], 2 * width
        layers = (
            BatchChannelNorm if norm == "batch-channel" else nn.GroupNorm,
            StandardizedConv if standardise else nn.Conv2d,
        )
        config = BlockConfig(context_width, dropout, *layers)
        self.patch, self.multiple = patch, patch * 2**downsample_count
        self.context = ConditionEmbedding(layout, context_width)
        self.input = nn.Conv2d(channels * patch**2, width, 3, padding=1)
        coarsest_size = [math.ceil(side / self.multiple) for side in size]
        self.body: nn.Module = MiddleBlock(widths[-1], coarsest_size, depth, config)
        for level in reversed(range(downsample_count)):
            self.body = Level(widths[level], widths[level + 1], self.body, blocks, config)
        self.output = init_to_zero(nn.Conv2d(width, channels * patch**2, 3, padding=1))

    def forward(self, x: Tensor, t: Tensor, **condition: Tensor) -> Tensor:
        patches = functional.pixel_unshuffle(pad_to_multiple(x, self.multiple), self.patch)
        h = self.input(patches.contiguous(memory_format=torch.channels_last))
        h = self.body(h, self.context(t, **condition))
        output = functional.pixel_shuffle(self.output(h), self.patch)
        return output[..., : x.shape[-2], : x.shape[-1]]
