"""UID with real data (arXiv 2509.22459). α = β = 1 is UID."""

from typing import Annotated

from pydantic import Field
from torch import Tensor

from flowzoo.generators.velocity_field import compute_squared_error
from flowzoo.methods.distillation.objectives.base import Objective, Play
from flowzoo.utils.errors import FlowzooError
from flowzoo.utils.registry import objectives

Weight = Annotated[float, Field(gt=0, le=1)]


@objectives.register("realuid")
class RealUID(Objective):
    """Also trains the fake field on real data, with weight 1 − `alpha` and targets scaled by `beta`."""

    def __init__(self, alpha: Weight = 0.92, beta: Weight = 0.94) -> None:
        if alpha == 1 and beta != 1:
            raise FlowzooError(f"RealUID with `alpha`=1 gives real data no weight, so `beta` must be 1, got {beta}.")
        self.alpha, self.beta, self.needs_data = alpha, beta, alpha < 1

    def fake_loss(self, play: Play) -> Tensor:
        """Return α‖f(x̂_t) − (β/α)v‖² + (1−α)‖f(x_t) − ((1−β)/(1−α))·dx_t/dt‖²."""
        alpha, beta = self.alpha, self.beta
        loss = alpha * compute_squared_error(play.fake(play.x, play.t), beta / alpha * play.v)
        if play.real is None:
            return loss
        x, v = play.real
        return loss + (1 - alpha) * compute_squared_error(play.fake(x, play.t), (1 - beta) / (1 - alpha) * v)

    def generator_loss(self, play: Play) -> Tensor:
        """Return α‖u* − (β/α)v‖² − α‖f − (β/α)v‖²."""
        teacher, fake = play.teacher(play.x, play.t), play.fake(play.x, play.t)
        target = self.beta / self.alpha * play.v
        return self.alpha * (compute_squared_error(teacher, target) - compute_squared_error(fake, target))
