"""The base of methods that learn from a teacher: the frozen teacher, and (noise, sample) pairs from its ODE."""

import copy
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from flowzoo.config.schema import Train
from flowzoo.data.base import get_example_data
from flowzoo.data.batches import Batch
from flowzoo.generators.base import Condition, Generator
from flowzoo.generators.velocity_field import VelocityField
from flowzoo.methods.base import Method
from flowzoo.models.sampling.sampler import Sampler
from flowzoo.models.serialization import build_network
from flowzoo.training.cuda_graph import GraphedFunction
from flowzoo.training.rng import BatchRNG, RandomStream
from flowzoo.utils.errors import FlowzooError

MAX_CACHED_VALUE_COUNT = 2**26  # in the pair caches of all ranks together


class Teacher:
    """A frozen copy of a flow. It is not a Module, so its weights stay out of optimizers, the EMA and checkpoints."""

    def __init__(self, model: Sampler, guidance: float | None, steps: int) -> None:
        model.generator.validate_as_teacher()
        self.field = cast(VelocityField, copy.deepcopy(model.generator)).eval().requires_grad_(False)
        self.model = replace(model, generator=self.field).with_sampling_config("multistep", steps, guidance)

    def copy_network(self) -> nn.Module:
        """Return a trainable copy of the teacher's network."""
        return copy.deepcopy(self.field.net).requires_grad_(True)

    def build_trainable_field(self, is_random: bool) -> VelocityField:
        """Return a field like the teacher's, with its weights or with newly initialized ones."""
        if not is_random:
            return VelocityField(self.copy_network(), **self.field.get_config())
        if not (options := dict(self.model.metadata.network)):
            raise FlowzooError(f"`fake_init`='random' needs a registered network, got {type(self.field.net).__name__}.")
        return VelocityField(build_network(options.pop("name"), options, self.model.space), **self.field.get_config())

    @torch.no_grad()
    def solve_ode(self, noise: Tensor, condition: Condition) -> Tensor:
        """Return the endpoints of the teacher's ODE, without synchronizing with the host."""
        return self.field.generate(
            noise, condition, self.model.space.build_null_condition(len(noise), noise.device), self.model.sampling
        )

    def bind_velocity(self, condition: Condition) -> Callable[[Tensor, Tensor], Tensor]:
        """Return the function u*(x, t) for `condition`, with the guidance that is distilled."""
        space, scale = self.model.space, self.model.sampling.guidance
        return lambda x, t: self.field.compute_guided_velocity(
            x, t, condition, space.build_null_condition(len(x), x.device), scale
        )


