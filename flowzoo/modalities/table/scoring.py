"""The fidelity, classifier and privacy metrics of synthetic rows against a real table."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from flowzoo.codecs.table.codec import TableCodec
from flowzoo.codecs.table.columns import CategoricalColumn, PIIColumn
from flowzoo.codecs.table.entity_counts import Entities, combine_codes, mark_first_occurrences
from flowzoo.data.datasets import ArrayDataset, get_fixed_permutation
from flowzoo.evaluation.metrics.scores import MIN_EXAMPLE_COUNT, require_min_count
from flowzoo.modalities.table.datamodule import TableData
from flowzoo.modalities.table.metrics import classifiers
from flowzoo.modalities.table.metrics.leaks import CopyDetector
from flowzoo.modalities.table.metrics.statistics import (
    TableFeatureEncoder,
    compute_nearest_distances,
    compute_pair_error,
    compute_precision_and_recall,
    compute_proximity_metrics,
    compute_shape_errors,
)
from flowzoo.modalities.table.splits import get_entities
from flowzoo.models.sampling.sampler import Sampler
from flowzoo.utils.errors import FlowzooError
from flowzoo.utils.progress import ProgressTask

MAX_QUERY_COUNT = 10_000  # rows in a nearest-neighbor search
MIN_MEMBER_COUNT = 1000  # minimum number of training entities in the membership metric


def shuffle_rows(values: np.ndarray) -> np.ndarray:
    """Return `values` in a fixed pseudorandom order, so that any prefix is a random subset."""
    return values[get_fixed_permutation(len(values))]


def select_representatives(entities: Entities, row_count: int) -> np.ndarray:
    """Return the index of the first row of each entity among the first `row_count` rows."""
    return np.arange(row_count) if entities is None else np.flatnonzero(mark_first_occurrences(entities[:row_count]))


def sample_rows(model: Sampler, row_count: int, seed: int = 0) -> np.ndarray:
    """Return the encoded values of generated rows, shape (row_count, column_count)."""
    batches = []
    with ProgressTask("Sampling") as bar:
        bar.update_progress(0)
        for batch in model.stream_samples(row_count, seed):
            batches.append(batch.values)
            if (done_count := sum(map(len, batches))) < row_count:
                bar.update_progress(done_count / row_count)
    return np.concatenate(batches)


@dataclass
class TableScorer:
    """Compares rows with the splits of `data`. `values` have every column; `rows` have only the `public_columns`.

    Attributes:
        data: The real table.
        max_row_count: The maximum number of rows that are used from each split.
        k: The number of neighbors in precision and recall.
        paper: Whether to add the utility metrics of the IT-GAN paper.
    """

    data: TableData
    max_row_count: int
    k: int = 3
    paper: bool = False

    @property
    def codec(self) -> TableCodec:
        """The codec of the real table."""
        return self.data.space.require_codec(TableCodec)

    @cached_property
    def public_columns(self) -> list[int]:
        """The indices of the columns that are not PII."""
        return [index for index, column in enumerate(self.codec.columns) if not isinstance(column, PIIColumn)]

    @cached_property
    def target_index(self) -> int | None:
        """The index of the target among the `public_columns`."""
        name = self.data.target
        return None if name is None else self.public_columns.index(self.codec.get_column_index(name))

    @property
    def unsupported_reason(self) -> str | None:
        """The reason that no metric can be computed on this table, or None."""
        if not self.public_columns:
            return "All columns are private, so there is nothing to score."
        train_count, validation_count = len(self.data.train_dataset), len(self.data.validation_dataset or ())
        if min(train_count, validation_count) < MIN_EXAMPLE_COUNT:
            return (
                f"Scores need {MIN_EXAMPLE_COUNT} training rows and {MIN_EXAMPLE_COUNT} validation rows, "
                f"got {train_count} and {validation_count}."
            )
        return None

    @property
    def validation_dataset(self) -> ArrayDataset:
        """The validation split. Raises if there is an `unsupported_reason`."""
        if self.unsupported_reason:
            raise FlowzooError(self.unsupported_reason)
        assert self.data.validation_dataset is not None
        return self.data.validation_dataset

    def read_values(self, dataset: ArrayDataset) -> np.ndarray:
        """Return up to `max_row_count` shuffled rows of `dataset`, with every column."""
        return shuffle_rows(dataset.subsample(self.max_row_count).get_examples(slice(None))[0])

    def read_entities(self, dataset: ArrayDataset) -> Entities:
        """Return the entity index of each row of `read_values(dataset)`."""
        entities = get_entities(dataset.subsample(self.max_row_count))
        return None if entities is None else shuffle_rows(entities)

    @cached_property
    def encoder(self) -> TableFeatureEncoder:
        """Embeds rows as points. Its `train_values` attribute holds the training rows."""
        columns = self.codec.columns
        is_numeric = np.array(
            [not isinstance(columns[index], CategoricalColumn) for index in self.public_columns], bool
        )
        return TableFeatureEncoder(self.read_values(self.data.train_dataset)[:, self.public_columns], is_numeric)

    @cached_property
    def validation_rows(self) -> np.ndarray:
        """The public columns of the shuffled validation rows."""
        return self.read_values(self.validation_dataset)[:, self.public_columns]

    @cached_property
    def train_points(self) -> Tensor:
        """The embedded training rows."""
        return self.encoder.embed_rows(self.encoder.train_values)

    @cached_property
    def validation_points(self) -> Tensor:
        """The first `MAX_QUERY_COUNT` validation rows, embedded."""
        return self.encoder.embed_rows(self.validation_rows[:MAX_QUERY_COUNT])

    @cached_property
    def train_entities(self) -> Entities:
        """The entity index of each of `train_points`."""
        return self.read_entities(self.data.train_dataset)

    @cached_property
    def validation_entities(self) -> Entities:
        """The entity index of each of `validation_rows`."""
        return self.read_entities(self.validation_dataset)

    @cached_property
    def train_representatives(self) -> np.ndarray:
        """The index of one training row per entity."""
        return select_representatives(self.train_entities, len(self.encoder.train_values))

    @cached_property
    def validation_representatives(self) -> np.ndarray:
        """The index of one validation row per entity."""
        return select_representatives(self.validation_entities, len(self.validation_points))

    @cached_property
    def copy_detector(self) -> CopyDetector:
        """Matches rows against all training entities."""
        train = self.data.train_dataset
        return CopyDetector(self.codec, train.get_examples(slice(None))[0], get_entities(train), self.data.min_count)

    @cached_property
    def is_validation_copy(self) -> np.ndarray:
        """The mask of the `validation_rows` that have a training entity's identifying values."""
        return self.copy_detector.match_rows(self.read_values(self.validation_dataset))

    @cached_property
    def is_identity_column(self) -> np.ndarray:
        """The mask of the public columns that identify an entity. Privacy distances use only these."""
        return np.isin(self.public_columns, self.copy_detector.columns)

    @cached_property
    def identity_encoder(self) -> TableFeatureEncoder:
        """Embeds the columns that `is_identity_column` selects."""
        return TableFeatureEncoder(
            self.encoder.train_values[:, self.is_identity_column], self.encoder.is_numeric[self.is_identity_column]
        )

    def embed_identities(self, rows: np.ndarray) -> Tensor:
        """Embed the identity columns of `rows`."""
        return self.identity_encoder.embed_rows(rows[:, self.is_identity_column])

    @cached_property
    def train_identities(self) -> Tensor:
        """The embedded identity columns of the training rows."""
        return self.train_points if self.is_identity_column.all() else self.embed_identities(self.encoder.train_values)

    @cached_property
    def validation_identities(self) -> Tensor:
        """The embedded identity columns of the validation rows."""
        if self.is_identity_column.all():
            return self.validation_points
        return self.embed_identities(self.validation_rows[:MAX_QUERY_COUNT])

    @cached_property
    def validation_distances(self) -> np.ndarray:
        """The distance from each validation row to the nearest training row."""
        return compute_nearest_distances(self.validation_identities, self.train_identities)

    def compute_distances(self, values: np.ndarray) -> np.ndarray:
        """Return the distance from each of the first `MAX_QUERY_COUNT` rows to the nearest training row."""
        return compute_nearest_distances(
            self.embed_identities(values[:MAX_QUERY_COUNT, self.public_columns]), self.train_identities
        )

    def compute_fidelity_metrics(self, rows: np.ndarray, points: Tensor, real_points: Tensor) -> dict[str, float]:
        """Return the shape and pair errors of `rows`, and the precision and recall of their `points`."""
        count = min(len(points), len(self.train_points), len(self.validation_points), MAX_QUERY_COUNT // 2)
        require_min_count(count, "rows", self.k)
        errors = {"shape_error": float(np.mean(compute_shape_errors(rows, self.encoder)))} | compute_pair_error(
            rows, self.encoder
        )
        return errors | compute_precision_and_recall(points[:count], real_points[:count], self.k)

    def compute_classifier_metrics(self, rows: np.ndarray, entities: Entities = None) -> dict[str, float]:
        """Return the detection metric, and the utility metrics if the table has a target."""
        validation, encoder = self.validation_rows, self.encoder
        scores = {
            "detection": classifiers.compute_detection_auc(
                rows, validation, encoder, entities, self.validation_entities
            )
        }
        if self.target_index is not None:
            scores |= classifiers.compute_utility(rows, validation, encoder, self.target_index)
            scores |= (
                classifiers.compute_paper_utility(rows, validation, encoder, self.target_index) if self.paper else {}
            )
        return scores

    def compute_privacy_metrics(
        self, identities: Tensor, distances: np.ndarray, is_compared: np.ndarray
    ) -> dict[str, float]:
        """Compare `distances` with those of the validation rows in the mask `is_compared`, one row per entity."""
        scores = {"distance": float(distances.mean())}
        if self.train_entities is not None:  # A holdout file may have further rows of the training entities.
            is_compared = is_compared & ~self.is_validation_copy[:MAX_QUERY_COUNT]
        representatives = self.validation_representatives
        nonmember_indices = representatives[is_compared[representatives]][: len(self.train_representatives)]
        if count := len(nonmember_indices):
            member_count = count if self.train_entities is None else max(count, MIN_MEMBER_COUNT)
            members = self.train_identities[self.train_representatives[:member_count]]
            nonmembers = self.validation_identities[nonmember_indices]
            scores |= compute_proximity_metrics(
                identities, distances, members, nonmembers, self.validation_distances[is_compared]
            )
        return scores

    def compute_metrics(self, values: np.ndarray, is_validation_unseen: bool = True) -> dict[str, float]:
        """Return all metrics of `values`. Those that compare with non-members require `is_validation_unseen`."""
        require_min_count(len(values), "rows", self.k)
        rows = shuffle_rows(values)[:, self.public_columns]
        points, identities = (
            self.encoder.embed_rows(rows[:MAX_QUERY_COUNT]),
            self.embed_identities(rows[:MAX_QUERY_COUNT]),
        )
        is_compared = np.full(len(self.validation_points), is_validation_unseen)
        privacy = self.compute_privacy_metrics(
            identities, compute_nearest_distances(identities, self.train_identities), is_compared
        )
        privacy["copied_entities"] = float(self.copy_detector.match_rows(values).mean())
        fidelity = self.compute_fidelity_metrics(rows, points, self.validation_points)
        return fidelity | self.compute_classifier_metrics(rows) | privacy

    @cached_property
    def real_scores(self) -> dict[str, float]:
        """The metrics with real rows in place of synthetic ones.

        Fidelity compares the validation rows with the training rows, and privacy one half of them with the other.
        Detection and utility are tested on the validation rows, so they are fitted on the training rows.
        """
        count, entities = len(self.validation_points), self.validation_entities
        groups = np.arange(count) if entities is None else combine_codes(entities[:count])
        is_query = groups < max((groups.max() + 1) // 2, 1)
        identities = self.validation_identities[np.flatnonzero(is_query)]
        privacy = self.compute_privacy_metrics(identities, self.validation_distances[is_query], ~is_query)
        privacy["copied_entities"] = float(self.is_validation_copy.mean())
        fidelity = self.compute_fidelity_metrics(self.validation_rows, self.validation_points, self.train_points)
        return fidelity | self.compute_classifier_metrics(self.encoder.train_values, self.train_entities) | privacy

    def build_protocol(self, row_count: int, model: Sampler | None = None, seed: int | None = None) -> dict[str, Any]:
        """Return the protocol of `row_count` rows from a file, or from `model` with `seed`."""
        protocol = {
            "reference": self.data.train_dataset.key[:16],
            "n_samples": row_count,
            "n_real": len(self.encoder.train_values),
            "n_holdout": len(self.validation_rows),
            "target": self.data.target,
            "k": self.k,
            "seed": seed,
        }
        if model and "solver" in model.generator.sampling_options:
            protocol |= {"solver": model.sampling.solver, "steps": model.sampling.steps}
        return protocol
