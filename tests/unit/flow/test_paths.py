import pytest
import torch

import flowzoo
from flowzoo.flow.timesteps import transform_uniform_to_time


@pytest.mark.parametrize("name", ["straight", "cosine"])
def test_path_velocity_matches_finite_difference_and_converts_to_x1(name):
    path, t = flowzoo.paths.build_entry(name), torch.linspace(0.1, 0.9, 5, dtype=torch.float64)
    x0, x1 = torch.randn(2, 5, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    x, velocity = path.interpolate(x0, x1, t)
    torch.testing.assert_close(
        velocity, (path.interpolate(x0, x1, t + 1e-6).x_t - path.interpolate(x0, x1, t - 1e-6).x_t) / 2e-6
    )
    torch.testing.assert_close(path.convert_velocity_to_x1(x, velocity, t), x1)
    torch.testing.assert_close(path.convert_x1_to_velocity(x, x1, t), velocity)


def test_logit_normal_times_have_configured_mean_and_std():
    logits = transform_uniform_to_time(
        (torch.arange(10_000) + 0.5) / 10_000, "logit-normal", mean=-0.4, std=1.5
    ).logit()
    assert (float(logits.mean()), float(logits.std())) == pytest.approx((-0.4, 1.5), abs=0.01)
