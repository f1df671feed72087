import torch

from flowzoo.generators.base import SamplingConfig
from flowzoo.generators.velocity_field import VelocityField
from tests.support.oracles import GaussianMixture, build_two_gaussians


def test_guidance_extrapolates_from_unconditional_velocity():
    x = torch.randn(8, 2, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    mixture, t = build_two_gaussians(), torch.full((8,), 0.4)
    label, null = torch.zeros(8, dtype=torch.int64), torch.full((8,), 2)
    expected = mixture(x, t) + 3 * (mixture(x, t, label) - mixture(x, t))
    torch.testing.assert_close(
        VelocityField(mixture).compute_guided_velocity(x, t, {"label": label}, {"label": null}, 3), expected
    )


def test_steering_by_linear_log_likelihood_shifts_gaussian_in_proportion_to_strength():
    field, sampling = VelocityField(GaussianMixture([1.0], [[0.0]], 1.0)), SamplingConfig("midpoint", 64)
    noise = torch.linspace(-1, 1, 5, dtype=torch.float64)[:, None]
    unsteered = field.generate(noise, {}, {}, sampling)
    shift, doubled = (
        field.generate_steered(noise, {}, {}, sampling, lambda x: x[:, 0], strength) - unsteered for strength in (1, 2)
    )
    # N(0, 1)·exp(x) is proportional to N(1, 1). The clamped divisor near t = 0 reduces the shift.
    assert ((shift > 0.8) & (shift < 1)).all()
    torch.testing.assert_close(doubled, 2 * shift)
