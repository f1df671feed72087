"""The instance-noise controller."""

import numpy as np
import pytest
import torch

from flowzoo.methods.distillation.instance_noise import InstanceNoise, compute_high_frequency_energy


def test_instance_noise_std_tracks_excess_energy():
    noise = torch.randn(64, 1, 32, 32, generator=torch.Generator().manual_seed(0))
    assert float(compute_high_frequency_energy(0.1 * noise).mean()) == pytest.approx(
        0.2 * (2 / np.pi) ** 0.5, rel=0.02
    )  # E|N(0, 0.2²)|
    instance_noise, levels = InstanceNoise(0.1), []
    instance_noise.set_target_energy(compute_high_frequency_energy(0.1 * noise).mean())
    for std in (0.1, 0.15, 0.05):
        for _ in range(100):
            instance_noise.record_energy(std * noise)
            instance_noise.update_noise_std(lambda total: total, len(noise))
        levels.append(instance_noise(torch.tensor([-1.0, 0, 1]), torch.ones(3)).tolist())
    np.testing.assert_allclose(levels, [[-1, 0, 1], [-1, 0.1, 1], [-1, 0, 1]], atol=1e-6)
