"""The `Codec` base class: everything that inference needs to know about the data."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from flowzoo.utils.errors import FlowzooError

if TYPE_CHECKING:  # `flowzoo data inspect` reads a table without torch.
    import torch
    from torch import Tensor

# Encoded values in one default batch. The CPU limit keeps activations in cache.
CPU_BATCH_VALUES, ACCELERATOR_BATCH_VALUES = 2**16, 2**21
MAX_DEFAULT_BATCH_SIZE = 4096


@dataclass(frozen=True)
class SampleFilter:
    """The acceptance test of rejection sampling.

    Attributes:
        accept: Maps decoded values (batch_size, ...) to a Boolean mask (batch_size,) of the samples to keep.
        condition: Passed to the generator for every batch, to increase the acceptance rate.
    """

    accept: Callable[[np.ndarray], np.ndarray]
    condition: "dict[str, Tensor]"


class Codec(ABC):
    """Converts between examples in the user's units and the tensors that a generator produces.

    A subclass sets `modality` and `shape`, implements `encode`, `decode` and `get_config`, and is registered in
    `flowzoo.codec_types`. The other members have defaults that suit unbounded continuous data.

    Attributes:
        kind: The name in `flowzoo.codec_types`. Registration sets it.
        modality: The name in `flowzoo.data_modalities` of the decoded data.
        sample_suffix: The file suffix of samples in suggested commands.
        value_range: The bounds of encoded values, or None if they are unbounded.
        shape: The shape of one encoded example.
    """

    kind: ClassVar[str] = "unregistered"
    modality: ClassVar[str] = "array"
    sample_suffix: ClassVar[str] = ".npy"
    value_range: ClassVar[tuple[float, float] | None] = None
    shape: tuple[int, ...]

    @abstractmethod
    def encode(self, values: np.ndarray) -> "Tensor":
        """Map examples (batch_size, *example_shape) to a float32 CPU tensor (batch_size, *shape)."""

    @abstractmethod
    def decode(self, x: "Tensor") -> np.ndarray:
        """Map a tensor (batch_size, *shape) on any device to examples (batch_size, *example_shape)."""

    @abstractmethod
    def get_config(self) -> dict[str, Any]:
        """Return the input of `from_config`. Each value is JSON-serializable or a tensor."""

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """Rebuild a codec. By default, the keys of `config` are constructor arguments."""
        return cls(**config)

    @property
    def example_shape(self) -> tuple[int, ...]:
        """The shape of one decoded example."""
        return self.shape

    @property
    def network_shape(self) -> tuple[int, ...]:
        """The shape of the network's input and output for one example."""
        return self.shape

    @property
    def example_codec(self) -> "Codec":
        """The codec that encodes the same examples without a pretrained network."""
        return self

    @property
    def column_names(self) -> list[str]:
        """The names that `where` accepts."""
        return []

    @property
    def vocabulary(self) -> list[dict[str, Any]]:
        """The token `counts`, `ranks` and `spans` of each column group, which token generators require."""
        raise FlowzooError(f"The '{self.kind}' codec has no token vocabulary. This generator requires a table.")

    @property
    def pretrained_sources(self) -> dict[str, str]:
        """The pinned name of each frozen network that the codec uses, by its key in the recipe's `data` section."""
        return {}

    @property
    def decode_flops(self) -> int:
        """The FLOPs of decoding one example, or 0 if they are negligible."""
        return 0

    def set_device(self, device: "torch.device") -> None:  # noqa: B027 (optional hook)
        """Select the device on which `encode` runs a pretrained network."""

    def describe_examples(self) -> str:
        """Return the phrase that follows an example count in messages, such as "examples of 28×28×1"."""
        return f"examples of {'×'.join(map(str, self.example_shape))}"

    def is_compatible_with(self, fitted: "Codec") -> bool:
        """Return whether fine-tuning can keep this codec for the data that `fitted` was fitted on."""
        return True

    def build_metric_codec(self) -> "Codec":
        """Return the codec whose encoded values serve as raw features. It must not discard any difference."""
        return self

    def clamp_to_range(self, x: "Tensor") -> "Tensor":
        """Clamp encoded values to `value_range`."""
        return x.clamp(*self.value_range) if self.value_range else x

    def get_default_batch_size(self, device: "torch.device") -> int:
        """Return the number of samples to generate at once on `device`."""
        value_count = CPU_BATCH_VALUES if device.type == "cpu" else ACCELERATOR_BATCH_VALUES
        return min(max(value_count // math.prod(self.shape), 1), MAX_DEFAULT_BATCH_SIZE)

    def build_sample_filter(self, where: Mapping[Any, Any] | None) -> SampleFilter | None:
        """Return the filter of rejection sampling, or None if every sample is valid.

        Args:
            where: The value that each named column must have.
        """
        if where:
            raise FlowzooError(f"`where` applies only to tables, got {where!r}. Select a class with `label`.")
        return None

    def format_samples(self, values: np.ndarray) -> Any:
        """Convert decoded values to the return value of `Sampler.sample`."""
        return values

    def encode_for_likelihood(self, values: np.ndarray, noise: "Tensor") -> "tuple[Tensor, float]":
        """Encode examples by an invertible affine map, dequantizing discrete values.

        Args:
            values: Examples of shape (batch_size, *example_shape).
            noise: Standard normal noise of shape (batch_size, *shape), on the target device.

        Returns:
            The encoded examples on that device, and the log-determinant of the Jacobian of `decode`.
        """
        raise FlowzooError(f"Only a flow of pixels or arrays has a likelihood, got the codec '{self.kind}'.")
