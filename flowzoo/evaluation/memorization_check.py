"""The memorization check of a model: how many samples it generates, and under which conditions."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, Self, cast
from weakref import WeakKeyDictionary

import numpy as np
import torch

from flowzoo.data.datasets import ArrayDataset
from flowzoo.evaluation.memorization import TrainingIndex
from flowzoo.evaluation.metrics.scores import CPU, MIN_EXAMPLE_COUNT
from flowzoo.evaluation.result import EvaluationResult
from flowzoo.evaluation.schedule import MAX_PREVIEW_COUNT, MIN_SAMPLE_COUNT, choose_preview_count
from flowzoo.models.sampling.sampler import Sampler
from flowzoo.training.distributed.context import DistributedContext
from flowzoo.utils.progress import ProgressTask

if TYPE_CHECKING:  # Evaluating sample sets does not import Lightning.
    from flowzoo.data.base import ExampleData

MAX_SAMPLES_IN_TRAINING, MAX_SAMPLES_IN_EVAL, MAX_SAMPLE_VALUES = 512, 2048, 2**26


@dataclass
class MemorizationCheck:
    """Searches `train` for the originals of samples. All ranks must make the same calls; rank 0 holds the index."""

    index_class: ClassVar[type[TrainingIndex]] = TrainingIndex
    allows_bfloat16: ClassVar[bool] = False  # whether its rounding is far below the distances between examples

    train: ArrayDataset
    validation: ArrayDataset | None
    max_sample_count: int = MAX_SAMPLES_IN_EVAL
    device: torch.device = CPU
    results: dict[int, EvaluationResult] = field(default_factory=dict)  # by step, for the run's report
    latest_samples: dict[tuple[int, int], np.ndarray] = field(default_factory=dict)  # for the run's preview

    @classmethod
    def get_or_create(cls, data: "ExampleData") -> Self:
        """Return the check of a run on `data`, so that its callback and its report use one index."""
        train, validation = data.splits
        if data not in CHECKS_BY_DATAMODULE or CHECKS_BY_DATAMODULE[data].train is not train:
            CHECKS_BY_DATAMODULE[data] = cls(train, validation, MAX_SAMPLES_IN_TRAINING)
        return cast(Self, CHECKS_BY_DATAMODULE[data])

    @cached_property
    def index(self) -> TrainingIndex:
        """The nearest-neighbor index of `train`."""
        return self.index_class(self.train, self.validation, self.device)

    def choose_sample_count(self, model: Sampler) -> int:
        """Return how many samples to generate when no other metric needs samples."""
        preview_count = choose_preview_count(model)
        return MIN_SAMPLE_COUNT if preview_count == MAX_PREVIEW_COUNT else preview_count

    def limit_sample_count(self, count: int, shape: tuple[int, ...]) -> int:
        """Return how many of `count` samples of `shape` are searched, given that they are kept in memory."""
        return min(count, self.max_sample_count, max(MAX_SAMPLE_VALUES // math.prod(shape), MAX_PREVIEW_COUNT))

    def check_samples(self, samples: ArrayDataset, ranks: DistributedContext) -> EvaluationResult:
        """Return the memorization metrics of `samples`."""
        scores, pairs = ranks.run_on_rank_zero(
            lambda: self.index.score_samples(samples.subsample(self.max_sample_count))
        )
        return EvaluationResult(scores, pairs=pairs)

    @ProgressTask("Searching for copies")
    def check_model(self, model: Sampler, count: int, ranks: DistributedContext, seed: int = 0) -> EvaluationResult:
        """Return the memorization metrics of up to `count` samples of `model`."""
        count = self.limit_sample_count(count, model.space.example_shape)
        vectors = self.choose_conditions(model, count)
        batches = ranks.map_shards(
            count, lambda indices: [batch.values for batch in model.generate_batches(indices, seed, vectors=vectors)]
        )
        samples = np.concatenate(batches)
        if seed == 0 and vectors is None:
            self.latest_samples = {(id(model.generator), model.metadata.step): samples}
        return self.check_samples(ArrayDataset.from_arrays(samples, ""), ranks)

    def get_checked_samples(self, model: Sampler) -> np.ndarray | None:
        """Return the first samples of seed 0, if the latest check was of `model` and generated them."""
        return self.latest_samples.get((id(model.generator), model.metadata.step))

    def choose_conditions(self, model: Sampler, count: int) -> np.ndarray | None:
        """Return training captions, or continuous conditions from outside the training set.

        Under a training example's continuous condition, a correct model also generates a sample near that example.
        """
        vectors = self.train.subsample_vectors(count) if model.space.takes_vectors else None
        if vectors is None or model.space.text:
            return vectors
        if self.validation and self.validation.vectors is not None and len(self.validation) >= MIN_EXAMPLE_COUNT:
            return self.validation.subsample_vectors(count)
        # This combination of two conditions preserves their mean and covariance.
        mean, rolled_vectors = vectors.mean(0), np.roll(vectors, len(vectors) // 2, axis=0)
        return np.asarray(mean + (vectors + rolled_vectors - 2 * mean) / math.sqrt(2))


CHECKS_BY_DATAMODULE: "WeakKeyDictionary[ExampleData, MemorizationCheck]" = WeakKeyDictionary()


def describe_copies(scores: dict[str, float]) -> str:
    """Return the start of a message about the fraction of near copies."""
    return f"{scores['near_copies']:.0%} of the samples are near copies of training examples"
