"""The codec of real-valued arrays: invertible standardization without clamping."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from flowzoo.codecs.base import Codec
from flowzoo.utils.errors import FlowzooError
from flowzoo.utils.registry import codec_types


@codec_types.register("standardised")
class StandardizingCodec(Codec):
    """Computes (x − mean) / scale elementwise. A constant element has scale 0 and is decoded exactly.

    Args:
        mean: The mean, with the shape of one example.
        scale: The standard deviation, with the same shape.
        dtype: The NumPy dtype of decoded examples.
    """

    def __init__(self, mean: Tensor, scale: Tensor, dtype: str = "float32") -> None:
        self.mean, self.scale, self.dtype = mean.double().numpy(), scale.double().numpy(), dtype
        self.shape = tuple(mean.shape)

    @classmethod
    def build_identity(cls, shape: Sequence[int]) -> Self:
        """Return a codec that leaves examples of `shape` unchanged."""
        return cls(torch.zeros(*shape), torch.ones(*shape))

    @classmethod
    def fit(cls, chunks: Iterable[np.ndarray]) -> Self:
        """Compute the mean and standard deviation in one pass over `chunks`, each (chunk_size, *shape)."""
        origin, count, total, squared_total = np.zeros(()), 0, 0.0, 0.0
        for chunk in chunks:
            # Offsets from the first example keep the sums exact for constants and accurate for large means.
            origin = origin if count else chunk[0].astype(np.float64)
            offsets = chunk - origin
            count += len(chunk)
            total, squared_total = total + offsets.sum(0), squared_total + (offsets**2).sum(0)
            dtype = np.result_type(chunk.dtype, np.float32).name
        variance = np.maximum(squared_total / count - (total / count) ** 2, 0)
        return cls(torch.tensor(origin + total / count), torch.tensor(np.sqrt(variance)), dtype)

    def is_compatible_with(self, fitted: Codec) -> bool:
        """Require the new data to lie within 4 standard deviations, and to have at least a tenth of the scale."""
        assert isinstance(fitted, StandardizingCodec)
        is_in_range = abs(fitted.mean - self.mean) + fitted.scale <= 4 * self.scale
        return bool((is_in_range & (fitted.scale >= self.scale / 10)).all())

    def build_metric_codec(self) -> Codec:
        """Assign the median scale to constant dimensions. With scale 0, every sample would match them."""
        is_varying = self.scale > 0
        median_scale = np.median(self.scale[is_varying]) if is_varying.any() else 1.0
        min_scale = 1e-4 * abs(self.mean)  # above float32's rounding error
        scale = np.where(is_varying, self.scale, np.maximum(median_scale, min_scale))
        return StandardizingCodec(torch.tensor(self.mean), torch.tensor(scale), self.dtype)

    def get_config(self) -> dict[str, Any]:
        return {"mean": torch.tensor(self.mean), "scale": torch.tensor(self.scale), "dtype": self.dtype}

    def encode(self, values: np.ndarray) -> Tensor:
        standardized = (values - self.mean) / np.where(self.scale > 0, self.scale, np.inf)
        return torch.from_numpy(standardized.astype(np.float32))

    def decode(self, x: Tensor) -> np.ndarray:
        return (x.cpu().double().numpy() * self.scale + self.mean).astype(self.dtype)

    def encode_for_likelihood(self, values: np.ndarray, noise: Tensor) -> tuple[Tensor, float]:
        if constant_count := int((self.scale == 0).sum()):
            raise FlowzooError(f"The training data has {constant_count} constant values, so it has no density.")
        return self.encode(values).to(noise.device), float(np.log(self.scale).sum())
