"""The velocity field, which adapts a network to the interface of solvers, samplers and distillation."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from flowzoo.flow.divergence import compute_log_density
from flowzoo.flow.paths import Path, expand_dims_like
from flowzoo.flow.predictions import Prediction, convert_to_velocity
from flowzoo.flow.solvers import build_arcsine_grid, build_time_grid, solve_ode
from flowzoo.generators.base import Condition, Generator, SamplingConfig
from flowzoo.utils.errors import FlowzooError
from flowzoo.utils.registry import ComponentSpec, generator_types, paths

MIN_DIVISOR = 0.2  # Dividing a prediction by a smaller t or 1 − t amplifies its error too much.


def compute_squared_error(prediction: Tensor, target: Tensor) -> Tensor:
    """Return the mean squared error of each example, with shape (batch_size,)."""
    return (prediction - target).square().reshape(len(prediction), -1).mean(1)


@generator_types.register("flow")
class VelocityField(Generator):
    """The velocity field u(x, t) = E[dx_t/dt | x_t = x].

    In all methods, `t` has shape (batch_size,), and `x`, `x0` and `x1` have shape (batch_size, ...).

    Args:
        net: Called as `net(x, t, **condition)`.
        path: An entry of `flowzoo.paths`.
        prediction: The network's output. With "data", a narrow network need not propagate the noise. The velocity
            is then singular at t = 1, so sampling ends with a step to the predicted x1.
        coupling: The entry of `flowzoo.couplings` used in training. It does not affect sampling.
        interval: The times at which the network is valid. Imported diffusion models set it.
    """

    default_sampling = SamplingConfig()
    sampling_options = ("solver", "steps", "guidance")

    def __init__(
        self,
        net: nn.Module,
        path: ComponentSpec = "straight",
        prediction: Prediction = "velocity",
        coupling: ComponentSpec = "independent",
        interval: Sequence[float] | None = None,
    ) -> None:
        super().__init__(net)
        self.path: Path = paths.build_entry(path)
        self.path_spec, self.prediction, self.coupling = path, prediction, coupling
        start, end = interval or (0.0, 1.0 if prediction == "velocity" else 0.99)
        self.interval, self.has_custom_interval = (start, end), bool(interval)

    def get_config(self) -> dict[str, Any]:
        interval = {"interval": list(self.interval)} if self.has_custom_interval else {}
        return {"path": self.path_spec, "prediction": self.prediction, "coupling": self.coupling, **interval}

    def get_architecture_config(self) -> dict[str, Any]:
        return {key: value for key, value in self.get_config().items() if key != "coupling"}

    @property
    def has_comparable_loss(self) -> bool:
        return self.coupling == "independent"  # The minimizer differs under other couplings.

    def validate_as_teacher(self) -> None:
        if self.has_external_weights:
            raise FlowzooError("A Stable Diffusion 3 or FLUX model cannot be a teacher: it supports only adapters.")

    @property
    def min_stable_time(self) -> float:
        """The earliest time from which one long step does not amplify the network's error. Students start there."""
        return max(self.interval[0], MIN_DIVISOR if self.prediction == "noise" else 0)

    def forward(self, x: Tensor, t: Tensor, condition: Condition) -> Tensor:
        """Return the velocity at `x` and `t`."""
        return convert_to_velocity(self.net(x, t, **condition).to(x.dtype), self.prediction, self.path, x, t)

    def compute_loss_weight(self, t: Tensor) -> Tensor | float:
        """Return the loss weight at `t`. It bounds the error of a predicted x1 near t = 1, and of x0 near t = 0."""
        if self.prediction in ("velocity", "v"):
            return 1.0
        a, b, _, _ = self.path.compute_coefficients(t)
        return ((a if self.prediction == "data" else b) / MIN_DIVISOR).clamp_max(1).square()

    def compute_loss(self, x0: Tensor, x1: Tensor, t: Tensor, condition: Condition) -> Tensor:
        """Return the weighted mean of (u(x_t, t) − dx_t/dt)² for each example, with shape (batch_size,)."""
        if self.prediction == "data":  # An equivalent form with fewer elementwise operations.
            a, b, da, db = self.path.compute_coefficients(t)
            predicted = self.net(
                torch.addcmul(expand_dims_like(a, x0) * x0, expand_dims_like(b, x1), x1), t, **condition
            )
            return (
                self.compute_loss_weight(t)
                * (db - da * b / a).square()
                * compute_squared_error(predicted.to(x1.dtype), x1)
            )
        x, velocity = self.path.interpolate(x0, x1, t)
        return self.compute_loss_weight(t) * compute_squared_error(self(x, t, condition), velocity)

    def map_to_interval(self, unit_times: Tensor) -> Tensor:
        """Map times in [0, 1] linearly to `interval`."""
        start, end = self.interval
        return start + (end - start) * unit_times

    def compute_guided_velocity(
        self, x: Tensor, t: Tensor, condition: Condition, null: Condition, scale: float
    ) -> Tensor:
        """Return the classifier-free guided velocity u_null + scale·(u_condition − u_null)."""
        if scale == 1:
            return self(x, t, condition)
        combined = {name: torch.cat([value, null[name].expand_as(value)]) for name, value in condition.items()}
        conditional, unconditional = self(torch.cat([x, x]), torch.cat([t, t]), combined).unflatten(0, (2, -1))
        return unconditional + scale * (conditional - unconditional)

    def generate(self, noise: Tensor, condition: Condition, null: Condition, sampling: SamplingConfig) -> Tensor:
        return self.integrate(
            lambda x, t: self.compute_guided_velocity(x, t, condition, null, sampling.guidance), noise, sampling
        )

    def generate_steered(
        self,
        noise: Tensor,
        condition: Condition,
        null: Condition,
        sampling: SamplingConfig,
        log_likelihood: Callable[[Tensor], Tensor],
        strength: float,
    ) -> Tensor:
        @torch.enable_grad()
        def compute_velocity(x: Tensor, t: Tensor) -> Tensor:
            x = x.detach().requires_grad_()
            velocity = self.compute_guided_velocity(x, t, condition, null, sampling.guidance)
            (gradient,) = torch.autograd.grad(log_likelihood(self.path.convert_velocity_to_x1(x, velocity, t)).sum(), x)
            # The factor of the gradient converts a score to a velocity.
            a, b, da, db = self.path.compute_coefficients(expand_dims_like(t, x))
            return velocity.detach() + strength * a * (a * db - b * da) / b.clamp_min(MIN_DIVISOR) * gradient

        return self.integrate(compute_velocity, noise, sampling)

    def compute_log_density(
        self, x: Tensor, condition: Condition, sampling: SamplingConfig, probe: Tensor | None
    ) -> Tensor:
        return compute_log_density(self, x, condition, sampling.solver, sampling.steps, probe)

    def integrate(self, field: Callable[[Tensor, Tensor], Tensor], noise: Tensor, sampling: SamplingConfig) -> Tensor:
        """Integrate `noise` to data along `field(x, t)`, which is this field with optional guidance."""

        def compute_velocity(x: Tensor, t: float) -> Tensor:
            return field(x, x.new_full(x.shape[:1], t))

        (start, end), solver, steps = self.interval, sampling.solver, sampling.steps
        noise = self.path.scale_initial_noise(noise, start)
        if end == 1:
            build_grid = getattr(
                self.net, "build_time_grid", partial(build_time_grid, start, end)
            )  # Pipelines define a schedule.
            return solve_ode(compute_velocity, noise, build_grid(steps), solver)
        if sampling.is_adaptive:
            times = [start, end]
        else:
            # The final step to the predicted x1 averages over the remaining noise, so the steps before it are short.
            end = min(end, 1 - (1 - start) * steps ** (-5 / 3))
            if self.prediction == "noise":  # A step amplifies the error by step_size / t, so early steps are short too.
                times = build_arcsine_grid(start, end, steps - 1)
            else:
                times = build_time_grid(start, end, steps - 1, power=1.5)
        x = solve_ode(compute_velocity, noise, times, solver)
        return self.path.convert_velocity_to_x1(x, compute_velocity(x, end), x.new_full(x.shape[:1], end))
