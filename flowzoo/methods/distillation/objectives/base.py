"""The interface of a distribution-matching objective, and its input."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from flowzoo.generators.velocity_field import compute_squared_error


@dataclass(frozen=True)
class Play:
    """One batch of generated samples, interpolated along the teacher's path with independent noise.

    In a generator update, `sample`, `x` and `v` require gradients, and both fields are differentiable in their inputs
    but not in their weights. In a fake-field update, only the weights of `fake` require gradients.
    """

    sample: Tensor  # x̂ = G(z)
    x: Tensor  # x̂_t
    v: Tensor  # dx̂_t/dt
    t: Tensor
    teacher: Callable[[Tensor, Tensor], Tensor]  # u*(x, t)
    fake: Callable[[Tensor, Tensor], Tensor]  # f(x, t)
    real: tuple[Tensor, Tensor] | None = None  # x_t and dx_t/dt of real examples, if the objective `needs_data`


class Objective:
    """The two losses of distribution matching. A subclass implements at least `generator_loss`."""

    needs_data = False  # whether `fake_loss` uses `play.real`

    def fake_loss(self, play: Play) -> Tensor:
        """Return the fake field's loss, shape (batch_size,). The default is flow matching on `play.sample`."""
        return compute_squared_error(play.fake(play.x, play.t), play.v)

    def generator_loss(self, play: Play) -> Tensor:
        """Return the generator's loss, shape (batch_size,)."""
        raise NotImplementedError


def compute_normalizer(teacher: Tensor, v: Tensor) -> Tensor:
    """Return w = stop_gradient(mean |v − u*|) for each example, which normalizes the gradient's magnitude."""
    return (v - teacher).detach().abs().reshape(len(v), -1).mean(1).clamp_min(1e-5)
