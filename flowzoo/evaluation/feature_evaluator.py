"""Metrics in a feature space: Fréchet distance, KID, precision, recall, density and coverage."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flowzoo.data.datasets import ArrayDataset
from flowzoo.evaluation.evaluator import Evaluator
from flowzoo.evaluation.extraction import (
    compute_cache_key,
    concatenate_chunks,
    extract_features,
    get_chunk_size,
    get_or_extract_features,
)
from flowzoo.evaluation.features.base import FeatureExtractor, IdentityFeatureExtractor
from flowzoo.evaluation.memorization_check import MemorizationCheck
from flowzoo.evaluation.metrics.pairwise import find_distinct_points
from flowzoo.evaluation.metrics.scores import (
    CPU,
    ReferenceFeatures,
    compute_feature_metrics,
    describe_neighbor_sets,
    require_min_count,
)
from flowzoo.evaluation.result import EvaluationResult
from flowzoo.evaluation.schedule import MAX_REFERENCE_COUNT
from flowzoo.evaluation.statistics import FeatureStatistics
from flowzoo.models.sampling.sampler import Sampler
from flowzoo.models.sampling.scorer import ImageTextScorer
from flowzoo.training.distributed.context import DistributedContext
from flowzoo.utils.errors import FlowzooError
from flowzoo.utils.logs import logger
from flowzoo.utils.progress import ProgressTask

MAX_SILENT_DUPLICATE_FRACTION = 0.01


@dataclass(frozen=True)
class SampleFeatures:
    """The features of a sample set, with what was recorded while generating it."""

    features: Tensor
    protocol: dict[str, Any] = field(default_factory=dict)
    scores: dict[str, float] = field(default_factory=dict)  # metrics that are not computed from `features`
    value_batches: list[np.ndarray] = field(default_factory=list)  # the first samples, for the memorization check


@dataclass
class FeatureEvaluator(Evaluator):
    """Compares the features of samples with those of `real`. All ranks must make the same calls.

    Attributes:
        extractor: Maps examples to features.
        real: The reference examples, or the mean and covariance of their features.
        memorization_check: Adds the memorization metrics to each result.
        k: The number of neighbors in precision, recall, density and coverage.
        scorer: Adds the agreement of samples with their prompts.
    """

    extractor: FeatureExtractor
    real: ArrayDataset | FeatureStatistics
    memorization_check: MemorizationCheck | None = None
    k: int = 3
    device: torch.device = CPU
    ranks: DistributedContext = field(default_factory=DistributedContext)
    scorer: ImageTextScorer | None = None

    @cached_property
    def reference(self) -> ReferenceFeatures:
        """The features or statistics of `real`."""
        real = self.real
        dataset, gaussian = (real, None) if isinstance(real, ArrayDataset) else (real.images, real.gaussian)
        if dataset is None:
            return ReferenceFeatures(None, statistics=gaussian)
        require_min_count(len(dataset), "real examples", self.k)
        dataset = dataset.subsample(self.extractor.max_reference_count or len(dataset))
        features = get_or_extract_features(self.extractor, dataset, self.device, self.ranks)
        return ReferenceFeatures(features, compute_cache_key(self.extractor, dataset), gaussian)

    def get_criterion(self, sample_count: int) -> str:
        """Return the Fréchet distance for large sets. On small ones its bias dominates, and KID is unbiased."""
        is_large = isinstance(self.real, FeatureStatistics) or len(self.real) >= MAX_REFERENCE_COUNT
        return self.extractor.distance_key if is_large and sample_count >= MAX_REFERENCE_COUNT else "kid"

    def compute_metrics(self, features: Tensor) -> dict[str, float]:
        """Return the metrics of sample `features`, shape (n, d), against `self.reference`. Runs on rank 0 only."""
        return compute_feature_metrics(features, self.reference, self.extractor, self.k, self.device)

    def evaluate_samples(self, samples: ArrayDataset) -> EvaluationResult:
        """Return the metrics of a sample set."""
        self.require_comparable(samples.shape, len(samples))
        features = extract_features(self.extractor, samples, self.device, self.ranks, "Features of the samples")
        duplicate_count = len(features) - len(find_distinct_points(features))
        if duplicate_count > MAX_SILENT_DUPLICATE_FRACTION * len(features):
            logger.info(f"{duplicate_count:,} of the {len(features):,} samples are duplicates, which lowers recall.")
        result, check = self.build_result(SampleFeatures(features)), self.memorization_check
        return result.merge_result(check.check_samples(samples, self.ranks)) if check else result

    def evaluate_model(self, model: Sampler, sample_count: int, seed: int = 0) -> EvaluationResult:
        space, check = model.space, self.memorization_check
        self.require_comparable(space.example_shape, sample_count)
        if check is None:
            return self.build_result(self.generate_features(model, sample_count, seed))
        if space.vector_codec or (space.text and self.real is not check.train):
            # The memorization check samples under different conditions.
            checked_count = min(sample_count, check.choose_sample_count(model)) if space.text else sample_count
            copy_result = check.check_model(model, checked_count, self.ranks, seed)
            return self.build_result(self.generate_features(model, sample_count, seed)).merge_result(copy_result)
        checked_count = check.limit_sample_count(sample_count, space.example_shape)
        samples = self.generate_features(model, sample_count, seed, checked_count)
        values = ArrayDataset.from_arrays(np.concatenate(samples.value_batches), "")
        return self.build_result(samples).merge_result(check.check_samples(values, self.ranks))

    def require_comparable(self, sample_shape: tuple[int, ...], sample_count: int) -> None:
        """Raise, before any features are extracted, if such samples cannot be compared with the reference."""
        require_min_count(sample_count, "samples", self.k)
        if isinstance(self.extractor, IdentityFeatureExtractor) and isinstance(self.real, ArrayDataset):
            validation = self.memorization_check.validation if self.memorization_check else None
            for name, shape in (("samples", sample_shape), ("validation examples", (validation or self.real).shape)):
                if not shape or shape != self.real.shape:
                    raise FlowzooError(
                        f"The features 'pixels' require one shape, but the {name} have {shape or 'several'} "
                        f"and the real data has {self.real.shape or 'several'}."
                    )
        elif isinstance(self.real, FeatureStatistics) and sample_shape:
            width = self.extractor(np.zeros((1, *sample_shape), np.uint8), self.device).shape[1]
            ReferenceFeatures(None, statistics=self.real.gaussian).require_width(width, self.extractor.name)

    def generate_features(self, model: Sampler, sample_count: int, seed: int, kept_count: int = 0) -> SampleFeatures:
        """Sample under the reference's conditions, and return the features and the first `kept_count` values."""
        vectors = None
        if model.space.takes_vectors and isinstance(self.real, ArrayDataset):
            vectors = self.real.subsample_vectors(sample_count)
        if not (model.space.text and vectors is not None):
            vectors = model.parse_condition(vectors, 0 if vectors is None else len(vectors))
        chunk_size = get_chunk_size(self.extractor, self.device)
        batch_nfes, agreement_sums, kept_batches = [], [], []

        def generate_shard(indices: range) -> list[Tensor]:
            chunks, done_count = [], 0
            with ProgressTask("Sampling and scoring") as bar:
                for batch in model.generate_batches(indices, seed, vectors=vectors):
                    batch_nfes.append(batch.nfe)
                    if (remaining_count := kept_count - indices.start - done_count) > 0:
                        kept_batches.append(batch.values[:remaining_count])
                    if self.scorer and batch.prompts is not None:
                        agreements = self.scorer.compute_agreement(batch.values, batch.prompts.tolist(), self.device)
                        agreement_sums.append(float(agreements.sum()))
                    for start in range(0, len(batch.values), chunk_size):
                        bar.update_progress(done_count / len(indices))
                        chunks.append(self.extractor(batch.values[start : start + chunk_size], self.device))
                        done_count += len(chunks[-1])
            return chunks

        features, sampling = concatenate_chunks(self.ranks.map_shards(sample_count, generate_shard)), model.sampling
        value_batches = [batch for batches in self.ranks.all_gather_results(lambda: kept_batches) for batch in batches]
        protocol = {
            "seed": seed,
            "solver": sampling.solver if "solver" in model.generator.sampling_options else model.generator.kind,
            "steps": None if sampling.is_adaptive else sampling.steps,
            "guidance": sampling.guidance
            if model.metadata.distilled_guidance is None
            else model.metadata.distilled_guidance,
            "nfe": sum(self.ranks.all_gather_results(lambda: sum(batch_nfes))) / sample_count,
            **({"precision": model.precision} if model.precision != "32" else {}),
        }
        if not (self.scorer and vectors is not None):
            return SampleFeatures(features, protocol, value_batches=value_batches)
        scores = {"agreement": sum(self.ranks.all_gather_results(lambda: sum(agreement_sums))) / sample_count}
        return SampleFeatures(features, protocol | {"scorer": self.scorer.name}, scores, value_batches)

    def build_result(self, samples: SampleFeatures) -> EvaluationResult:
        """Compute the metrics of `samples`, and attach the protocol."""
        protocol = {
            "features": self.extractor.name,
            "weights": self.extractor.weights_hash,
            "resize": self.extractor.resize_method,
            "reference": self.real.key[:16],
            "n_samples": len(samples.features),
            "n_real": self.reference.count,
            "k": self.k,
            **describe_neighbor_sets(self.reference, len(samples.features), self.extractor),
            **dict.fromkeys(("seed", "solver", "steps", "guidance", "nfe")),
            **({"scorer": None} if self.scorer else {}),
            **samples.protocol,
        }
        scores = self.ranks.run_on_rank_zero(lambda: self.compute_metrics(samples.features))
        return EvaluationResult(scores | samples.scores, protocol)
