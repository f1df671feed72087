"""The codec of images in the latent space of a diffusers VAE."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from flowzoo.codecs.base import Codec
from flowzoo.codecs.pixels import Pixels
from flowzoo.utils.errors import FlowzooError
from flowzoo.utils.pretrained import load_component, pin_component
from flowzoo.utils.registry import codec_types

# Image values in one VAE call, by device type. The activations are several hundred times larger.
MAX_CHUNK_VALUES = {"cpu": 2**19, "cuda": 2**23}


@codec_types.register("latents")
class LatentCodec(Codec):
    """Encodes images with a frozen VAE, which is stored by reference and loaded on first use.

    Args:
        vae: `hf:OWNER/NAME@COMMIT` or a directory.
        weights: The hash of the weights in a directory.
        images: The image shape (channels, height, width).
        shape: The latent shape (channels, height, width).
    """

    modality = "image"
    sample_suffix = ".png"

    def __init__(self, vae: str, weights: str, images: Sequence[int], shape: Sequence[int]) -> None:
        self.source, self.weights, self.pixels, self.shape = vae, weights, Pixels(images), tuple(shape)
        self.device = torch.device("cpu")  # used by `encode`

    @classmethod
    def fit(cls, vae: str, images: Sequence[int]) -> Self:
        """Pin `vae`, a VAE or a pipeline that contains one, and compute the latent shape for the shape `images`."""
        codec = cls(*pin_component(vae, "vae"), images, ())
        config = codec.vae.config
        factor = 2 ** (len(config.block_out_channels) - 1)
        if images[0] != config.in_channels or any(side % factor for side in images[1:]):
            raise FlowzooError(
                f"data.vae requires images with {config.in_channels} channels, whose sides are multiples of {factor}, "
                f"got shape {tuple(images)}. Set data.channels and data.size."
            )
        codec.shape = (config.latent_channels, images[1] // factor, images[2] // factor)
        return codec

    def get_config(self) -> dict[str, Any]:
        return {
            "vae": self.source,
            "weights": self.weights,
            "images": list(self.pixels.shape),
            "shape": list(self.shape),
        }

    @property
    def example_shape(self) -> tuple[int, ...]:
        return self.pixels.example_shape

    @property
    def example_codec(self) -> Codec:
        return self.pixels

    @property
    def pretrained_sources(self) -> dict[str, str]:
        return {"vae": self.source}

    @cached_property
    def vae(self) -> Any:
        """The `AutoencoderKL`."""
        from diffusers import AutoencoderKL

        return load_component(AutoencoderKL, self.source, "vae", self.weights).float()

    @cached_property
    def decode_flops(self) -> int:
        from torch.utils.flop_counter import FlopCounterMode

        vae = self.vae  # Load the weights outside the meta device context.
        with torch.device("meta"), FlopCounterMode(display=False) as counter:
            type(vae).from_config(vae.config).requires_grad_(False).decode(torch.zeros(1, *self.shape))
        return int(counter.get_total_flops())

    def set_device(self, device: torch.device) -> None:
        self.device = device

    def _apply_in_chunks(self, convert: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        self.vae.to(x.device)
        chunk_size = max(MAX_CHUNK_VALUES.get(x.device.type, 2**21) // math.prod(self.pixels.shape), 1)
        with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
            return torch.cat([convert(chunk) for chunk in x.float().split(chunk_size)])

    def encode(self, values: np.ndarray) -> Tensor:
        """Return the normalized posterior mean."""
        config, x = self.vae.config, self.pixels.encode(values).to(self.device)
        means = self._apply_in_chunks(lambda chunk: self.vae.encode(chunk).latent_dist.mode(), x)
        return ((means - (config.shift_factor or 0)) * config.scaling_factor).cpu()

    def decode(self, x: Tensor) -> np.ndarray:
        config = self.vae.config
        latents = x / config.scaling_factor + (config.shift_factor or 0)
        return self.pixels.decode(self._apply_in_chunks(lambda chunk: self.vae.decode(chunk).sample, latents))
