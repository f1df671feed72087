"""Non-leaking augmentation (arXiv 2206.00364): transforms are a condition, which is the identity in sampling.

Only lossless transforms are used: rotations and color changes leak into the samples of small networks.
"""

import numpy as np
import torch
from torch import Tensor

SHIFT_STD = 1 / 8  # of the side length
AUTO_PROBABILITY, AUTO_EPOCHS = 0.5, (15, 45)  # `auto` rises from 0 to the probability between these epochs
# The probability falls to 0 between these remainders of the budget, so that training ends on untransformed images.
TAPER_FRACTIONS, MAX_TAPER_EPOCHS = (0.15, 0.35), (30, 70)


def compute_probability(setting: float | str, epoch: float, budget_fraction: float) -> float:
    """Return the probability of each transform for the `data.augment` value `setting`."""
    peak = np.interp(epoch, AUTO_EPOCHS, (0, AUTO_PROBABILITY)) if isinstance(setting, str) else setting
    remaining_epochs = epoch * (1 - budget_fraction) / max(budget_fraction, 1e-9)
    taper = max(
        np.interp(1 - budget_fraction, TAPER_FRACTIONS, (0, 1)), np.interp(remaining_epochs, MAX_TAPER_EPOCHS, (0, 1))
    )
    return float(peak * taper)


def sample_transforms(rng: np.random.Generator, count: int, probability: float, size: tuple[int, ...]) -> np.ndarray:
    """Return `count` transforms for images of `size`, (height, width), with shape (count, 3).

    The columns are 1 for a horizontal flip, and the vertical and horizontal shift in whole pixels. Zeros are the
    identity.
    """
    is_flipped, is_shifted = rng.random((2, count, 1)) < probability
    shifts = np.round(is_shifted * rng.standard_normal((count, 2)) * SHIFT_STD * np.array(size))
    return np.hstack([is_flipped, shifts]).astype(np.int64)


def encode_transforms(transforms: np.ndarray, size: tuple[int, ...]) -> Tensor:
    """Return the network's condition, in which shifts are standardized."""
    return torch.tensor(transforms / [1, *(SHIFT_STD * side for side in size)], dtype=torch.float32)


def apply_transforms(x: Tensor, transforms: np.ndarray) -> Tensor:
    """Flip and shift the images `x`, of shape (count, channels, height, width). Borders are reflected."""
    if not transforms.any():
        return x
    for dimension, flips, shifts in ((2, 0, transforms[:, 1:2]), (3, transforms[:, :1], transforms[:, 2:])):
        side = x.shape[dimension]
        positions = (np.where(flips, np.arange(side)[::-1], np.arange(side)) + shifts) % (2 * side)
        indices = torch.from_numpy(np.minimum(positions, 2 * side - 1 - positions)).to(x.device, non_blocking=True)
        x = x.gather(dimension, (indices[:, None, :, None] if dimension == 2 else indices[:, None, None]).expand_as(x))
    return x
