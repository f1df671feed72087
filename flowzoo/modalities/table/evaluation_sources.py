"""Reads the real table and the sources of `flowzoo eval`, and checks each source for leaks."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from flowzoo.codecs.table.codec import TableCodec
from flowzoo.evaluation.metrics.scores import require_min_count
from flowzoo.modalities.evaluators import NO_REFERENCE_MESSAGE
from flowzoo.modalities.factory import build_datamodule
from flowzoo.modalities.table.datamodule import TableData
from flowzoo.modalities.table.metrics.invalid_cells import UnknownValues, parse_synthetic_table
from flowzoo.modalities.table.metrics.leaks import CopyDetector, Leak, find_copied_identifiers
from flowzoo.modalities.table.readers.frames import describe_source, read_source
from flowzoo.modalities.table.schema.fitting import Redaction, find_entity_key, read_entities
from flowzoo.modalities.table.scoring import TableScorer, sample_rows, shuffle_rows
from flowzoo.models.sampling.sampler import Sampler
from flowzoo.utils.errors import FlowzooError
from flowzoo.utils.logs import logger

DEFAULT_VALIDATION_FRACTION = 0.2  # for a real table that has no validation split


def read_real_table(model: Sampler | None, data: Any, holdout: Any, target: str | None) -> TableData:
    """Return the table `data`, or else the training table of `model`. The model's codec parses the columns."""
    section: dict[str, Any] = model.data_section if model else {}
    if data is None and not section.get("path") and section.get("name") in (None, "table"):
        raise FlowzooError(NO_REFERENCE_MESSAGE)
    is_same_file = isinstance(data, str | Path) and str(Path(data).expanduser().resolve()) == section.get("path")
    is_other_source, training_holdout = data is not None and not is_same_file, section.get("holdout")
    if is_other_source:
        section = {key: section[key] for key in ("target", "min_count") if key in section}
        section |= {"name": "table", "path": describe_source(data), "holdout": 0}
    if holdout is None and section.get("holdout") == 0:
        section = section | {"holdout": DEFAULT_VALIDATION_FRACTION}
    real = build_datamodule(section | ({} if target is None else {"target": target}))
    assert isinstance(real, TableData)
    real.source = data if is_other_source else real.source
    if model:
        real.apply_space(model.space, "the model")
        if is_other_source and not isinstance(training_holdout, str) and training_holdout != 0:
            restore_training_split(real, model, training_holdout)
        has_changed = model.metadata.training_rows not in (None, real.train_dataset.key)
        # A student may have been distilled with other data than its teacher's training rows.
        is_student = model.generator.kind == "token-chain"
        if has_changed and data is None and holdout is None and training_holdout != 0 and not is_student:
            raise FlowzooError(
                f"The data in {real.source} has changed since training, so the model's validation rows are unknown. "
                "Restore it, or pass `data` and `holdout`."
            )
    if holdout is not None:
        splits = real.train_dataset, real.read_holdout(holdout)
        real.set_holdout(holdout)
        real.set_splits(*splits)
    return real


def restore_training_split(real: TableData, model: Sampler, holdout: float | None) -> None:
    """If `real` is the model's training data, as a DataFrame or a moved file, split it as the run did."""
    previous_holdout, previous_splits = real.holdout, real.splits
    real.set_holdout(holdout)
    if real.train_dataset.key != model.metadata.training_rows:
        real.set_holdout(previous_holdout)
        real.set_splits(*previous_splits)


@dataclass(frozen=True)
class SourceRows:
    """The encoded rows of a source that has been read and validated."""

    values: np.ndarray
    protocol: dict[str, Any]
    is_validation_unseen: bool  # whether the source cannot have been trained on the validation rows
    leaks: list[Leak]
    unknown_values: UnknownValues


class SourceReader:
    """Encodes sources with the codec of the real table. `has_holdout` is whether the `holdout` argument was given."""

    def __init__(self, scorer: TableScorer, has_holdout: bool) -> None:
        self.scorer, self.has_holdout, data = scorer, has_holdout, scorer.data
        self.real_values = np.asarray(data.train_dataset.values)  # includes validation rows, which a file may copy too
        codec, real = scorer.codec, self.real_frames[0]
        # A model that was trained without an entity key is the most likely to copy entities, so the key is inferred.
        key = codec.entity_key or find_entity_key(real, codec.columns, self.real_values, data.entity_column)
        self.codec, self.entities = replace(codec, entity_key=key), read_entities(real, key, codec.columns)
        self.copy_detector = CopyDetector(self.codec, self.real_values, self.entities, data.min_count)

    @cached_property
    def real_frames(self) -> list[pd.DataFrame]:
        """The cells of the real table and of a separate holdout table, which the codec does not keep."""
        data = self.scorer.data
        sources = [data.source, *([] if isinstance(data.holdout, float | int | None) else [data.holdout])]
        return [read_source(source, data.read_options).frame.rename(columns=str) for source in sources]

    def encode_frame(self, name: str, frame: pd.DataFrame) -> tuple[np.ndarray, UnknownValues]:
        """Return the encoded values of `frame`, and its cells that the real table's codec cannot represent."""
        return parse_synthetic_table(self.codec, frame.rename(columns=str), self.real_frames, self.real_values, name)

    def read_file(self, name: str, location: Any, row_count: int | None) -> SourceRows:
        """Read a file or a DataFrame. All rows are checked for leaks, and `row_count` of them are returned."""
        frame, real = read_source(location).frame.rename(columns=str), self.real_frames[0]
        values, unknown_values = self.encode_frame(name, frame)
        if row_count is not None and row_count > len(values):
            raise FlowzooError(f"{name} has {len(values):,} rows, fewer than the {row_count:,} that `n` requests.")
        require_min_count(len(values), f"rows in {name}", self.scorer.k)
        leaks = self.copy_detector.find_leaks(values)
        if Redaction.from_frame(real).columns:
            logger.info(
                "The run's copy of its DataFrame has no PII cells. To check for copied identifiers, pass `data`."
            )
        else:
            leaks += find_copied_identifiers(self.codec, frame, real, self.entities, self.scorer.data.min_count)
        values = shuffle_rows(values)[: row_count or self.scorer.max_row_count]
        return SourceRows(values, self.scorer.build_protocol(len(values)), self.has_holdout, leaks, unknown_values)

    def sample_model(self, name: str, model: Sampler, row_count: int, seed: int) -> SourceRows:
        """Generate `row_count` rows. They are re-encoded if the model's columns differ from the real table's."""
        values, unknown_values = sample_rows(model, row_count, seed), UnknownValues()
        if (codec := model.space.require_codec(TableCodec)).columns != self.codec.columns:
            values, unknown_values = self.encode_frame(name, codec.to_frame(values))
        is_unseen = self.has_holdout or model.metadata.training_rows == self.scorer.data.train_dataset.key
        protocol, leaks = self.scorer.build_protocol(row_count, model, seed), self.copy_detector.find_leaks(values)
        return SourceRows(values, protocol, is_unseen, leaks, unknown_values)
