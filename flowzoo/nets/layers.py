"""Building blocks of the networks: the input layout, embeddings, attention and padding."""

import math
from dataclasses import dataclass
from typing import Annotated, TypeVar

import torch
from annotated_types import Gt, Interval
from torch import Tensor, nn
from torch.nn import functional

from flowzoo.utils.errors import FlowzooError

Layer = TypeVar("Layer", nn.Linear, nn.Conv2d)
Size = Annotated[int, Gt(0)]
Dropout = Annotated[float, Interval(ge=0, lt=1)]
AUGMENTATION_KEY, AUGMENTATION_WIDTH = "augmentation", 3  # a condition of training only; its absence means zeros


@dataclass(frozen=True)
class Layout:
    """The inputs of a network. It is the first argument of every registered network.

    Attributes:
        shape: The shape of one example, such as (channels, height, width).
        classes: The number of classes. `label` ranges from 0 to `classes`, and the last value means no label.
        vector: The width of `vector`, a continuous condition, or 0.
        span: Whether the network takes `span`, MeanFlow's time interval.
        text: The width of each token of `text`, a prompt embedding, or 0.
    """

    shape: tuple[int, ...]
    classes: int = 0
    vector: int = 0
    span: bool = False
    text: int = 0

    def get_image_shape(self, network_name: str) -> tuple[int, int, int]:
        """Return (channels, height, width), or raise an error that names `network_name`."""
        if len(self.shape) != 3:
            raise FlowzooError(
                f"The network '{network_name}' needs examples of shape (channels, height, width), "
                f"not {self.shape}. Use network.name=mlp."
            )
        return self.shape[0], self.shape[1], self.shape[2]


def init_to_zero(layer: Layer) -> Layer:
    """Set the parameters of `layer` to zero, and return it."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def pad_to_multiple(x: Tensor, multiple: int) -> Tensor:
    """Pad the bottom and right of images; the caller crops its output back."""
    bottom, right = -x.shape[-2] % multiple, -x.shape[-1] % multiple
    return functional.pad(x, (0, right, 0, bottom)) if bottom or right else x


def pool_text_tokens(text: Tensor) -> Tensor:
    """Average `text`, (batch, tokens, width), over tokens. Its last channel is 0 for padding and 1 otherwise."""
    return text.sum(1) / text[..., -1:].sum(1).clamp_min(1)


def is_running_statistic(name: str) -> bool:
    """Return whether the buffer `name` is a running statistic, which the EMA averages like a parameter."""
    return name.endswith(("running_mean", "running_var"))


def apply_self_attention(qkv: Tensor, head_count: int, attention_mask: Tensor | None = None) -> Tensor:
    """Map (batch, tokens, 3 * width) to (batch, tokens, width). Keys where `attention_mask` is false are ignored."""
    query, key, value = qkv.unflatten(-1, (3, head_count, -1)).permute(2, 0, 3, 1, 4)
    mask = None if attention_mask is None else attention_mask[:, None, None]
    return functional.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2).flatten(2)


def count_heads(width: int) -> int:
    """Return the largest head count that divides `width` with 32 or more channels per head (64 from width 256)."""
    max_head_count = max(1, width // (32 if width < 256 else 64))
    return next(count for count in range(max_head_count, 0, -1) if width % count == 0)


class ConditionEmbedding(nn.Module):
    """Embeds the time and the condition as one vector per example."""

    frequencies: Tensor
    augmentation_basis: Tensor
    takes_augmentation = True

    def __init__(self, layout: Layout, width: int) -> None:
        super().__init__()
        # Low frequencies keep the field smooth in t, which few-step solvers and MeanFlow rely on.
        self.register_buffer("frequencies", torch.logspace(0, math.log10(30), 16), persistent=False)
        # A fixed cosine basis, so that `data.augment` adds no weights and applies to any stored model.
        angles = torch.outer(torch.arange(1, AUGMENTATION_WIDTH + 1), torch.linspace(0, math.pi, width))
        self.register_buffer("augmentation_basis", angles.cos() / 2, persistent=False)
        self.time_embedding = nn.Linear(32, width)
        self.span_embedding = nn.Linear(32, width) if layout.span else None
        self.label_embedding = nn.Embedding(layout.classes + 1, width) if layout.classes else None
        self.vector_embedding = nn.Linear(layout.vector, width) if layout.vector else None
        # Zero initialization ignores directions that no training caption spans, which helps with unseen prompts.
        self.text_embedding = init_to_zero(nn.Linear(layout.text, width)) if layout.text else None
        self.mix = nn.Sequential(nn.SiLU(), nn.Linear(width, width), nn.SiLU())

    def embed_sinusoidal(self, t: Tensor) -> Tensor:
        angles = t[:, None] * self.frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=1)

    def forward(self, t: Tensor, **condition: Tensor) -> Tensor:
        context = self.time_embedding(self.embed_sinusoidal(t))
        if self.span_embedding is not None:
            context = context + self.span_embedding(self.embed_sinusoidal(condition["span"]))
        if self.label_embedding is not None:
            context = context + self.label_embedding(condition["label"])
        if self.vector_embedding is not None:
            context = context + self.vector_embedding(condition["vector"])
        if self.text_embedding is not None:
            context = context + self.text_embedding(pool_text_tokens(condition["text"]))
        if AUGMENTATION_KEY in condition:
            context = context + condition[AUGMENTATION_KEY] @ self.augmentation_basis
        return self.mix(context)


def apply_adaptive_norm(h: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """Apply layer normalization over the last dimension, then a conditional scale and shift."""
    return torch.addcmul(shift, functional.layer_norm(h, h.shape[-1:]), 1 + scale)
