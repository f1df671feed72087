"""Sampling noise. The noise of sample i depends only on the seed and i, on any device."""

import numpy as np
import torch
from torch import Tensor

NOISE_BLOCK_SIZE = 64  # consecutive samples that use one RNG


def sample_noise(indices: range, shape: tuple[int, ...], seed: int) -> tuple[Tensor, Tensor]:
    """Return Gaussian noise (len(indices), *shape), and uniform values (len(indices),) that select the labels."""
    normals, uniforms = [], []
    for block in range(indices.start // NOISE_BLOCK_SIZE, (indices.stop - 1) // NOISE_BLOCK_SIZE + 1):
        # NumPy uses all bits of the seed. torch uses 32, so blocks would collide in large runs.
        rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=[block]))
        count = min(NOISE_BLOCK_SIZE, indices.stop - block * NOISE_BLOCK_SIZE)
        uniforms.append(rng.random(NOISE_BLOCK_SIZE, dtype=np.float32)[:count])
        normals.append(rng.standard_normal((count, *shape), dtype=np.float32))
    offset = indices.start % NOISE_BLOCK_SIZE
    return torch.from_numpy(np.concatenate(normals)[offset:]), torch.from_numpy(np.concatenate(uniforms)[offset:])
