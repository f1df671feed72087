"""The DataModule base classes: encoding, and batches indexed by step."""

import hashlib
import math
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
import torch
from lightning.pytorch import LightningDataModule, Trainer
from torch import Tensor

from flowzoo.codecs.base import Codec
from flowzoo.codecs.space import Space
from flowzoo.config.schema import Recipe
from flowzoo.data.batches import Batch, BatchLoader, get_batch_indices, get_shard_range
from flowzoo.data.datasets import ArrayDataset, get_chunk_size
from flowzoo.data.splits import ExampleSplits
from flowzoo.utils.compute_budget import ComputeBudget
from flowzoo.utils.errors import FlowzooError
from flowzoo.utils.files import hash_values
from flowzoo.utils.logs import logger

MAX_HOST_RESIDENT_BYTES, MAX_GPU_RESIDENT_BYTES = 2**28, 2**32  # A larger dataset is encoded per batch.
MIN_EPOCH_BATCH_COUNT = 1000  # Amortizes Lightning's epoch hooks when the Trainer does not count epochs.

CodecType = TypeVar("CodecType", bound=Codec)


def select_finetuning_codec(model_codec: CodecType, data_codec: Codec) -> CodecType:
    """Keep the model's codec for fine-tuning, unless it leaves the new data far from unit scale."""
    if model_codec.is_compatible_with(data_codec):
        return model_codec
    logger.info("The scale of the data differs from the init model's, so it is standardized with new statistics.")
    return cast(CodecType, data_codec)


class StepData(LightningDataModule):
    """Yields batches without examples, for methods that need no data.

    Args:
        batch_size: The global batch size, which is sharded across ranks.
        seed: The seed of the example order and augmentations in subclasses.
    """

    def __init__(self, batch_size: int = 64, seed: int = 0) -> None:
        super().__init__()
        self.batch_size, self.seed = batch_size, seed

    @property
    def device(self) -> torch.device:
        """The Trainer's device, or the CPU without a Trainer."""
        return self.trainer.strategy.root_device if self.trainer else torch.device("cpu")

    def get_shard(self, row_count: int) -> range:
        """Return this rank's rows of a global batch of `row_count` rows."""
        rank, world_size = (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)
        return get_shard_range(row_count, rank, world_size)

    def get_train_shard(self) -> range:
        """Return this rank's rows of a training batch, which must not be empty on any rank."""
        if self.batch_size < (world_size := self.trainer.world_size if self.trainer else 1):
            raise FlowzooError(f"`batch_size` must be >= the device count {world_size}, got {self.batch_size}.")
        return self.get_shard(self.batch_size)

    def get_next_batch_index(self) -> int:
        """Return the index of the next training batch, derived from the Trainer's step."""
        return self.trainer.global_step * self.trainer.accumulate_grad_batches if self.trainer else 0

    def get_train_batch(self, step: int) -> Batch:
        """Return this rank's shard of the training batch with index `step`."""
        shard = self.get_train_shard()
        return Batch(None, {}, shard.start, shard.stop, self.batch_size)

    def train_dataloader(self) -> BatchLoader:
        """Return a loader of training batches that starts at the Trainer's step."""
        return BatchLoader(self.get_train_batch, self.get_next_batch_index, MIN_EPOCH_BATCH_COUNT)

    def val_dataloader(self) -> BatchLoader | list[BatchLoader]:
        """Return an empty list, for which Lightning skips validation without a warning."""
        return []


