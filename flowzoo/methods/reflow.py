"""Reflow (arXiv 2209.03003): flow matching on a teacher's (noise, sample) pairs, which straightens its paths."""

from torch import Tensor

from flowzoo.config.schema import PositiveInt, Train
from flowzoo.data.batches import Batch
from flowzoo.generators.base import SamplingConfig
from flowzoo.generators.velocity_field import VelocityField
from flowzoo.methods.teacher_student import Teacher, TeacherStudentMethod
from flowzoo.models.sampling.sampler import Sampler
from flowzoo.training.rng import BatchRNG
from flowzoo.utils.registry import training_methods


@training_methods.register("reflow")
class Reflow(TeacherStudentMethod):
    """Trains a copy of `teacher` into a flow that samples in a few steps.

    Args:
        teacher: A flow, as returned by `flowzoo.load`.
        guidance: The guidance scale to distill. By default it is the teacher's.
        teacher_steps: The teacher's number of function evaluations for each pair.
        reuse: Steps between new batches of pairs.
    """

    generator: VelocityField

    def __init__(
        self,
        teacher: Sampler,
        *,
        guidance: float | None = None,
        teacher_steps: PositiveInt = 16,
        reuse: PositiveInt = 8,
        train: Train | None = None,
        seed: int = 0,
    ) -> None:
        frozen_teacher = Teacher(teacher, guidance, teacher_steps)
        config = frozen_teacher.field.get_config()
        config["coupling"] = "reflow"
        if start := frozen_teacher.field.min_stable_time:
            config["interval"] = [start, frozen_teacher.field.interval[1]]
        super().__init__(VelocityField(frozen_teacher.copy_network(), **config), frozen_teacher, reuse, train, seed)
        self.sampling = SamplingConfig(steps=4)
        self.forward_pass_count = 3 + teacher_steps / reuse

    def compute_loss(self, batch: Batch, rng: BatchRNG) -> Tensor:
        """Return the flow-matching loss of each teacher pair, shape (batch_size,)."""
        noise, x1 = batch.noise, batch.x
        assert noise is not None and x1 is not None
        # The path must pass through the sampler's initial state, even if sampling starts after t = 0.
        path, start = self.generator.path, self.generator.interval[0]
        a, b, _, _ = path.compute_coefficients(noise.new_full((), start))
        x0 = (path.scale_initial_noise(noise, start) - b * x1) / a
        return self.generator.compute_loss(
            x0, x1, self.generator.map_to_interval(self.draw_times(rng)), batch.condition
        )
