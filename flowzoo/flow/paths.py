"""Affine probability paths from noise to data: x_t = a(t)·x0 + b(t)·x1."""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor

from flowzoo.utils.registry import Configurable, paths


class PathSample(NamedTuple):
    """A point on a path and its time derivative, each of shape (batch_size, ...)."""

    x_t: Tensor
    dx_t: Tensor


def expand_dims_like(t: Tensor, like: Tensor) -> Tensor:
    """Reshape `t` from (batch_size,) to broadcast against `like`, of shape (batch_size, ...)."""
    return t.reshape(-1, *[1] * (like.ndim - 1))


class Path(Configurable, ABC):
    """The path x_t = a(t)·x0 + b(t)·x1. A subclass implements `compute_coefficients` and goes in `flowzoo.paths`.

    In all methods, `t` has shape (batch_size,) and the other tensors have shape (batch_size, ...).
    """

    @abstractmethod
    def compute_coefficients(self, t: Tensor) -> tuple[Tensor, Tensor, Tensor | float, Tensor | float]:
        """Return a(t), b(t), da/dt and db/dt elementwise, where a(0) = b(1) = 1 and a(1) = b(0) = 0."""

    def interpolate(self, x0: Tensor, x1: Tensor, t: Tensor) -> PathSample:
        """Return x_t and dx_t/dt between the noise `x0` and the data `x1`."""
        a, b, da, db = self.compute_coefficients(expand_dims_like(t, x1))
        return PathSample(a * x0 + b * x1, da * x0 + db * x1)

    def compute_marginal_std(self, t: Tensor) -> Tensor:
        """Return the standard deviation of x_t for data of unit variance."""
        a, b, _, _ = self.compute_coefficients(t)
        return (a.square() + b.square()).sqrt()

    def scale_initial_noise(self, noise: Tensor, time: float) -> Tensor:
        """Scale standard normal `noise` to the marginal standard deviation at `time`."""
        return noise * self.compute_marginal_std(noise.new_full((), time)) if time else noise

    def convert_velocity_to_x1(self, x: Tensor, velocity: Tensor, t: Tensor) -> Tensor:
        """Return the x1 of the path that passes through `x` with `velocity` at time `t`."""
        a, b, da, db = self.compute_coefficients(expand_dims_like(t, x))
        return (a * velocity - da * x) / (a * db - b * da)

    def convert_x1_to_velocity(self, x: Tensor, x1: Tensor, t: Tensor) -> Tensor:
        """Return the velocity of the path that passes through `x` at time `t` < 1 and ends at `x1`."""
        a, b, da, db = self.compute_coefficients(expand_dims_like(t, x))
        return da * (x - b * x1) / a + db * x1


@paths.register("straight")
class StraightPath(Path):
    """a = 1 − t and b = t."""

    def compute_coefficients(self, t: Tensor) -> tuple[Tensor, Tensor, float, float]:
        return 1 - t, t, -1.0, 1.0


@paths.register("cosine")
class CosinePath(Path):
    """a = cos(πt/2) and b = sin(πt/2), which preserves variance."""

    def compute_coefficients(self, t: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        a, b = (math.pi / 2 * t).cos(), (math.pi / 2 * t).sin()
        return a, b, -math.pi / 2 * b, math.pi / 2 * a