class TeacherStudentMethod(Method):
    """A method that takes its network, codec, labels and path from a teacher, and trains on the teacher's pairs."""

    has_static_step = True

    def __init__(self, generator: Generator, teacher: Teacher, reuse: int, train: Train | None, seed: int) -> None:
        super().__init__(generator, teacher.model.space, train, seed)
        self.teacher, self.reuse = teacher, reuse
        teacher_metadata, guidance = teacher.model.metadata, teacher.model.sampling.guidance
        self.metadata.network, self.metadata.teacher = teacher_metadata.network, teacher_metadata.source
        self.metadata.distilled_guidance = guidance if guidance != 1 else teacher_metadata.distilled_guidance
        self.metadata.inherit_training_features(teacher_metadata)
        self.needs_data = self.space.takes_vectors  # Continuous conditions and captions cannot be sampled.
        self.pair_cache: dict[int, Batch] = {}
        self.teacher_graph: GraphedFunction | None = None

    @property
    def teacher_model(self) -> Sampler:
        """The frozen teacher, with the solver and guidance that are distilled."""
        return self.teacher.model

    def prepare_batch(self, batch: Batch, rng: BatchRNG) -> Batch:
        """Return a batch of teacher pairs: `noise`, the ODE's endpoints `x`, and their condition.

        ODE integration dominates the cost, so pairs are generated every `reuse` steps, and the other steps replay
        cached ones. Each batch of pairs depends only on its index, so a resumed run regenerates it.
        """
        batch_index = self.updater.global_batch_index
        newest_index, offset = divmod(batch_index, self.reuse)
        cache_size = MAX_CACHED_VALUE_COUNT // (2 * batch.total * math.prod(self.space.shape))
        oldest_index = max(newest_index - cache_size, 0)
        self.pair_cache.pop(oldest_index - 1, None)
        replay_rng = np.random.default_rng([self.seed, RandomStream.TEACHER_REPLAY, batch_index])
        # The maximum of two uniform indices favors newer batches, which have been replayed least.
        index = int(replay_rng.integers(oldest_index, newest_index + 1, size=2).max()) if offset else newest_index
        # The last batch of a DataLoader may be smaller than the cached one.
        if index not in self.pair_cache or self.pair_cache[index].total != batch.total:
            data = get_example_data(self.trainer)
            source = data.get_train_batch(index) if data and self.needs_data else batch
            pair_rng = BatchRNG(source, self.device, self.seed, RandomStream.TEACHER_NOISE, index)
            self.pair_cache[index] = self.generate_pairs(source, pair_rng)
        return self.pair_cache[index]

    def generate_pairs(self, batch: Batch, rng: BatchRNG) -> Batch:
        """Return `batch` with new noise, and with the teacher's samples for that noise as `x`."""
        noise = rng.sample_normal(self.noise_shape).clone()  # A view would keep the global batch in the cache.
        condition = {name: value.to(self.device) for name, value in self.sample_condition(batch, rng).items()}
        solve_ode = self.teacher_graph or self.teacher.solve_ode
        micro_batches = self.split_micro_batches(self.get_teacher_noise(noise, rng), condition)
        endpoints = torch.cat([solve_ode(*inputs) for inputs in micro_batches])
        return batch._replace(x=endpoints, condition=condition, noise=noise)

    def sample_condition(self, batch: Batch, rng: BatchRNG) -> Condition:
        """Return the condition of `batch`, or without data, labels with the teacher's label frequencies."""
        if self.needs_data:
            return batch.condition
        return {"label": self.space.transform_uniform_to_labels(rng.sample_uniform())} if self.space.labels else {}

    def get_teacher_noise(self, noise: Tensor, rng: BatchRNG) -> Tensor:
        """Return the teacher's input for the student's `noise`."""
        return noise

    def prepare_validation_batch(self, batch: Batch, rng: BatchRNG) -> Batch:
        """Validate on new teacher pairs."""
        return self.generate_pairs(batch, rng)

    def explain_divergence(self) -> str:
        """Report the teacher if its samples are not finite. Checking them in each step would synchronize."""
        if any(pairs.x is not None and not pairs.x.isfinite().all() for pairs in self.pair_cache.values()):
            return "The teacher's samples are non-finite. Use another teacher, or trainer.precision=32."
        return super().explain_divergence()

    def training_step(self, batch: Any, batch_index: int) -> Tensor | None:
        """Train in evaluation mode: dropout would bias the comparison with the teacher."""
        if self.training:
            self.eval()
        return super().training_step(batch, batch_index)

    def setup(self, stage: str) -> None:
        """Move the teacher to the training device, and make the DataModule use the teacher's space."""
        super().setup(stage)
        self.teacher.field.to(self.trainer.strategy.root_device)
        if not self.needs_data:
            return
        if (data := get_example_data(self.trainer)) is None:
            raise FlowzooError(
                f"{type(self).__name__} needs the teacher's data, as an ImageData or a TensorData; "
                f"got `datamodule`={getattr(self.trainer, 'datamodule', None)!r}."
            )
        data.apply_space(self.space, "the teacher")
        data.setup(stage)  # Lightning called it before the space was changed.

    def on_fit_start(self) -> None:
        """Start in training mode, because Lightning warns about modules in evaluation mode."""
        self.train()

    def on_train_start(self) -> None:
        """Capture the teacher's ODE as a second CUDA graph."""
        super().on_train_start()
        self.pair_cache.clear()  # An earlier `fit` may have used another device or rank.
        self.teacher_graph = GraphedFunction(self.teacher.solve_ode, self.device) if self.step_graph else None

    def on_train_end(self) -> None:
        """Release the teacher's CUDA graph."""
        super().on_train_end()
        self.teacher_graph = None
