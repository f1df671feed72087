"""The log-density of a flow: log p(x1) = log N(x0) − ∫ div u dt."""

import math
from typing import Protocol

import torch
from torch import Tensor

from flowzoo.flow.paths import Path
from flowzoo.flow.solvers import build_time_grid, solve_ode


class Flow(Protocol):
    """A velocity field along `path` that is defined for times in `interval`."""

    path: Path
    interval: tuple[float, float]

    def __call__(self, x: Tensor, t: Tensor, condition: dict[str, Tensor], /) -> Tensor: ...


def compute_divergence(velocity: Tensor, x: Tensor, probe: Tensor | None) -> Tensor:
    """Return the Jacobian trace for flat examples: exact, or Hutchinson's estimate along `probe`."""
    directions = [probe] if probe is not None else (row.expand_as(x) for row in torch.eye(x.shape[1]).to(x))
    trace = x.new_zeros(len(x))
    for direction in directions:
        trace += (torch.autograd.grad(velocity, x, direction, retain_graph=True)[0] * direction).sum(1)
    return trace


def compute_log_density(
    field: Flow, x1: Tensor, condition: dict[str, Tensor], solver: str, steps: int, probe: Tensor | None = None
) -> Tensor:
    """Return log p(x1) in nats, with shape (batch_size,).

    `probe` is unit-variance noise of shape (batch_size, example_size). Without it, the divergence is exact.
    """

    def compute_derivative(state: Tensor, t: float) -> Tensor:
        with torch.enable_grad():
            x = state[:, :-1].clone().requires_grad_()
            velocity = field(x.view(x1.shape), x.new_full((len(x),), t), condition).reshape(x.shape)
            return torch.cat([velocity.detach(), compute_divergence(velocity, x, probe)[:, None]], dim=1)

    # Lightning validates in inference mode, which disables autograd.
    with torch.inference_mode(False), torch.no_grad():
        condition = {name: value.clone() for name, value in condition.items()}
        # If the interval ends at t < 1, the data is scaled by b(t).
        scale = field.path.compute_coefficients(x1.new_tensor(field.interval[1]))[1]
        initial_state = torch.cat([scale * x1.reshape(len(x1), -1), x1.new_zeros(len(x1), 1)], dim=1)
        final_state = solve_ode(
            compute_derivative, initial_state, build_time_grid(*field.interval[::-1], steps), solver
        )
    noise_std = field.path.compute_marginal_std(x1.new_tensor(field.interval[0]))
    x0, log_density_change = final_state[:, :-1] / noise_std, final_state[:, -1]
    return log_density_change + ((scale / noise_std).log() - (x0.square() + math.log(2 * math.pi)) / 2).sum(1)
