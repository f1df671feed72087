"""Reads examples, splits them and fits their space, without importing Lightning."""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from flowzoo.codecs.base import Codec
from flowzoo.data.datasets import ArrayDataset
from flowzoo.data.duplicates import group_accidental_duplicates
from flowzoo.data.in_memory import materialize_to_path
from flowzoo.utils.errors import FlowzooError, format_list
from flowzoo.utils.logs import logger

if TYPE_CHECKING:  # These import torch, which describing a table does not need.
    from flowzoo.codecs.space import Space
    from flowzoo.codecs.text import TextEncoder

MAX_DEFAULT_VALIDATION_COUNT = 5000
MAX_LABEL_COUNT = 50_000
# Version 1 split by row, read 16-bit files as full range, and cropped all images to squares if any differed in size.
DATA_VERSION = 2


class ExampleSplits:
    """The constructor of `ExampleData`, and the methods that `flowzoo data inspect` needs."""

    deduplicates = False
    version = DATA_VERSION

    def __init__(
        self,
        path: Any = None,
        *,
        holdout: float | str | Path | None = None,
        labels: bool | None = None,
        batch_size: int = 64,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.batch_size, self.seed = batch_size, seed
        self.source, self.holdout, self.use_labels = path, holdout, labels

    def read_examples(self, path: Path) -> ArrayDataset:
        """Return all examples in `path`, which is the training data or a separate validation set."""
        raise NotImplementedError

    def fit_codec(self, train_dataset: ArrayDataset) -> Codec:
        """Return the codec that maps the examples of `train_dataset` to network inputs."""
        raise NotImplementedError

    def fit_text_encoder(self) -> "TextEncoder | None":
        """Return the encoder of the captions, or None if there are none."""
        return None

    def read_dataset(self) -> ArrayDataset:
        """Return the examples in `source`, before the split."""
        return self.read_examples(materialize_to_path(self.source))

    def read_holdout(self, path: Path, train_dataset: ArrayDataset) -> ArrayDataset:
        """Return the separate validation set in `path`, preprocessed like `train_dataset`."""
        return self.read_examples(path)

    @cached_property
    def splits(self) -> tuple[ArrayDataset, ArrayDataset | None]:
        """The pair (`train_dataset`, `validation_dataset`)."""
        dataset = self.read_dataset()
        label_count = len(dataset.label_names)
        if self.use_labels and not label_count:
            raise FlowzooError("data.labels is true, but the data has no labels.")
        if self.use_labels is False or (self.use_labels is None and label_count == 1):
            dataset = dataset.drop_labels()
        elif label_count > MAX_LABEL_COUNT:
            raise FlowzooError(
                f"The data has {label_count:,} labels, and the maximum is {MAX_LABEL_COUNT:,}. Set data.labels=false."
            )
        if self.holdout_path is None:
            return self.split_dataset(dataset)
        validation = self.read_holdout(self.holdout_path, dataset)
        if validation.shape != dataset.shape:
            raise FlowzooError(
                f"The examples in data.holdout have shape {validation.shape}, expected {dataset.shape} as in training."
            )
        validation = validation.remap_labels(dataset.label_names, "the training data")
        return dataset, self.drop_training_duplicates(validation, dataset) if self.groups_duplicates else validation

    @property
    def train_dataset(self) -> ArrayDataset:
        """The training split."""
        return self.splits[0]

    @property
    def validation_dataset(self) -> ArrayDataset | None:
        """The validation split, or None if it is empty."""
        return self.splits[1]

    @property
    def holdout_path(self) -> Path | None:
        """The path of the separate validation set, or None if `holdout` is a fraction or unset."""
        return Path(self.holdout).expanduser() if isinstance(self.holdout, str | Path) else None

    @property
    def groups_duplicates(self) -> bool:
        """Whether equal examples are assigned to the same split."""
        return self.deduplicates and self.version > 1

    def get_validation_count(self, example_count: int) -> int:
        """Return the size of the validation split for `example_count` examples."""
        if self.holdout is None:
            return min(example_count // 10, MAX_DEFAULT_VALIDATION_COUNT)
        assert not isinstance(self.holdout, str | Path)
        return min(round(self.holdout * example_count), example_count - 1)

    def split_dataset(self, dataset: ArrayDataset) -> tuple[ArrayDataset, ArrayDataset | None]:
        """Split off the fraction `holdout`. Duplicates stay together, or validation would favor memorization."""
        if not (validation_count := self.get_validation_count(len(dataset))):
            return dataset, None
        if self.groups_duplicates:
            groups = group_accidental_duplicates(dataset)
            if (group_count := len(np.unique(groups))) < len(dataset):
                logger.info(
                    f"{len(dataset) - group_count:,} examples are duplicates; each stays in its original's split."
                )
                return dataset.split_validation_groups(groups, self.get_validation_count(group_count))
        return dataset.split_validation(validation_count)

    def drop_training_duplicates(
        self, validation_dataset: ArrayDataset, train_dataset: ArrayDataset
    ) -> ArrayDataset | None:
        """Return the validation examples that do not occur in `train_dataset`, or None if all do."""
        train_count = len(train_dataset)
        is_new = group_accidental_duplicates(train_dataset, validation_dataset)[train_count:] >= train_count
        if not is_new.all():
            logger.info(f"Skipping {(~is_new).sum():,} examples of data.holdout that are also in the training data.")
        return validation_dataset.select_rows(is_new) if is_new.any() else None

    @cached_property
    def space(self) -> "Space":
        """The codec and conditions, fitted to the training split."""
        from flowzoo.codecs.arrays import StandardizingCodec
        from flowzoo.codecs.space import Space

        dataset, text = self.train_dataset, self.fit_text_encoder()
        vector_codec = (
            None if text or dataset.vectors is None else StandardizingCodec.fit([dataset.vectors[dataset.rows]])
        )
        return Space(self.fit_codec(dataset), dataset.label_names, dataset.label_counts, vector_codec, text)

    def format_summary(self) -> str:
        """Return one line with the sizes of the splits, the example shape and the conditions."""
        text = f"{len(self.train_dataset):,} {self.describe_examples()}"
        return text + (f", plus {len(self.validation_dataset):,} for validation" if self.validation_dataset else "")

    def describe_examples(self) -> str:
        """Return the part of the summary that states the example shape and the conditions."""
        space = self.space
        text = space.codec.describe_examples()
        text += f" with the labels {format_list(space.labels, 4)}" if space.labels else ""
        text += f", given continuous conditions of shape {space.vector_codec.shape}" if space.vector_codec else ""
        return text + (", with captions" if space.text else "")

    def format_details(self) -> list[list[str]]:
        """Return a header and rows of text for `flowzoo data inspect`: by default, the label counts."""
        counts = zip(self.space.labels, self.space.label_counts, strict=True)
        rows = [[name, f"{count:,}"] for name, count in counts]
        return [["label", "examples"], *rows] if rows else []
