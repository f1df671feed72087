"""Distillation of a table's flow: a one-pass generator learns the flow's samples by maximum likelihood."""

from torch import Tensor

from flowzoo.config.schema import PositiveInt, Train
from flowzoo.data.batches import Batch
from flowzoo.generators.nade import NADEGenerator
from flowzoo.methods.base import load_default_settings
from flowzoo.methods.teacher_student import Teacher, TeacherStudentMethod
from flowzoo.models.sampling.sampler import Sampler
from flowzoo.training.rng import BatchRNG
from flowzoo.utils.errors import FlowzooError
from flowzoo.utils.registry import training_methods


@training_methods.register("table-distillation")
class TableDistillation(TeacherStudentMethod):
    """Trains a NADE on the samples of `teacher`, without real rows. The `distill` recipe selects it for tables.

    Args:
        teacher: A table's flow, as returned by `flowzoo.load`.
        width: The width of the generator's hidden layer.
        teacher_steps: The teacher's number of function evaluations for each sample.
        reuse: Steps between new batches of samples.
    """

    generator: NADEGenerator
    supported_modalities = ("table",)
    table_generator_kind = NADEGenerator.kind

    def __init__(
        self,
        teacher: Sampler,
        *,
        width: PositiveInt = 384,
        teacher_steps: PositiveInt = 8,
        reuse: PositiveInt = 5,
        train: Train | None = None,
        seed: int = 0,
    ) -> None:
        if (modality := teacher.space.modality) not in self.supported_modalities:
            raise FlowzooError(f"`teacher` must generate tables, got a model of {modality}s. Use the 'distill' recipe.")
        frozen_teacher, generator = (
            Teacher(teacher, None, teacher_steps),
            NADEGenerator(teacher.space.codec.vocabulary, width),
        )
        super().__init__(generator, frozen_teacher, reuse, train or load_default_settings("distill-table"), seed)
        self.metadata.network = {}

    def compute_loss(self, batch: Batch, rng: BatchRNG) -> Tensor:
        """Return the negative log-likelihood of each of the teacher's rows, shape (batch_size,)."""
        assert batch.x is not None
        return self.generator.compute_loss(batch.x)

    def get_teacher_noise(self, noise: Tensor, rng: BatchRNG) -> Tensor:
        """Sample new noise: the likelihood does not need the teacher's and the student's noise to be paired."""
        return rng.sample_normal(self.teacher.model.noise_shape)
