"""Adaptive instance noise, which keeps distribution matching from adding high-frequency noise to images.

An imperfect teacher's field tolerates high-frequency noise that its samples do not have, and distribution matching
drives the generator to produce that noise. Adding it to the fields' inputs removes the incentive. An integral
controller sets the level at which the generator's images are as smooth as the teacher's.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

SATURATION_THRESHOLD = 0.98  # Pixels of at least this magnitude count as black or white.
CONTROLLER_GAIN = 0.005  # the change of `noise_std` in a step in which the energy is twice its target


def compute_high_frequency_energy(images: Tensor) -> Tensor:
    """Return each image's mean absolute response to a 2×2 checkerboard filter, which ignores axis-aligned edges."""
    return images.diff(dim=-1).diff(dim=-2).abs().flatten(1).mean(1)


class InstanceNoise(nn.Module):
    """Adds Gaussian noise with a controlled standard deviation of at most `max_std`."""

    noise_std: Tensor
    target_energy: Tensor  # that of the teacher's samples

    def __init__(self, max_std: float) -> None:
        super().__init__()
        self.max_std = max_std
        self.energy_sums: list[Tensor] = []
        self.register_buffer("noise_std", torch.zeros(()))
        self.register_buffer("target_energy", torch.ones(()))

    def set_target_energy(self, energy: Tensor) -> None:
        """Set the controller's target."""
        self.target_energy.copy_(energy.clamp_min(1e-6))

    def record_energy(self, images: Tensor) -> None:
        """Accumulate the energy of a micro-batch of generated images."""
        self.energy_sums.append(compute_high_frequency_energy(images.detach()).sum())

    def update_noise_std(self, all_reduce_sum: Callable[[Tensor], Tensor], image_count: int) -> None:
        """Apply one controller step, after all ranks together have recorded `image_count` images."""
        mean_energy = all_reduce_sum(torch.stack(self.energy_sums).sum()) / image_count
        self.noise_std.add_(CONTROLLER_GAIN * (mean_energy / self.target_energy - 1)).clamp_(0, self.max_std)
        self.energy_sums.clear()

    def forward(self, images: Tensor, noise: Tensor) -> Tensor:
        """Add the scaled standard normal `noise` to the unsaturated pixels."""
        return images + self.noise_std * noise * (images.abs() < SATURATION_THRESHOLD)
