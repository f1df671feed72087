"""The definition of a near copy, used by training, reports and `flowzoo eval`.

A sample's distance ratio is its distance to the nearest training example over its mean distance to the next nearest
ones. A copy has a ratio near 0. Blurring brings a sample closer to all examples alike, so the ratio is unchanged.
The threshold comes from the ratios that training examples have among each other, so no validation set is needed.
Small clusters lower that threshold, so a sample also counts if its absolute distance is far below those of the data.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from flowzoo.codecs.arrays import StandardizingCodec
from flowzoo.codecs.base import Codec
from flowzoo.data.datasets import ArrayDataset, get_chunk_size, get_fixed_permutation
from flowzoo.data.duplicates import can_be_discrete, find_point_masses, group_duplicates
from flowzoo.evaluation.features.base import (
    ExampleArrays,
    IdentityFeatureExtractor,
    get_examples_per_chunk,
    use_full_precision,
)
from flowzoo.evaluation.metrics.pairwise import find_nearest_neighbors
from flowzoo.utils.progress import track_progress

NEIGHBOR_COUNT, PAIR_COUNT = 8, 12
FALSE_POSITIVE_RATE = 0.05
MAX_NEAR_COPIES = 0.2  # With sampling error, a model that passes stays below 0.25.
NEAR_DUPLICATE_RATIO = 0.25
DISTANCE_MARGIN = 0.5  # Blurring shortens distances by up to 1 / sqrt(2).
MIN_CALIBRATION_COUNT, MAX_CALIBRATION_COUNT = 20, 512
MIN_INDEX_WIDTH, MAX_INDEX_WIDTH, MAX_INDEX_VALUES = 128, 1024, 2**27


def is_copying(scores: Mapping[str, float]) -> bool:
    """Return whether too many samples are near copies, beyond those that the data's point masses account for."""
    expected = scores.get("point_mass_fraction", 0)
    return scores.get("near_copies", 0) > expected + MAX_NEAR_COPIES * (1 - expected)


class Matches(NamedTuple):
    """For each query, its nearest point, and the distance to that point: absolute, and relative to three others."""

    nearest: Tensor
    distances: Tensor
    ratios: Tensor  # distance / mean distance to the next nearest points
    centroid_ratios: Tensor  # distance / distance to the centroid of those points
    origin_ratios: Tensor  # distance / distance to the origin, which for arrays is the mean of the data


def drop_near_duplicates(matches: Matches) -> Matches:
    """Return the matches of real examples without those of near duplicates, which would lower a quantile to 0.

    Small centroid ratios occur by chance too: in one dimension, up to twice as often as in the next interval.
    """
    small_count = int((matches.centroid_ratios < NEAR_DUPLICATE_RATIO).sum())
    chance_count = int((matches.centroid_ratios < 2 * NEAR_DUPLICATE_RATIO).sum()) - small_count
    excess_count = max(small_count - 2 * chance_count, 0)
    kept_indices = matches.centroid_ratios.argsort(stable=True)[excess_count:]
    return Matches(*(column[kept_indices] for column in matches))


def choose_threshold(ratios: Tensor) -> float:
    """Return the ratio below which a sample is a near copy, given the `ratios` of real examples."""
    if len(ratios) < 3:
        return NEAR_DUPLICATE_RATIO
    shrinkage = len(ratios) / (len(ratios) + 6)  # Few ratios overestimate a low quantile.
    return float(ratios.quantile(FALSE_POSITIVE_RATE)) * shrinkage


def split_indices(indices: np.ndarray, examples: ArrayDataset) -> list[np.ndarray]:
    """Split `indices` into chunks whose examples fit in memory."""
    size = get_examples_per_chunk(examples.shape)
    return [indices[start : start + size] for start in range(0, len(indices), size)]


