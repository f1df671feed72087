"""Distribution matching distillation (arXiv 2311.18828), written for a flow."""

import torch
from torch import Tensor

from flowzoo.flow.paths import expand_dims_like
from flowzoo.generators.velocity_field import compute_squared_error
from flowzoo.methods.distillation.objectives.base import Objective, Play, compute_normalizer
from flowzoo.utils.registry import objectives


@objectives.register("dmd")
class DMD(Objective):
    """Moves each sample along the difference between the teacher's and the fake field's velocities."""

    def generator_loss(self, play: Play) -> Tensor:
        """Return a loss whose gradient at x̂ is −(u* − f) / w. It needs no backward pass through either field."""
        with torch.no_grad():
            teacher, fake = play.teacher(play.x, play.t), play.fake(play.x, play.t)
            target = play.sample + (teacher - fake) / expand_dims_like(compute_normalizer(teacher, play.v), fake)
        return compute_squared_error(play.sample, target) / 2
