"""The codec of images in pixel space."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flowzoo.codecs.base import Codec
from flowzoo.utils.errors import FlowzooError
from flowzoo.utils.registry import codec_types


@codec_types.register("pixels")
class Pixels(Codec):
    """Maps uint8 images (batch_size, height, width, channels) to floats in [-1, 1] with channels first.

    Args:
        shape: (channels, height, width).
    """

    modality = "image"
    sample_suffix = ".png"
    value_range = (-1.0, 1.0)

    def __init__(self, shape: Sequence[int]) -> None:
        self.shape = tuple(shape)

    def get_config(self) -> dict[str, Any]:
        return {"shape": list(self.shape)}

    @property
    def example_shape(self) -> tuple[int, ...]:
        return (*self.shape[1:], self.shape[0])

    def encode(self, values: np.ndarray) -> Tensor:
        channels_first = np.array(values.transpose(0, 3, 1, 2), dtype=np.float32, order="C")
        return torch.from_numpy(channels_first).div_(127.5).sub_(1)

    def decode(self, x: Tensor) -> np.ndarray:
        """Clamp and round, so that metrics are computed on the values that a PNG file stores."""
        levels = ((x.float() + 1) * 127.5).round_().clamp_(0, 255)
        return levels.to(torch.uint8).permute(0, 2, 3, 1).contiguous().cpu().numpy()

    def encode_for_likelihood(self, values: np.ndarray, noise: Tensor) -> tuple[Tensor, float]:
        if values.dtype != np.uint8:
            raise FlowzooError(f"`data` must contain uint8 images, got dtype {values.dtype}.")
        x = self.encode(values).to(noise.device) + (torch.special.ndtr(noise) - 0.5) / 127.5
        return x, math.prod(self.shape) * math.log(127.5)
