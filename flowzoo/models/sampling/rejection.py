"""Rejection sampling of an exact number of samples."""

from collections.abc import Callable, Iterator

import numpy as np

from flowzoo.models.sampling.noise import NOISE_BLOCK_SIZE
from flowzoo.models.sampling.samples import Samples
from flowzoo.utils.errors import FlowzooError

MAX_CHUNK_SIZE = 16_384  # candidates that are decoded together
MIN_CANDIDATES_TO_ABORT = 16_384
MIN_ACCEPTANCE_RATE = 1 / 2000
MAX_CANDIDATES, MAX_CANDIDATES_PER_SAMPLE = 5_000_000, 20  # The larger limit applies.


def sample_with_rejection(
    generate: Callable[[range], Samples], accept: Callable[[np.ndarray], np.ndarray], n: int, has_where: bool
) -> Iterator[Samples]:
    """Yield the first `n` accepted candidates, so a smaller `n` gives a prefix of the same samples.

    Args:
        generate: Returns the candidates with the given indices.
        accept: Maps their values to a Boolean mask.
        n: The number of samples.
        has_where: Whether the user requested column values. It selects the error message.
    """
    candidate_count = accepted_count = 0
    while accepted_count < n:
        estimated_remaining = int((n - accepted_count) * (candidate_count + 1) / (accepted_count + 1) + 1)
        chunk_size = min(-(-estimated_remaining // NOISE_BLOCK_SIZE) * NOISE_BLOCK_SIZE, MAX_CHUNK_SIZE)
        candidates = generate(range(candidate_count, candidate_count + chunk_size))
        accepted = candidates.select_rows(np.flatnonzero(accept(candidates.values))[: n - accepted_count])
        candidate_count += chunk_size
        accepted_count += len(accepted.values)
        if accepted_count < n and candidate_count >= MIN_CANDIDATES_TO_ABORT:
            check_acceptance_rate(n, accepted_count, candidate_count, has_where)
        if len(accepted.values):
            yield accepted


def check_acceptance_rate(n: int, accepted_count: int, candidate_count: int, has_where: bool) -> None:
    """Raise if the acceptance rate is too low to reach `n` samples."""
    rate = accepted_count / candidate_count
    if rate >= MIN_ACCEPTANCE_RATE and n / rate <= max(MAX_CANDIDATES, MAX_CANDIDATES_PER_SAMPLE * n):
        return
    summary = f"Only {accepted_count:,} of this model's first {candidate_count:,} rows"
    if not has_where:
        raise FlowzooError(f"{summary} are within range. Train the model for more steps.")
    raise FlowzooError(
        f"{summary} match `where`, which is too few to find {n:,}. "
        "A flow from the 'table' recipe generates rare values directly."
    )
