"""Training randomness, derived from the seed, the step and the row index in the global batch."""

import copy
from collections.abc import Callable
from enum import IntEnum
from typing import Self

import numpy as np
import torch
from torch import Tensor

from flowzoo.data.batches import Batch


class RandomStream(IntEnum):
    """Independent streams of one seed. Data shuffling and flipping use 0 and 1."""

    STEP_NOISE = 2
    DROPOUT = 3
    VALIDATION_NOISE = 4
    TEACHER_NOISE = 5
    TEACHER_REPLAY = 6


def derive_seed(*key: int) -> int:
    """Hash `key` into a seed. The low 32 bits, the only ones that torch's CPU generator reads, are well mixed."""
    return int(np.random.SeedSequence(key[0], spawn_key=key[1:]).generate_state(1, np.uint64)[0])


def seed_dropout(device: torch.device, *key: int) -> None:
    """Seed the global generator that dropout uses on `device`."""
    if device.type == "cpu":
        torch.default_generator.manual_seed(derive_seed(*key))  # torch.manual_seed also seeds every accelerator.
    else:
        torch.get_device_module(device).manual_seed(derive_seed(*key))


class BatchRNG:
    """Random values for the rows of a batch, independent of the device count and the micro-batch size.

    Each call samples values for the global batch and returns the rows of `batch`.

    Args:
        batch: Supplies the row range and the global batch size.
        device: The device of the returned tensors.
        key: Integers that determine the seed.
        generator: A generator to reseed. A CUDA graph is bound to the generator that it captured.
    """

    def __init__(self, batch: Batch, device: torch.device, *key: int, generator: torch.Generator | None = None) -> None:
        self.global_batch_size, self.rows, self.device = batch.total, slice(batch.start, batch.stop), device
        self.generator = (generator or torch.Generator(device)).manual_seed(derive_seed(*key))
        self._shared_samples: dict[tuple[int, tuple[int, ...] | None], Tensor] | None = None
        self._call_count = 0

    def sample_normal(self, shape: tuple[int, ...]) -> Tensor:
        """Return standard normal values of shape (batch_size, *shape)."""
        size = (self.global_batch_size, *shape)
        return self._sample_rows(size, lambda: torch.randn(size, generator=self.generator, device=self.device))

    def sample_uniform(self) -> Tensor:
        """Return values in [0, 1) of shape (batch_size,), stratified over the global batch to reduce variance."""

        def sample_strata() -> Tensor:
            strata = torch.randperm(self.global_batch_size, generator=self.generator, device=self.device)
            offsets = torch.rand(self.global_batch_size, generator=self.generator, device=self.device)
            return ((strata + offsets) / self.global_batch_size).clamp_max(1 - 1e-6)

        return self._sample_rows(None, sample_strata)

    def split_rows(self, micro_batches: list[Batch]) -> list[Self]:
        """Return one RNG for each micro-batch. The n-th calls of all of them return rows of the same sample."""
        children = [copy.copy(self) for _ in micro_batches]
        shared_samples: dict[tuple[int, tuple[int, ...] | None], Tensor] = {}
        for child, micro_batch in zip(children, micro_batches, strict=True):
            child.rows, child._shared_samples = slice(micro_batch.start, micro_batch.stop), shared_samples
        return children

    def _sample_rows(self, size: tuple[int, ...] | None, sample_global_batch: Callable[[], Tensor]) -> Tensor:
        if self._shared_samples is None:
            return sample_global_batch()[self.rows]
        self._call_count += 1
        if (key := (self._call_count, size)) not in self._shared_samples:
            self._shared_samples[key] = sample_global_batch()
        return self._shared_samples[key][self.rows]
