"""ODE solvers for dx/dt = velocity(x, t)."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from flowzoo.utils.registry import Configurable, solvers

Velocity = Callable[[Tensor, float], Tensor]
ADAPTIVE_TOLERANCE = 1e-5
TYPICAL_ADAPTIVE_NFE = 100


class Solver(Configurable):
    """An ODE solver. A subclass implements `take_step` or `integrate`, and is registered in `flowzoo.solvers`.

    Attributes:
        nfe_per_step: The number of velocity evaluations in one step.
        is_adaptive: Whether the solver selects its step sizes. It then receives only the first and last time.
    """

    nfe_per_step: ClassVar[int] = 1
    is_adaptive: ClassVar[bool] = False

    def take_step(self, velocity: Velocity, x: Tensor, t: float, step_size: float) -> Tensor:
        """Advance `x`, of shape (batch_size, ...), from `t` to `t + step_size`. `step_size` may be negative."""
        raise NotImplementedError(f"{type(self).__name__} must implement `take_step` or `integrate`.")

    def integrate(self, velocity: Velocity, x: Tensor, times: Sequence[float]) -> Tensor:
        """Return the state at `times[-1]`, given the state `x` at `times[0]`."""
        for t, next_time in pairwise(times):
            x = self.take_step(velocity, x, t, next_time - t)
        return x

    def estimate_nfe(self, steps: int) -> int:
        """Return the number of velocity evaluations in `steps` steps."""
        return TYPICAL_ADAPTIVE_NFE if self.is_adaptive else steps * self.nfe_per_step


@solvers.register("euler")
class EulerSolver(Solver):
    """The first-order explicit Euler method."""

    def take_step(self, velocity: Velocity, x: Tensor, t: float, step_size: float) -> Tensor:
        return x + step_size * velocity(x, t)


@solvers.register("midpoint")
class MidpointSolver(Solver):
    """The second-order explicit midpoint method."""

    nfe_per_step = 2

    def take_step(self, velocity: Velocity, x: Tensor, t: float, step_size: float) -> Tensor:
        return x + step_size * velocity(x + step_size / 2 * velocity(x, t), t + step_size / 2)


@solvers.register("heun")
class HeunSolver(Solver):
    """Heun's second-order method."""

    nfe_per_step = 2

    def take_step(self, velocity: Velocity, x: Tensor, t: float, step_size: float) -> Tensor:
        initial = velocity(x, t)
        return x + step_size / 2 * (initial + velocity(x + step_size * initial, t + step_size))


@solvers.register("multistep")
class AdamsBashforthSolver(Solver):
    """The two-step Adams–Bashforth method: second order with one evaluation per step."""

    def integrate(self, velocity: Velocity, x: Tensor, times: Sequence[float]) -> Tensor:
        previous, previous_step_size = None, 0.0
        for t, next_time in pairwise(times):
            current, step_size = velocity(x, t), next_time - t
            if previous is None:
                x = x + step_size * current
            else:
                x = x + step_size * (current + step_size / (2 * previous_step_size) * (current - previous))
            previous, previous_step_size = current, step_size
        return x


@solvers.register("predictor-corrector")
class PredictorCorrectorSolver(Solver):
    """Adams–Bashforth steps that the trapezoidal rule corrects, using the evaluation that begins the next step."""

    def integrate(self, velocity: Velocity, x: Tensor, times: Sequence[float]) -> Tensor:
        predicted, previous, previous_step_size = x, None, 0.0
        for t, next_time in pairwise(times):
            current, step_size = velocity(predicted, t), next_time - t
            if previous is None:
                predicted = x.add(current, alpha=step_size)
            else:
                x = x.add(previous + current, alpha=previous_step_size / 2)
                predicted = x.add(current.lerp(previous, -step_size / (2 * previous_step_size)), alpha=step_size)
            previous, previous_step_size = current, step_size
        return predicted


@solvers.register("dopri5")
class DormandPrinceSolver(Solver):
    """The adaptive Dormand–Prince method. The example with the largest error determines the step size."""

    is_adaptive = True

    def integrate(self, velocity: Velocity, x: Tensor, times: Sequence[float]) -> Tensor:
        from torchdiffeq import odeint

        def compute_max_rms(error: Tensor) -> Tensor:
            return error.reshape(len(error), -1).square().mean(1).max().sqrt()

        interval = torch.tensor((times[0], times[-1]), dtype=x.dtype, device=x.device)
        # `step_t` prevents evaluation beyond the final time, where the network is untrained.
        options = {"norm": compute_max_rms, "step_t": interval[1:], "dtype": x.dtype}
        tolerances = {"rtol": ADAPTIVE_TOLERANCE, "atol": ADAPTIVE_TOLERANCE}
        return odeint(lambda t, y: velocity(y, float(t)), x, interval, options=options, **tolerances)[-1]


def build_solver(name: str) -> Solver:
    """Return the solver that is registered as `name`, with its default options."""
    solver: Solver = solvers.get(name).from_config({})
    return solver


def solve_ode(velocity: Velocity, x: Tensor, times: Sequence[float], solver: str) -> Tensor:
    """Integrate `x` through increasing or decreasing `times` with the solver named `solver`."""
    instance = build_solver(solver)
    return instance.integrate(velocity, x, (times[0], times[-1]) if instance.is_adaptive else times)


def build_time_grid(start: float, end: float, steps: int, power: float = 1.0) -> list[float]:
    """Return `steps` + 1 times. With `power` > 1, the step size decreases toward `end`."""
    return (end + (start - end) * np.linspace(1, 0, steps + 1) ** power).tolist()


def build_arcsine_grid(start: float, end: float, steps: int) -> list[float]:
    """Return `steps` + 1 times whose spacing decreases toward both t = 0 and t = 1."""
    start_angle, end_angle = np.arcsin(np.sqrt([start, end]))
    return (np.sin(np.linspace(start_angle, end_angle, steps + 1)) ** 2).tolist()
