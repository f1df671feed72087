"""Generators that need one or a few network evaluations."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

from torch import Tensor, nn

from flowzoo.codecs.space import Space
from flowzoo.flow.paths import Path
from flowzoo.flow.predictions import Prediction, convert_to_velocity
from flowzoo.flow.solvers import build_time_grid, solve_ode
from flowzoo.generators.base import Condition, Generator, NetworkBuilder, SamplingConfig
from flowzoo.generators.router import Router
from flowzoo.utils.registry import ComponentSpec, generator_types, paths


@generator_types.register("one-step")
class OneStepGenerator(Generator):
    """G(z): the x1 that a velocity network predicts at `time`. On the straight path, G(z) = z + u(z, 0).

    Args:
        net: Called as `net(x, t, **condition)`.
        path: An entry of `flowzoo.paths`.
        prediction: The network's output.
        latent: The size of z. If set, a learned linear layer maps z to `shape`, and G(z) is the raw network output.
        shape: The shape of one encoded example.
        modes: The number of clusters of the `Router` that shifts z. 0 disables it.
        time: The time at which the network is evaluated.
    """

    def __init__(
        self,
        net: nn.Module,
        path: ComponentSpec = "straight",
        prediction: Prediction = "velocity",
        latent: int | None = None,
        shape: Sequence[int] = (),
        modes: int = 0,
        time: float = 0.0,
    ) -> None:
        super().__init__(net)
        self.path: Path = paths.build_entry(path)
        self.path_spec, self.prediction, self.latent, self.shape = path, prediction, latent, list(shape)
        self.modes, self.router = modes, Router(shape, modes) if modes else None
        self.time = time
        if latent:
            self.latent_shape = (latent,)
            self.input = nn.Linear(latent, math.prod(shape), bias=False)
            # The gain gives the network inputs of unit variance.
            nn.init.orthogonal_(self.input.weight, gain=max(math.prod(shape) / latent, 1) ** 0.5)

    def get_config(self) -> dict[str, Any]:
        inputs = {"latent": self.latent, "shape": self.shape, "modes": self.modes}
        return {"path": self.path_spec, "prediction": self.prediction, "time": self.time, **inputs}

    def forward(self, noise: Tensor, condition: Condition, mode: Tensor | None = None) -> Tensor:
        """Return G(noise). `mode`, of shape (batch_size,), overrides the router's cluster indices."""
        t = noise.new_full(noise.shape[:1], self.time)  # len(noise) would fix the batch size of an exported graph.
        x = self.input(noise).to(noise.dtype).view(-1, *self.shape) if self.latent else noise
        x = self.path.scale_initial_noise(self.router(x, mode) if self.router else x, self.time)
        output = self.net(x, t, **condition).to(noise.dtype)
        if self.latent or self.prediction == "data":
            return output
        return self.path.convert_velocity_to_x1(x, convert_to_velocity(output, self.prediction, self.path, x, t), t)

    def generate(self, noise: Tensor, condition: Condition, null: Condition, sampling: SamplingConfig) -> Tensor:
        return self(noise, condition)


@generator_types.register("mean-flow")
class AverageVelocityField(Generator):
    """u(x, t, span): the average velocity from t to t + span on the straight path (arXiv 2505.13447)."""

    sampling_options = ("steps",)

    @classmethod
    def from_config(cls, config: Mapping[str, Any], space: Space, build_network: NetworkBuilder) -> Self:
        return cls(build_network(span=True), **config)

    def forward(self, x: Tensor, t: Tensor, span: Tensor, condition: Condition) -> Tensor:
        """Return the average velocity at `x`, (batch_size, ...), for `t` and `span`, each (batch_size,)."""
        return self.net(x, t, span=span, **condition).to(x.dtype)

    def generate(self, noise: Tensor, condition: Condition, null: Condition, sampling: SamplingConfig) -> Tensor:
        span = noise.new_full(noise.shape[:1], 1 / sampling.steps)

        def compute_average_velocity(x: Tensor, t: float) -> Tensor:
            return self(x, x.new_full(x.shape[:1], t), span, condition)

        return solve_ode(compute_average_velocity, noise, build_time_grid(0, 1, sampling.steps), "euler")