class TrainingIndex:
    """A nearest-neighbor index of the distinct examples of `train`, by their raw values.

    High-dimensional examples are reduced with a count sketch, which preserves distances, to bound the index size.
    The `validation` examples, if there are enough, are the baseline of `novelty`.
    """

    def __init__(self, train: ArrayDataset, validation: ArrayDataset | None, device: torch.device) -> None:
        self.train, self.device = train, device
        self.extractor = IdentityFeatureExtractor(self.fit_codec())
        value_count = math.prod(train.shape)
        self.width = min(value_count, max(min(MAX_INDEX_VALUES // len(train), MAX_INDEX_WIDTH), MIN_INDEX_WIDTH))
        self.signs = torch.from_numpy(np.random.RandomState(0).choice(np.array([-1, 1], np.float32), value_count))
        points = torch.empty(len(train), self.width)

        def embed_chunks() -> Iterator[np.ndarray]:
            size = get_chunk_size(train)
            for index, chunk in enumerate(
                track_progress(train.iterate_chunks(size), -(-len(train) // size), "Indexing the data")
            ):
                points[index * size : (index + 1) * size] = self.compute_sketch(
                    self.extractor.preprocess_examples(chunk, device)
                )
                yield np.asarray(chunk)

        groups = group_duplicates(embed_chunks())
        self.indices = np.unique(groups)  # indices of the distinct examples in `train`
        self.points = points if len(self.indices) == len(train) else points[self.indices]
        values = train.get_examples(slice(None))[0] if can_be_discrete(train) else None
        self.point_mass_fraction = float(find_point_masses(groups, values).mean())
        self.neighbor_count = max(min(NEIGHBOR_COUNT, len(self.points) - 2), 1)
        _, distances, ratios, *_ = self.match_leave_one_out()
        self.distance_threshold = 0.0
        if len(distances) >= MIN_CALIBRATION_COUNT:
            self.distance_threshold = DISTANCE_MARGIN * float(distances.quantile(FALSE_POSITIVE_RATE))
        self.threshold = choose_threshold(ratios)
        if validation:
            validation = validation.subsample(MAX_CALIBRATION_COUNT)
            validation_ratios = drop_near_duplicates(self.match_examples(validation, np.arange(len(validation)))).ratios
            ratios = validation_ratios if len(validation_ratios) >= MIN_CALIBRATION_COUNT else ratios
        self.baseline = (float(ratios.median()) if len(ratios) else 0) or 1.0

    def fit_codec(self) -> Codec:
        """Return the codec in whose units distances are measured."""
        return StandardizingCodec.fit(self.train.iterate_chunks(get_chunk_size(self.train)))

    def prepare_views(self, examples: ExampleArrays) -> list[Tensor]:
        """Return the encoded `examples`, followed by each transformation of them that also counts as a copy."""
        return [self.extractor.preprocess_examples(examples, self.device)]

    def filter_copy_candidates(self, samples: ArrayDataset, matches: Matches, is_candidate: np.ndarray) -> np.ndarray:
        """Return the mask `is_candidate` without the samples that are nearer to the data mean than to their match."""
        return np.asarray(is_candidate & (matches.origin_ratios < 1).numpy())

    def compute_sketch(self, values: Tensor) -> Tensor:
        """Flatten encoded examples and reduce them to shape (batch_size, width)."""
        values = values.flatten(1)
        if values.shape[1] == self.width:
            return values
        padded = functional.pad(values * self.signs, (0, -values.shape[1] % self.width))
        return padded.unflatten(1, (-1, self.width)).sum(1)

    def match_leave_one_out(self) -> Matches:
        """Match a subset of the training examples against all other training examples."""
        if len(self.points) < 3:
            return Matches(*torch.empty(len(Matches._fields), 0))
        positions = np.sort(get_fixed_permutation(len(self.points))[:MAX_CALIBRATION_COUNT])
        return drop_near_duplicates(
            self.match_examples(self.train, self.indices[positions], torch.from_numpy(positions))
        )

    def match_queries(self, queries: Tensor, excluded: Tensor | None) -> Matches:
        """Return the nearest point of each query. Query i ignores the point `excluded[i]`."""
        count = min(self.neighbor_count + 1, len(self.points))
        with use_full_precision(self.device):
            neighbors = find_nearest_neighbors(queries, self.points, count, self.device, excluded)
        # Subtracting directly puts an exact copy at distance 0, not at the rounding error of the search.
        distances = torch.stack([(queries - self.points[column]).norm(dim=1) for column in neighbors.T], dim=1)
        origin_distances = queries.norm(dim=1)
        scales = [origin_distances] * 3  # A single example has no other neighbors.
        if count > 1:
            scales[:2] = distances[:, 1:].mean(1), (queries - self.points[neighbors[:, 1:]].mean(1)).norm(dim=1)
        ratios = [(distances[:, 0] / scale).nan_to_num(0) for scale in scales]
        return Matches(neighbors[:, 0], distances[:, 0], *ratios)

    def match_examples(self, examples: ArrayDataset, indices: np.ndarray, excluded: Tensor | None = None) -> Matches:
        """Match `examples` at `indices`. Each example takes the match of its view with the lowest ratio."""
        chunks = [
            [self.compute_sketch(view) for view in self.prepare_views(examples.get_examples(chunk_indices)[0])]
            for chunk_indices in split_indices(indices, examples)
        ]
        views = [torch.cat(view_chunks) for view_chunks in zip(*chunks, strict=True)]
        queries = torch.cat(views)
        matches = self.match_queries(queries, None if excluded is None else excluded.repeat(len(views)))
        best_view = matches.ratios.view(len(views), -1).argmin(0, keepdim=True)
        return Matches(*(column.view(len(views), -1).gather(0, best_view)[0] for column in matches))

    def score_samples(self, samples: ArrayDataset) -> tuple[dict[str, float], list[tuple[np.ndarray, np.ndarray]]]:
        """Return the scores, and the samples of lowest ratio paired with their nearest training examples."""
        matches = self.match_examples(samples, np.arange(len(samples)))
        ratios, original_indices = matches.ratios, self.indices[matches.nearest.numpy()]
        is_candidate = ((ratios <= self.threshold) | (matches.distances < self.distance_threshold)).numpy()
        is_copy = self.filter_copy_candidates(samples, matches, is_candidate)
        scores = {"novelty": float(ratios.median()) / self.baseline, "near_copies": float(is_copy.mean())}
        if self.point_mass_fraction:
            scores["point_mass_fraction"] = self.point_mass_fraction
        pair_indices = ratios.argsort(stable=True)[:PAIR_COUNT].numpy()
        originals = self.train.get_examples(original_indices[pair_indices])[0]
        return scores, list(zip(samples.get_examples(pair_indices)[0], originals, strict=True))
