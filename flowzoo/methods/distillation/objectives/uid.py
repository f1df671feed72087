"""Universal inverse distillation (arXiv 2509.22459)."""

from torch import Tensor

from flowzoo.generators.velocity_field import compute_squared_error
from flowzoo.methods.distillation.objectives.base import Objective, Play
from flowzoo.utils.registry import objectives


@objectives.register("uid")
class UID(Objective):
    """Minimizes the squared distance between the teacher's field and the field of the generator's samples."""

    def generator_loss(self, play: Play) -> Tensor:
        """Return ‖u* − v‖² − ‖f − v‖², whose mean is E‖u* − u_G‖² when f is optimal."""
        teacher, fake = play.teacher(play.x, play.t), play.fake(play.x, play.t)
        return compute_squared_error(teacher, play.v) - compute_squared_error(fake, play.v)
