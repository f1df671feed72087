"""Distributions of the training time."""

import math
from typing import Literal

import torch
from torch import Tensor

TimeDistribution = Literal["uniform", "logit-normal"]


def transform_uniform_to_time(quantiles: Tensor, name: TimeDistribution, mean: float = 0.0, std: float = 1.0) -> Tensor:
    """Map uniform `quantiles` to times. For "logit-normal", logit(t) is normal with `mean` and `std`."""
    if name == "uniform":
        return quantiles
    normal = math.sqrt(2) * torch.erfinv(2 * quantiles.clamp(1e-6, 1 - 1e-6) - 1)  # ndtri has no MPS kernel.
    return (mean + std * normal).sigmoid()
