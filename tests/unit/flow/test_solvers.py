import math

import pytest
import torch

from flowzoo.flow.solvers import build_time_grid, solve_ode
from flowzoo.generators.base import SamplingConfig
from flowzoo.generators.velocity_field import VelocityField
from tests.support.oracles import GaussianMixture

PATH_NAMES = ["straight", "cosine"]


def compute_exact_endpoints(noise):
    """A 1-D flow is monotonic, so it maps each noise quantile to the same quantile of the mixture."""
    low, high = torch.full_like(noise, -10), torch.full_like(noise, 10)
    for _ in range(60):
        middle = (low + high) / 2
        cdf = 0.3 * torch.special.ndtr((middle + 1) / 0.6) + 0.7 * torch.special.ndtr((middle - 1) / 0.6)
        is_below = cdf < torch.special.ndtr(noise)
        low, high = middle.where(is_below, low), high.where(is_below, middle)
    return low


@torch.no_grad()
def compute_solver_error(solver, steps, path="straight", prediction="velocity"):
    field = VelocityField(GaussianMixture([0.3, 0.7], [[-1.0], [1.0]], 0.6, path, prediction), path, prediction)
    noise = torch.randn(64, 1, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    return float(
        (field.generate(noise, {}, {}, SamplingConfig(solver, steps)) - compute_exact_endpoints(noise)).abs().mean()
    )


@pytest.mark.parametrize("path", PATH_NAMES)
@pytest.mark.parametrize(("solver", "order"), [("euler", 1), ("multistep", 2), ("midpoint", 2), ("heun", 2)])
def test_solver_has_expected_convergence_order(solver, order, path):
    error_ratio = compute_solver_error(solver, 64, path) / compute_solver_error(solver, 128, path)
    assert math.log2(error_ratio) == pytest.approx(order, abs=0.15)


@pytest.mark.parametrize("path", PATH_NAMES)
@pytest.mark.parametrize("prediction", ["velocity", "data"])
@pytest.mark.parametrize("solver", ["multistep", "predictor-corrector", "midpoint", "heun", "dopri5"])
def test_solution_converges_to_closed_form(solver, path, prediction):
    assert compute_solver_error(solver, 64, path, prediction) < 1e-3


@pytest.mark.parametrize(("solver", "error_constant"), [("multistep", -5 / 12), ("predictor-corrector", 1 / 12)])
def test_error_constant_matches_theory(solver, error_constant):
    # For dx/dt = 3t²x, the first step's error is of third order, and the relative error is C·h²·∫ x'''/x dt.
    steps, x = 2000, torch.ones(1, dtype=torch.float64)
    error = float(solve_ode(lambda x, t: 3 * t**2 * x, x, build_time_grid(0, 1, steps), solver).log()) - 1
    integral = 6 + 54 / 4 + 27 / 7
    assert error * steps**2 == pytest.approx(error_constant * integral, rel=0.05)


def test_single_euler_step_is_independent_of_prediction_type():
    assert compute_solver_error("euler", 1, prediction="data") == pytest.approx(compute_solver_error("euler", 1))


@pytest.mark.parametrize("solver", ["euler", "multistep", "predictor-corrector", "midpoint", "heun"])
def test_estimated_nfe_equals_velocity_call_count(solver):
    times = []
    solve_ode(lambda x, t: times.append(t) or x, torch.ones(1, 1), build_time_grid(0, 1, 5), solver)
    assert SamplingConfig(solver, 5).estimate_nfe() == len(times)