class ExampleData(ExampleSplits, StepData):
    """The base class of DataModules. A subclass implements `read_examples` and `fit_codec`.

    The data is read on first use.

    Args:
        path: The path of the data, or an array, a tuple of arrays or a Dataset.
        holdout: The fraction of examples in the validation split, or the path of a separate validation set.
            The default is 10%, up to 5,000 examples.
        labels: Whether to condition on labels. By default they are used if there are at least two classes.
        batch_size: The global batch size, which is sharded across ranks.
        seed: The seed of the example order. It does not affect the split.

    Attributes:
        deduplicates: Whether examples with equal values are duplicates, which then stay in one split.
        version: The preprocessing version. Set it before the first read to reproduce a stored model's data.
    """

    def set_splits(self, train_dataset: ArrayDataset, validation_dataset: ArrayDataset | None) -> None:
        """Replace both splits. A space that is already fitted is kept."""
        self.splits = train_dataset, validation_dataset
        self.clear_cached_properties(ExampleData.encoded_examples, ExampleData.resident_examples)

    def set_holdout(self, holdout: float | str | Path | None) -> None:
        """Change `holdout`. The data is read and split again on next use."""
        self.holdout = holdout
        self.clear_cached_properties(ExampleData.splits, ExampleData.encoded_examples, ExampleData.resident_examples)

    def clear_cached_properties(self, *properties: Any) -> None:
        """Discard the values of `properties`, which are `cached_property` descriptors."""
        for cached in properties:
            vars(self).pop(cached.attrname, None)

    @property
    def has_augmentation_condition(self) -> bool:
        """Whether training batches are transformed, and have the transforms in their condition."""
        return False

    def choose_defaults(self, recipe: Recipe, network_name: str | None, budget: ComputeBudget) -> dict[str, Any]:
        """Before the first read, return values for the `auto` keys of `recipe`, and apply those of `recipe.data`."""
        return {}

    def restore_space(self, state: dict[str, Any]) -> None:
        """Receive the `Space` state of a checkpoint before the first read.

        A subclass overrides this if a newer version could fit a different codec or split to the same data.
        """

    def apply_space(self, space: Space, model_description: str, is_finetuning: bool = False) -> None:
        """Encode with a trained model's codec and labels. Raises `FlowzooError` if the data is incompatible.

        Args:
            space: The model's space.
            model_description: The model's name in messages, such as "the teacher".
            is_finetuning: Keep the data's labels, and its statistics if they are far from the model's.
        """
        data_space = self.space
        if data_space is space:
            return
        self.require_compatible_space(space, model_description)
        if data_space.example_shape != space.example_shape:
            raise FlowzooError(
                f"The data does not fit {model_description}: its example shape is {data_space.example_shape}, "
                f"not {space.example_shape}. {self.get_shape_remedy(is_finetuning)}".rstrip()
            )
        if is_finetuning:
            space = self.build_finetuning_space(space)
        if space.labels and not data_space.labels:
            raise FlowzooError(f"The data does not fit {model_description}, which has labels: the data has none.")
        train, validation = self.splits
        self.set_splits(
            train.remap_labels(space.labels, model_description),
            validation.remap_labels(space.labels, model_description) if validation else None,
        )
        self.space = space

    def build_finetuning_space(self, model_space: Space) -> Space:
        """Return `model_space` with this data's labels, and with new statistics if needed."""
        space, vector_codec = self.space, model_space.vector_codec
        codec = select_finetuning_codec(model_space.codec, space.codec)
        if vector_codec and space.vector_codec:
            vector_codec = select_finetuning_codec(vector_codec, space.vector_codec)
        return replace(
            model_space, codec=codec, vector_codec=vector_codec, labels=space.labels, label_counts=space.label_counts
        )

    def get_shape_remedy(self, is_finetuning: bool) -> str:
        """Return the advice that ends the error for an example shape that differs from the model's."""
        return ""

    def require_compatible_space(self, space: Space, model_description: str) -> None:
        """Raise `FlowzooError` unless the data and `space` have the same kinds of codec, encoders and conditions."""

        def describe_components(space: Space) -> dict[str, object]:
            return {
                "kind": space.codec.kind,
                "VAE": getattr(space.codec, "source", None),
                "text encoder": space.text and space.text.source,
                "number of continuous conditions": max(space.vector_width - 1, 0),
            }

        expected = describe_components(space)
        for name, actual in describe_components(self.space).items():
            if actual != expected[name]:
                raise FlowzooError(
                    f"The data does not fit {model_description}: its {name} is {actual}, not {expected[name]}."
                )

    def check_coverage(self, model_description: str) -> None:
        """After `apply_space`, report or reject the information that the model's codec cannot represent."""

    def compute_fingerprint(self) -> str:
        """Hash the values, labels and conditions of both splits, so that a resumed run detects changed data."""
        components: list[object] = []
        for split in filter(None, self.splits):
            arrays = (array for array in (split.labels, split.vectors) if array is not None and array.dtype != object)
            components += [] if split.captions is None else split.captions.tolist()
            components += [split.key, split.label_names]
            components += [hashlib.sha256(array.tobytes()).hexdigest() for array in arrays]
        return hash_values(components)

    def encode_examples(self, dataset: ArrayDataset, indices: np.ndarray) -> Tensor:
        """Encode the examples at `indices` of `dataset` to shape (len(indices), *space.shape)."""
        return self.space.codec.encode(dataset.values[dataset.rows[indices]])

    def augment_batch(self, x: Tensor, indices: np.ndarray, step: int) -> Tensor:
        """Augment `x`, the encoded training examples at `indices`, as a function of `seed` and `step` only."""
        return x

    @cached_property
    def encoded_examples(self) -> Tensor:
        """All encoded training examples, shape (len(train_dataset), *space.shape)."""
        dataset = self.train_dataset
        encoded = torch.empty(len(dataset), *self.space.shape)
        for indices in torch.arange(len(dataset)).split(get_chunk_size(dataset)):
            encoded[indices] = self.encode_examples(dataset, indices.numpy())
        return encoded

    @property
    def max_host_bytes(self) -> float:
        """The maximum size of the encoded training examples that are cached in host memory."""
        return MAX_HOST_RESIDENT_BYTES

    @cached_property
    def resident_examples(self) -> Tensor | None:
        """The encoded training examples in GPU or else host memory, or None if they exceed both limits."""
        device = self.device
        byte_count = 4 * len(self.train_dataset) * math.prod(self.space.shape)
        if device.type == "cuda" and byte_count <= min(torch.cuda.mem_get_info(device)[0] / 8, MAX_GPU_RESIDENT_BYTES):
            return self.encoded_examples.to(device)
        return self.encoded_examples if byte_count <= self.max_host_bytes else None

    def get_train_batch(self, step: int) -> Batch:
        dataset, shard = self.train_dataset, self.get_train_shard()
        indices = get_batch_indices(step, self.batch_size, len(dataset), self.seed)[shard.start : shard.stop]
        if self.resident_examples is None:
            x = self.encode_examples(dataset, indices)
        else:
            x = self.resident_examples[torch.from_numpy(indices).to(self.resident_examples.device, non_blocking=True)]
        labels, vectors = dataset.get_conditions(indices)
        if dataset.captions is not None:
            choices = np.random.default_rng([self.seed, 1, step, 1]).integers(2**30, size=self.batch_size)
            pairs = zip(dataset.captions[dataset.rows[indices]], choices[shard.start : shard.stop], strict=True)
            vectors = np.array([captions[choice % len(captions)] for captions, choice in pairs], dtype=object)
        condition = self.space.encode_condition(len(shard), labels, vectors)
        return Batch(self.augment_batch(x, indices, step), condition, shard.start, shard.stop, self.batch_size)

    def train_dataloader(self) -> BatchLoader:
        batch_count = math.ceil(len(self.train_dataset) / self.batch_size)
        if self.trainer is not None and self.trainer.max_epochs in (-1, None):
            batch_count = max(batch_count, MIN_EPOCH_BATCH_COUNT)
        return BatchLoader(
            self.get_train_batch, self.get_next_batch_index, batch_count, prefetch=self.resident_examples is None
        )

    def get_validation_batch(self, batch_index: int) -> Batch:
        """Return this rank's shard of a validation batch. The last batch may be short, and a shard may be empty."""
        dataset = self.validation_dataset
        assert dataset is not None
        batch_indices = np.arange(len(dataset))[batch_index * self.batch_size : (batch_index + 1) * self.batch_size]
        shard = self.get_shard(len(batch_indices))
        # Codecs need at least one row, so a rank with an empty shard encodes one and discards it.
        indices = batch_indices[shard or range(1)]
        condition = self.space.encode_condition(len(indices), *dataset.get_conditions(indices))
        condition = {name: value[: len(shard)] for name, value in condition.items()}
        return Batch(
            self.encode_examples(dataset, indices)[: len(shard)], condition, shard.start, shard.stop, len(batch_indices)
        )

    def val_dataloader(self) -> BatchLoader | list[BatchLoader]:
        """Return a loader that yields each validation example once, in order, or an empty list without a split."""
        if self.validation_dataset is None:
            return []
        batch_count = math.ceil(len(self.validation_dataset) / self.batch_size)
        return BatchLoader(self.get_validation_batch, lambda: 0, batch_count)


def get_example_data(trainer: Trainer) -> ExampleData | None:
    """Return the Trainer's DataModule if it is an `ExampleData`."""
    datamodule = getattr(trainer, "datamodule", None)
    return datamodule if isinstance(datamodule, ExampleData) else None
