"""A diffusion transformer (arXiv 2212.09748) with a depthwise convolution in options MLP."""

import math
from typing import Annotated, Literal

import torch
from annotated_types import Ge
from torch import Tensor, nn
from torch.nn import functional

from flowzoo.nets.experts import MixtureOfExperts
from flowzoo.nets.layers import (
    ConditionEmbedding,
    Dropout,
    Layout,
    Size,
    apply_adaptive_norm,
    apply_self_attention,
    count_heads,
    init_to_zero,
    pad_to_multiple,
)
from flowzoo.utils.registry import networks


class TransformerBlock(nn.Module):
    """Takes patches, (batch, rows, columns, width), and optional text tokens, (batch, 1, tokens, width).

    Text tokens use the weights of `text_stream`, or those of this block if it is None.
    """

    def __init__(self, width: int, dropout: float, experts: int = 0, two_streams: bool = False, spatial: bool = True):
        super().__init__()
        self.head_count, hidden = count_heads(width), width if experts else 2 * width
        self.modulation = init_to_zero(nn.Linear(width, 4 * width))
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.project = init_to_zero(nn.Linear(width, width))
        self.expand = nn.Identity() if experts else nn.Linear(width, hidden, bias=False)
        self.neighbours = nn.Conv2d(hidden, hidden, 3, padding=1, groups=hidden) if spatial else nn.Identity()
        self.contract = (
            MixtureOfExperts(width, experts, dropout)
            if experts
            else nn.Sequential(nn.SiLU(), nn.Dropout(dropout), init_to_zero(nn.Linear(hidden, width)))
        )
        self.text_stream = TransformerBlock(width, dropout, spatial=False) if two_streams else None

    def forward(
        self, h: Tensor, context: Tensor, text_tokens: Tensor | None = None, attention_mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        stream, modulation = self.text_stream or self, self.modulation(context).chunk(4, dim=-1)
        qkv = self.qkv(apply_adaptive_norm(h, *modulation[:2])).flatten(1, 2)
        if text_tokens is None:
            attended = apply_self_attention(qkv, self.head_count)
        else:
            text_modulation = modulation if stream is self else stream.modulation(context).chunk(4, dim=-1)
            joint_qkv = torch.cat(
                [qkv, stream.qkv(apply_adaptive_norm(text_tokens, *text_modulation[:2]))[:, 0]], dim=1
            )
            attended, attended_text = apply_self_attention(joint_qkv, self.head_count, attention_mask).split(
                [qkv.shape[1], text_tokens.shape[2]], dim=1
            )
            text_tokens = text_tokens + stream.project(attended_text)[:, None]
            text_tokens = text_tokens + stream.contract(
                stream.expand(apply_adaptive_norm(text_tokens, *text_modulation[2:]))
            )
        h = h + self.project(attended).view(h.shape)
        hidden = self.expand(apply_adaptive_norm(h, *modulation[2:]))
        return h + self.contract(self.neighbours(hidden.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)), text_tokens


@networks.register("transformer")
class Transformer(nn.Module):
    """`patch` defaults to the power of two, 8 at most, that leaves about 8 tokens per side.

    Text tokens and patches attend jointly. With `fusion=one-stream` they use the same weights, and with
    `two-stream` separate ones. With `experts`, every other MLP is a mixture of that many experts.
    """

    def __init__(
        self,
        layout: Layout,
        *,
        width: Size = 128,
        depth: Size = 4,
        patch: Size | None = None,
        dropout: Dropout = 0.0,
        fusion: Literal["one-stream", "two-stream"] = "one-stream",
        experts: Annotated[int, Ge(2)] | None = None,
    ):
        super().__init__()
        channels, *size = layout.get_image_shape("transformer")
        self.patch = patch = patch or 2 ** min(max(round(math.log2(max(size) / 8)), 0), 3)
        self.sizes = {"patch": patch}
        rows, columns = (math.ceil(side / patch) for side in size)
        self.context = ConditionEmbedding(layout, width)
        # The 3×3 input and output convolutions overlap patches, which prevents artifacts at their borders.
        self.input = nn.Conv2d(channels * patch**2, width, 3, padding=1)
        self.position_embedding = nn.Parameter(0.02 * torch.randn(rows, columns, width))
        expert_counts = [(experts or 0) * ((depth - index) % 2) for index in range(depth)]
        # Text tokens are not routed, so a block with experts always has a separate text stream.
        has_text_stream = [bool(layout.text and (fusion == "two-stream" or count)) for count in expert_counts]
        self.blocks = nn.ModuleList(
            TransformerBlock(width, dropout, *options) for options in zip(expert_counts, has_text_stream, strict=True)
        )
        self.words = init_to_zero(nn.Linear(layout.text - 1, width)) if layout.text else None
        self.word_embedding = nn.Parameter(torch.randn(width)) if layout.text else None
        self.modulation = init_to_zero(nn.Linear(width, 2 * width))
        self.output = init_to_zero(nn.Conv2d(width, channels * patch**2, 3, padding=1))

    def forward(self, x: Tensor, t: Tensor, **condition: Tensor) -> Tensor:
        context = self.context(t, **condition)[:, None, None]
        patches = functional.pixel_unshuffle(pad_to_multiple(x, self.patch), self.patch)
        h = self.input(patches.contiguous(memory_format=torch.channels_last)).permute(0, 2, 3, 1)
        h = h + self.position_embedding
        text_tokens = attention_mask = None
        if self.words is not None:
            text = condition["text"]
            text_tokens = (
                self.words(functional.layer_norm(text[..., :-1], (text.shape[2] - 1,)))[:, None] + self.word_embedding
            )
            attention_mask = functional.pad(text[..., -1] > 0, (h.shape[1] * h.shape[2], 0), value=True)
        for block in self.blocks:
            h, text_tokens = block(h, context, text_tokens, attention_mask)
        h = apply_adaptive_norm(h, *self.modulation(context).chunk(2, dim=-1))
        output = functional.pixel_shuffle(self.output(h.permute(0, 3, 1, 2)), self.patch)
        return output[..., : x.shape[-2], : x.shape[-1]]
