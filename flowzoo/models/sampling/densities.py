"""The log-density of examples under a model, in the units of the data."""

import math

import numpy as np
import torch

from flowzoo.codecs.base import Codec
from flowzoo.generators.base import Condition, Generator, SamplingConfig
from flowzoo.models.sampling.noise import sample_noise

MAX_EXACT_TRACE_SIZE = 16  # values in one example


def compute_log_likelihood(
    generator: Generator,
    codec: Codec,
    data: np.ndarray,
    condition: Condition,
    sampling: SamplingConfig,
    exact: bool | None,
    seed: int,
    device: torch.device,
) -> np.ndarray:
    """Return the log-density of each example of `data` in nats, given its encoded `condition`."""
    example_size, batch_size = math.prod(codec.shape), codec.get_default_batch_size(device)
    exact = example_size <= MAX_EXACT_TRACE_SIZE if exact is None else exact
    results = []
    for start in range(0, len(data), batch_size):
        stop = min(start + batch_size, len(data))
        probe, dequantization_noise = sample_noise(range(start, stop), (2, example_size), seed)[0].to(device).unbind(1)
        x, log_determinant = codec.encode_for_likelihood(data[start:stop], dequantization_noise.view(-1, *codec.shape))
        batch_condition = {name: value[start:stop].to(device) for name, value in condition.items()}
        log_density = generator.compute_log_density(x, batch_condition, sampling, None if exact else probe.sign())
        results.append(log_density.cpu().double().numpy() - log_determinant)
    return np.concatenate(results)
