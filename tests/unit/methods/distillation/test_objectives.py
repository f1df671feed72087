"""The objectives' gradients, compared with closed forms for Gaussians."""

import pytest
import torch
from torch import nn

import flowzoo
from flowzoo import Play, Sampler, Space, objectives
from flowzoo.codecs.arrays import StandardizingCodec
from flowzoo.generators.base import SamplingConfig
from flowzoo.generators.velocity_field import VelocityField
from tests.support.oracles import GaussianMixture, build_two_gaussians


class Affine(nn.Module):
    """With prediction="data", the generator G(z) = mean + std·z."""

    def __init__(self, mean, std):
        super().__init__()
        self.mean, self.std = nn.Parameter(torch.tensor(mean).double()), nn.Parameter(torch.tensor(std).double())

    def forward(self, x, t):
        return self.mean + self.std * x


def build_gaussian_distillation(objective):
    """Return a method with teacher N(1, 0.5²), generator N(−0.5, 1.5²), and the optimal fake field."""
    teacher = Sampler(
        VelocityField(GaussianMixture([1.0], [[1.0]], 0.5)),
        Space(StandardizingCodec.build_identity((1,))),
        SamplingConfig(),
    )
    method = flowzoo.Distillation(teacher, objective=objective)
    method.generator.net, method.generator.prediction = Affine(-0.5, 1.5), "data"
    method.fake.net = GaussianMixture([1.0], [[-0.5]], 1.5).requires_grad_(False)
    return method


def create_exact_noise():
    """Return four pairs (z, x0) with the first two moments of independent Gaussians, exact for quadratic losses."""
    return torch.tensor([[1.0, 1], [1, -1], [-1, 1], [-1, -1]]).double().split(1, dim=1)


@pytest.mark.parametrize("t", [0.2, 0.7])
@pytest.mark.parametrize("objective", ["uid", {"name": "realuid", "alpha": 1, "beta": 1}])
def test_uid_gradient_matches_closed_form_field_distance(objective, t):
    method = build_gaussian_distillation(objective)
    method.compute_generator_loss(
        *create_exact_noise(), torch.full((4,), t, dtype=torch.float64), {}, None
    ).mean().backward()
    mean, std = (torch.tensor(value, dtype=torch.float64, requires_grad=True) for value in (-0.5, 1.5))

    def compute_slope(s):  # The field of N(m, s²) is m + slope·(x − t·m).
        return (t * s**2 - (1 - t)) / ((1 - t) ** 2 + (t * s) ** 2)

    center_error = 1 + compute_slope(0.5) * t * (mean - 1) - mean
    distance = center_error**2 + (compute_slope(0.5) - compute_slope(std)) ** 2 * ((1 - t) ** 2 + (t * std) ** 2)
    net = method.generator.net
    torch.testing.assert_close((net.mean.grad, net.std.grad), torch.autograd.grad(distance, (mean, std)))
    assert all(
        parameter.grad is None for field in (method.fake, method.teacher.field) for parameter in field.parameters()
    )


def test_dmd_gradient_is_normalized_field_difference():
    method, (z, x0), t = (
        build_gaussian_distillation("dmd"),
        create_exact_noise(),
        torch.full((4,), 0.4, dtype=torch.float64),
    )
    sample = (1.5 * z - 0.5).requires_grad_()
    method.objective.generator_loss(method.build_play(sample, x0, t, {}, None)).sum().backward()
    x = 0.6 * x0 + 0.4 * sample
    teacher, fake = method.teacher.field.net(x, t), method.fake.net(x, t)
    torch.testing.assert_close(sample.grad, (fake - teacher) / (sample - x0 - teacher).abs())


def test_realuid_fake_gradient_is_zero_at_optimum():
    objective, (x1, x0), t = (
        objectives.get("realuid")(0.8, 0.7),
        create_exact_noise(),
        torch.full((4,), 0.3, dtype=torch.float64),
    )
    exact = GaussianMixture([1.0], [[0.0]], 1.0)
    gain = torch.ones((), dtype=torch.float64, requires_grad=True)
    x, v = 0.7 * x0 + 0.3 * x1, x1 - x0
    objective.fake_loss(Play(x1, x, v, t, exact, lambda x, t: gain * exact(x, t), (x, v))).mean().backward()
    assert float(gain.grad) == pytest.approx(0, abs=1e-12)


@pytest.mark.parametrize("objective", ["uid", "realuid", "sid"])
def test_generator_gradient_flows_through_both_field_inputs(objective):
    def compute_gradient(blocked):
        method = build_gaussian_distillation(objective)
        for name, field in (("teacher", method.teacher.field), ("fake", method.fake)):
            if name == blocked:
                field.net.register_forward_pre_hook(lambda _, inputs: (inputs[0].detach(), inputs[1]))
        method.compute_generator_loss(*create_exact_noise(), torch.full((4,), 0.4).double(), {}, None).mean().backward()
        return round(float(method.generator.net.std.grad), 6)

    assert len(set(map(compute_gradient, (None, "teacher", "fake")))) == 3


def test_teacher_velocity_uses_guidance_and_labels():
    mixture, space = (
        build_two_gaussians(path="cosine"),
        Space(StandardizingCodec.build_identity((2,)), ("left", "right"), (3, 7)),
    )
    teacher = Sampler(VelocityField(mixture, "cosine"), space, SamplingConfig())
    method = flowzoo.Distillation(teacher, guidance=3)
    x0, sample, t, label = torch.randn(4, 2), torch.randn(4, 2), torch.rand(4), torch.tensor([0, 1, 0, 1])
    play = method.build_play(sample, x0, t, {"label": label}, None)
    angle = t[:, None] * torch.pi / 2
    torch.testing.assert_close(play.x, angle.cos() * x0 + angle.sin() * sample)
    baseline = mixture(play.x, t)
    torch.testing.assert_close(play.teacher(play.x, t), baseline + 3 * (mixture(play.x, t, label) - baseline))
    torch.testing.assert_close(method.generator(x0, {"label": label}), mixture.means[label].float())  # the class mean
