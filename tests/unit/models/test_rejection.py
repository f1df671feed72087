import numpy as np
import pytest

from flowzoo import FlowzooError, Samples
from flowzoo.models.sampling.rejection import sample_with_rejection


def generate_indices(indices):
    return Samples(np.array(indices), -np.array(indices), 0)


@pytest.mark.parametrize("n", [1, 10, 5000])
def test_rejection_returns_first_accepted_candidates_with_their_labels(n):
    samples = Samples.concatenate_batches(list(sample_with_rejection(generate_indices, lambda x: x % 7 == 0, n, False)))
    assert samples.values.tolist() == (-samples.labels).tolist() == list(range(0, 7 * n, 7))


@pytest.mark.parametrize(("has_where", "message"), [(False, "within range"), (True, "too few to find 5")])
def test_rejection_raises_when_acceptance_rate_is_too_low(has_where, message):
    with pytest.raises(FlowzooError, match=f"Only 2 of .* {message}"):
        list(sample_with_rejection(generate_indices, lambda x: x < 2, 5, has_where))
