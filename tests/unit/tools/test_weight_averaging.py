"""The weights of a soup, on synthetic vectors."""

import weakref

import pytest
import torch

from flowzoo.tools import weight_averaging


def test_weights_converge_to_known_optimum():
    points, expected = torch.eye(3), torch.tensor([0.6, 0.3, 0.1])
    fitted_weights = weight_averaging.optimize_weights(points.__getitem__, 3, lambda weights, _: weights - expected)
    assert fitted_weights == pytest.approx(expected.tolist(), abs=0.02)


def test_weights_and_angles_keep_at_most_two_loaded_vectors():
    live_vectors, live_counts = weakref.WeakValueDictionary(), []

    def load_vector(index):
        live_vectors[len(live_counts)] = weights = torch.full((4,), (-1.0) ** index)
        live_counts.append(len(live_vectors))
        return weights

    weight_averaging.average_vectors(
        load_vector,
        weight_averaging.select_greedy_weights(load_vector, range(40), lambda weights: float(weights.norm()) - 2),
    )
    weight_averaging.compute_angles(load_vector, 40, torch.zeros(4))
    assert max(live_counts) <= 2
