"""Fréchet distance, KID, Inception Score and the k-NN metrics, from the features of generated and real examples."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from flowzoo.data.datasets import get_fixed_permutation
from flowzoo.evaluation.features.base import FeatureExtractor, use_full_precision
from flowzoo.evaluation.metrics.frechet import Gaussian, compute_frechet_distance, fit_gaussian
from flowzoo.evaluation.metrics.pairwise import compute_knn_radii, compute_manifold_overlap, find_distinct_points
from flowzoo.utils.cache import get_or_create_cache_entry
from flowzoo.utils.errors import FlowzooError, format_list
from flowzoo.utils.files import hash_values
from flowzoo.utils.logs import logger

MIN_EXAMPLE_COUNT = 32
KID_SUBSET_COUNT, KID_SUBSET_SIZE, INCEPTION_SPLIT_COUNT = 100, 1000, 10
SUBSET_SEED = 2020  # torch-fidelity's seed, so that both tools select the same subsets and splits
CPU = torch.device("cpu")


@dataclass
class ReferenceFeatures:
    """Real features, precomputed statistics, or both. With a `key`, derived values are cached on disk."""

    features: Tensor | None
    key: str | None = None
    statistics: Gaussian | None = None
    derived_values: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)

    @property
    def count(self) -> int | None:
        """The number of real examples, or None if only statistics are known."""
        return None if self.features is None else len(self.features)

    @cached_property
    def distinct_indices(self) -> Tensor:
        """The indices of the deduplicated examples. Duplicates would shrink their k-NN radii to 0."""
        assert self.features is not None
        indices = find_distinct_points(self.features)
        if duplicate_count := len(self.features) - len(indices):
            logger.info(
                f"{duplicate_count:,} of the {len(self.features):,} real examples are duplicates. "
                f"Precision, recall, density and coverage use the {len(indices):,} distinct ones."
            )
        return indices

    def get_gaussian(self) -> Gaussian:
        """Return the precomputed statistics, or else the Gaussian fitted to the features."""
        features = self.features
        if self.statistics is not None:
            return self.statistics
        assert features is not None
        return self.get_or_compute("gaussian", lambda: fit_gaussian(features))

    def require_width(self, width: int, name: str) -> None:
        """Raise unless the reference has `width` dimensions, as the extractor `name` does."""
        if (reference_width := len(self.get_gaussian()[0])) != width:
            raise FlowzooError(
                f"The reference has {reference_width:,} dimensions, but the features '{name}' of the samples have "
                f"{width:,}. Use the features that the reference was computed with."
            )

    def get_or_compute(self, name: str, compute: Callable[[], tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        """Return the derived value `name` from memory, from the disk cache, or from `compute`."""
        if name not in self.derived_values and self.key is None:
            self.derived_values[name] = compute()
        elif name not in self.derived_values:
            entry = f"features/{hash_values(self.key, name)}.safetensors"
            tensors = get_or_create_cache_entry(
                entry, lambda path: save_file(dict(zip("ab", compute(), strict=True)), path), load_file
            )
            self.derived_values[name] = tensors["a"], tensors["b"]
        return self.derived_values[name]


def require_min_count(count: int, description: str, k: int = 1) -> None:
    """Raise unless `count` examples, called `description` in the message, suffice for metrics with `k` neighbors."""
    if k < 1:
        raise FlowzooError(f"`k`, the number of neighbors, must be >= 1, got {k}.")
    if count < (min_count := max(MIN_EXAMPLE_COUNT, k + 1)):
        raise FlowzooError(
            f"{count} {description} are too few for the metrics. At least {min_count} are required, "
            "and thousands for a low variance."
        )


def sample_kid_subsets(generated_count: int, real_count: int) -> tuple[Tensor, Tensor]:
    """Return the membership masks of the generated and real subsets, each of shape (point_count, subset_count)."""
    subset_size, rng = min(KID_SUBSET_SIZE, generated_count, real_count), np.random.RandomState(SUBSET_SEED)
    masks = torch.zeros(generated_count, KID_SUBSET_COUNT), torch.zeros(real_count, KID_SUBSET_COUNT)
    for subset_index in range(KID_SUBSET_COUNT):
        for mask in masks:
            mask[rng.choice(len(mask), subset_size, replace=False), subset_index] = 1
    return masks


def compute_inception_score(logits: Tensor) -> dict[str, float]:
    """Return the mean and standard deviation of the Inception Score over splits of `logits`."""
    order, scores = np.random.RandomState(SUBSET_SEED).permutation(len(logits)), []
    for split in range(INCEPTION_SPLIT_COUNT):
        start, stop = (index * len(logits) // INCEPTION_SPLIT_COUNT for index in (split, split + 1))
        probabilities = logits[order[start:stop]].double().softmax(1)
        marginal_entropy = torch.special.entr(probabilities.mean(0)).sum()
        scores.append(float((marginal_entropy - torch.special.entr(probabilities).sum(1).mean()).exp()))
    return {"inception_score": float(np.mean(scores)), "inception_score_std": float(np.std(scores))}


def get_neighbor_counts(
    reference: ReferenceFeatures, sample_count: int, extractor: FeatureExtractor
) -> tuple[int, int]:
    """Return how many samples and how many real examples the k-NN metrics use."""
    counts = sample_count, len(reference.distinct_indices)
    return (min(*counts, extractor.max_neighbor_count),) * 2 if extractor.max_neighbor_count else counts


def describe_neighbor_sets(
    reference: ReferenceFeatures, sample_count: int, extractor: FeatureExtractor
) -> dict[str, int]:
    """Return the protocol entries of the k-NN metrics, if those subsample or deduplicate the sets."""
    if reference.count is None or not (
        extractor.max_neighbor_count or len(reference.distinct_indices) < reference.count
    ):
        return {}
    knn_sample_count, knn_real_count = get_neighbor_counts(reference, sample_count, extractor)
    return {"n_samples_knn": knn_sample_count, "n_real_knn": knn_real_count}


def compare_sets(
    generated: Tensor, reference: ReferenceFeatures, k: int, device: torch.device
) -> tuple[dict[str, float], dict[str, float]]:
    """Return KID, and precision, recall, density and coverage, from one pass over all pairs."""
    real = reference.features
    assert real is not None
    masks = sample_kid_subsets(len(generated), len(real))
    subset_size = float(masks[0][:, 0].sum())
    generated_radii, generated_sums = compute_knn_radii(generated, masks[0], k, device)
    real_radii, real_sums = reference.get_or_compute(
        f"radii k={k} against {len(generated)}", lambda: compute_knn_radii(real, masks[1], k, device)
    )
    neighborhood_counts, is_recalled, is_covered, cross_sums = compute_manifold_overlap(
        (generated, real), masks, (generated_radii, real_radii), device
    )
    mmd = (generated_sums + real_sums) / (subset_size * (subset_size - 1)) - 2 * cross_sums / subset_size**2
    per_point_values = {
        "precision": neighborhood_counts > 0,
        "recall": is_recalled,
        "density": neighborhood_counts / k,
        "coverage": is_covered,
    }
    kid = {"kid": float(mmd.mean()), "kid_std": float(mmd.std(correction=0))}
    return kid, {name: float(values.double().mean()) for name, values in per_point_values.items()}


def compute_pairwise_metrics(
    generated: Tensor, reference: ReferenceFeatures, extractor: FeatureExtractor, k: int, device: torch.device
) -> dict[str, float]:
    """Return KID on the full sets, and the k-NN metrics on subsets of the sizes from `get_neighbor_counts`."""
    assert reference.features is not None
    kid, neighbor_scores = compare_sets(generated, reference, k, device)
    sample_count, real_count = get_neighbor_counts(reference, len(generated), extractor)
    if real_count <= k:
        logger.info(
            f"Precision, recall, density and coverage need more than k={k} distinct real examples, got {real_count}."
        )
        return kid
    if (sample_count, real_count) != (len(generated), reference.count):
        real_indices = reference.distinct_indices[
            np.sort(get_fixed_permutation(len(reference.distinct_indices))[:real_count])
        ]
        subset = ReferenceFeatures(
            reference.features[real_indices], reference.key and hash_values(reference.key, real_count)
        )
        sample_indices = np.sort(get_fixed_permutation(len(generated))[:sample_count])
        neighbor_scores = compare_sets(generated[sample_indices], subset, k, device)[1]
    return kid | neighbor_scores


def compute_feature_metrics(
    generated: Tensor, reference: ReferenceFeatures, extractor: FeatureExtractor, k: int = 3, device: torch.device = CPU
) -> dict[str, float]:
    """Return the metrics of the `generated` features. A reference without features gives no KID or k-NN metrics."""
    require_min_count(len(generated), "samples", k)
    if reference.count is not None:
        require_min_count(reference.count, "real examples", k)
    for description, features in (("samples", generated), ("real examples", reference.features)):
        if features is not None and not features.isfinite().all():
            raise FlowzooError(f"Some features of the {description} are non-finite (NaN or infinity).")
    device = device if device.type == "cuda" else CPU  # Other accelerators lack float64.
    with use_full_precision(device):
        reference.require_width(generated.shape[1], extractor.name)
        scores = {extractor.distance_key: compute_frechet_distance(fit_gaussian(generated), reference.get_gaussian())}
        if reference.features is not None:
            scores |= compute_pairwise_metrics(generated, reference, extractor, k, device)
        if (logits := extractor.compute_logits(generated)) is not None:
            scores |= compute_inception_score(logits)
    if overflowed := [name for name, value in scores.items() if not math.isfinite(value)]:
        raise FlowzooError(
            f"The features are too large to score: {format_list(overflowed)} overflowed. Normalize them."
        )
    return scores
