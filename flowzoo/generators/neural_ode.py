"""IT-GAN's generator (arXiv 2202.03636): a neural ODE from noise to a latent code, and a decoder to rows."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from flowzoo.flow.solvers import Velocity, build_time_grid, solve_ode
from flowzoo.generators.base import Condition, Generator, SamplingConfig
from flowzoo.utils.registry import generator_types


def build_perceptron(
    widths: Sequence[int], between: Callable[[], list[nn.Module]] = lambda: [nn.ReLU()]
) -> nn.Sequential:
    """Return linear layers of `widths`, separated by the modules that `between` returns."""
    layers = [layer for pair in pairwise(widths) for layer in (*between(), nn.Linear(*pair))]
    return nn.Sequential(*layers[len(between()) :])


class InverseResult(NamedTuple):
    """The noise of latent codes, their log-density and the regularization integral."""

    noise: Tensor
    log_density: Tensor
    ode_regularization: Tensor  # ∫ ½·mean(f²) + mean((εᵀ ∂f/∂x)²) dt: the kinetic and Jacobian penalties


@generator_types.register("it-gan")
class NeuralODEGenerator(Generator):
    """A neural ODE followed by a decoder. Gradients propagate through the solver steps.

    Args:
        net: The velocity `net(x, t)`. Its attribute `size` is the width of the latent code.
        tokens: The token count of each column group.
        widths: The decoder's hidden widths, from the output side.
        steps: The number of midpoint steps.
    """

    default_sampling = SamplingConfig()  # Unused by `generate`, but part of stored configs and protocols.

    def __init__(self, net: nn.Module, tokens: Sequence[int], widths: Sequence[int], steps: int) -> None:
        super().__init__(net)
        self.tokens, self.widths, self.steps = list(tokens), list(widths), steps
        self.size: int = net.size  # type: ignore[assignment]
        self.latent_shape = (self.size,)
        self.decoder = build_perceptron([self.size, *reversed(widths), sum(tokens) + len(tokens)])

    def get_config(self) -> dict[str, Any]:
        return {"tokens": self.tokens, "widths": self.widths, "steps": self.steps}

    def integrate(self, velocity: Velocity, x: Tensor, start: float, end: float) -> Tensor:
        """Integrate `x` from the time `start` to `end`."""
        return solve_ode(velocity, x, build_time_grid(start, end, self.steps), "midpoint")

    def forward(self, noise: Tensor) -> Tensor:
        """Map noise to latent codes, both of shape (batch_size, size)."""
        return self.integrate(self.net, noise, 0, 1)

    def invert_codes(self, code: Tensor, probes: Tensor) -> InverseResult:
        """Integrate backward. The trace is summed over `probes`: one (batch_size, size) sign matrix, or a basis."""

        @torch.enable_grad()
        def compute_derivative(state: Tensor, t: float) -> Tensor:
            x = state[:, : self.size].requires_grad_()
            velocity = self.net(x, t)
            vjps = torch.stack([torch.autograd.grad(velocity, x, probe, create_graph=True)[0] for probe in probes])
            penalty = velocity.square().mean(1) / 2 + vjps.square().sum(0).mean(1)
            return torch.cat([velocity, (vjps * probes).sum((0, 2))[:, None], -penalty[:, None]], dim=1)

        end = self.integrate(compute_derivative, nn.functional.pad(code, (0, 2)), 1, 0)
        noise, change, regularization = end[:, :-2], end[:, -2], end[:, -1]
        return InverseResult(noise, change - (noise.square() + math.log(2 * math.pi)).sum(1) / 2, regularization)

    def decode(self, code: Tensor) -> tuple[list[Tensor], Tensor]:
        """Return each group's logits, (token_count, batch_size), and the positions, (batch_size, group_count)."""
        *logits, positions = self.decoder(code).float().T.contiguous().split([*self.tokens, len(self.tokens)])
        return logits, positions.T.tanh()

    def generate(self, noise: Tensor, condition: Condition, null: Condition, sampling: SamplingConfig) -> Tensor:
        logits, positions = self.decode(self(noise))
        return torch.stack([torch.stack([group.max(0).indices for group in logits], dim=1), positions], dim=2)
