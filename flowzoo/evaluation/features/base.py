"""Feature extractors, which map each example, in the user's units, to one vector."""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from flowzoo.codecs.base import Codec
from flowzoo.nets.weights import hash_weights
from flowzoo.training.precision import has_fast_bfloat16
from flowzoo.utils.errors import FlowzooError, format_list

ExampleArrays = Sequence[np.ndarray] | np.ndarray  # a list where images differ in size
MAX_RAW_VALUE = 1e5  # in standard deviations; KID's cubic kernel overflows float32 beyond it


@contextmanager
def use_full_precision(device: torch.device) -> Iterator[None]:
    """Disable gradients, autocast and TF32. Reduced precision would bias the metrics."""
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.cudnn.conv]  # type: ignore[attr-defined]
    previous_precisions = [backend.fp32_precision for backend in backends]
    for backend in backends:
        backend.fp32_precision = "ieee"
    try:
        with torch.autocast(device.type, enabled=False), torch.no_grad():
            yield
    finally:
        for backend, precision in zip(backends, previous_precisions, strict=True):
            backend.fp32_precision = precision


class FeatureExtractor:
    """The base class of feature extractors. It is not a Module, so its weights never enter a checkpoint.

    Attributes:
        name: The network's name in the protocol.
        weights_hash: The hash of its weights in the protocol.
        resize_method: Its image resizing in the protocol.
        distance_key: The metric key of the Fréchet distance.
        is_cacheable: Whether `name`, `weights_hash` and `resize_method` determine the features.
        max_reference_count: The size to which a published protocol subsamples the real set.
        max_neighbor_count: The size to which it subsamples both sets for precision, recall, density and coverage.
        cpu_batch_size: The batch size on a CPU.
        allow_bfloat16: Whether bfloat16 is accurate enough. It is not for the reference protocols.
        network: The module that computes the features.
    """

    name = ""
    weights_hash: str | None = None
    resize_method = "none"
    distance_key = "fd"
    is_cacheable = False
    max_reference_count: int | None = None
    max_neighbor_count: int | None = None
    cpu_batch_size = 256
    allow_bfloat16 = False
    network: nn.Module = nn.Identity()

    def preprocess_examples(self, examples: ExampleArrays, device: torch.device) -> Tensor:
        """Return the network's input."""
        raise NotImplementedError

    def enable_fast_protocol(self) -> None:
        """Use bfloat16 and resize on the device, if the extractor supports that. Both depart from the reference."""

    def compute_logits(self, features: Tensor) -> Tensor | None:
        """Return the logits for the Inception Score, or None if the network has no classifier."""
        return None

    def __call__(self, examples: ExampleArrays, device: torch.device) -> Tensor:
        """Return float32 features on the CPU, with shape (example_count, feature_count)."""
        batch_size = self.cpu_batch_size if device.type == "cpu" else 256
        self.network.to(device)
        use_bfloat16 = self.allow_bfloat16 and has_fast_bfloat16(device.type)
        with use_full_precision(device), torch.autocast(device.type, torch.bfloat16, enabled=use_bfloat16):
            batches = (examples[start : start + batch_size] for start in range(0, len(examples), batch_size))
            inputs = (self.preprocess_examples(batch, device) for batch in batches)
            return torch.cat([self.network(x).reshape(len(x), -1).float().cpu() for x in inputs])


class IdentityFeatureExtractor(FeatureExtractor):
    """Pixels in [-1, 1], or arrays standardized with the real data's statistics."""

    name = "pixels"

    def __init__(self, codec: Codec) -> None:
        self.codec = codec.build_metric_codec()

    def preprocess_examples(self, examples: ExampleArrays, device: torch.device) -> Tensor:
        with np.errstate(over="ignore"):
            return self.codec.encode(np.asarray(examples)).clamp_(-MAX_RAW_VALUE, MAX_RAW_VALUE)


class CustomFeatureExtractor(FeatureExtractor):
    """A user's module, which receives arrays as float tensors of unchanged shape."""

    def __init__(self, module: nn.Module) -> None:
        self.network = copy.deepcopy(module).eval()
        self.name = type(module).__name__
        self.weights_hash = hash_weights(module.state_dict())

    def preprocess_examples(self, examples: ExampleArrays, device: torch.device) -> Tensor:
        return torch.tensor(np.asarray(examples), device=device).float()


class CustomImageFeatureExtractor(CustomFeatureExtractor):
    """A user's module, which receives images in [0, 1] with shape (batch_size, channels, height, width)."""

    def preprocess_examples(self, examples: ExampleArrays, device: torch.device) -> Tensor:
        if len(shapes := {example.shape for example in examples}) > 1:
            raise FlowzooError(
                f"A module as `features` needs images of one size, got {format_list(map(str, sorted(shapes)), 3)}."
            )
        return super().preprocess_examples(examples, device).permute(0, 3, 1, 2) / 255


def get_examples_per_chunk(shape: tuple[int, ...]) -> int:
    """Return how many examples of `shape` to read per chunk. An empty shape denotes images of mixed sizes."""
    return min(max(2**24 // math.prod(shape or (2**20,)), 1), 256)
