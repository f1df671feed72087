"""Score identity distillation (arXiv 2404.04057), written for a flow."""

from torch import Tensor

from flowzoo.generators.velocity_field import compute_squared_error
from flowzoo.methods.distillation.objectives.base import Objective, Play, compute_normalizer
from flowzoo.utils.registry import objectives


@objectives.register("sid")
class SiD(Objective):
    """The paper uses `alpha` from 1 to 1.2. A lower value works better after a warm start."""

    def __init__(self, alpha: float = 0.6) -> None:
        self.alpha = alpha

    def generator_loss(self, play: Play) -> Tensor:
        """Return (1−t)·[½·UID + (½ − α)‖u* − f‖²] / w."""
        teacher, fake = play.teacher(play.x, play.t), play.fake(play.x, play.t)
        uid = compute_squared_error(teacher, play.v) - compute_squared_error(fake, play.v)
        field_distance = compute_squared_error(teacher, fake)
        return (1 - play.t) * (uid / 2 + (0.5 - self.alpha) * field_distance) / compute_normalizer(teacher, play.v)
