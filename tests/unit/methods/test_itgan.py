"""IT-GAN's invertible generator and update schedule."""

import math

import pytest
import torch
from torchdiffeq import odeint

import flowzoo
from flowzoo.generators.neural_ode import NeuralODEGenerator
from flowzoo.nets.gated import GatedMLP
from tests.support.lightning_trainer import build_trainer
from tests.support.tables import make_people_table

REAL_ROWS = make_people_table()[["city", "age", "base", "claims", "member", "name"]]


def build_generator(gate, steps):
    torch.manual_seed(0)
    return NeuralODEGenerator(GatedMLP(size=5, ratio=1.5, gate=gate), [2], [4], steps).double()


@pytest.mark.parametrize("gate", ["time", "learned"])
@pytest.mark.parametrize(("steps", "tolerance"), [(3, 0.1), (64, 3e-4)])
def test_inverse_and_log_density_match_exact_jacobian(gate, steps, tolerance):
    flow, noise = build_generator(gate, steps), torch.randn(4, 5, dtype=torch.float64)
    times = torch.tensor([0.0, 1.0], dtype=torch.float64)
    exact = odeint(lambda t, x: flow.net(x, float(t)), noise, times, rtol=1e-9, atol=1e-9)[-1]
    torch.testing.assert_close(flow(noise), exact, atol=tolerance, rtol=0)
    jacobians = torch.stack([torch.autograd.functional.jacobian(lambda z: flow(z[None])[0], z) for z in noise])
    expected = -(noise.square() + math.log(2 * math.pi)).sum(1) / 2 - jacobians.slogdet()[1]
    inverse = flow.invert_codes(flow(noise).detach(), torch.eye(5, dtype=torch.float64)[:, None].expand(5, 4, 5))
    torch.testing.assert_close(inverse.noise, noise, atol=tolerance, rtol=0)
    torch.testing.assert_close(inverse.log_density, expected, atol=2 * tolerance, rtol=0)


def test_hutchinson_estimator_is_unbiased():
    flow, code = build_generator("time", 3), torch.randn(1, 5, dtype=torch.float64)
    exact = flow.invert_codes(code, torch.eye(5, dtype=torch.float64)[:, None])
    estimate = flow.invert_codes(code.expand(4000, 5), torch.randn(1, 4000, 5, dtype=torch.float64).sign())
    assert estimate.log_density.mean().item() == pytest.approx(exact.log_density.item(), abs=0.01)
    assert estimate.ode_regularization.mean().item() == pytest.approx(exact.ode_regularization.item(), abs=0.01)


def fit_itgan(steps, **options):
    data = flowzoo.TableData(REAL_ROWS, numbers="modes", batch_size=64)
    torch.manual_seed(0)
    method = flowzoo.ITGAN(
        GatedMLP(size=8),
        widths=(32,),
        critic_widths=(32,),
        space=data.space,
        train=flowzoo.Train(optimizer="adamw"),
        **options,
    )
    trainer = build_trainer(max_steps=steps)
    trainer.fit(method, data)
    return method, trainer, data


def test_update_counts_follow_periods():
    method, trainer, _ = fit_itgan(12, critic_period=2, generator_period=3, density_period=6)
    update_counts = [next(iter(optimizer.state.values()))["step"] for optimizer in trainer.optimizers]
    assert (method.progress.step, trainer.global_step, *update_counts) == (12, 12, 12, 4 + 2, 6)


@pytest.mark.slow
def test_density_of_real_rows_increases_with_gamma():
    def compute_density(gamma):
        method, _, data = fit_itgan(40, gamma=gamma, density_period=1)
        code = method.encoder(method.encode_one_hot(data.encoded_examples[:200])).detach()
        return method.generator.invert_codes(code, torch.eye(8)[:, None].expand(8, 200, 8)).log_density.mean()

    assert compute_density(-0.1) < compute_density(0) < compute_density(0.1)


def test_second_fit_updates_the_critic():
    method, _, data = fit_itgan(2)
    weight = method.critic[0].weight.clone()
    build_trainer(max_steps=2).fit(method, data)
    assert not method.critic[0].weight.equal(weight)


def test_default_schedule_ends_at_max_steps():
    data = flowzoo.TableData(REAL_ROWS, numbers="modes", batch_size=64)
    method = flowzoo.ITGAN(GatedMLP(size=8), widths=(8,), critic_widths=(8,), space=data.space)
    build_trainer(max_steps=2).fit(method, data)
    assert (method.progress.steps, method.settings.betas) == (2, (0.5, 0.9))
