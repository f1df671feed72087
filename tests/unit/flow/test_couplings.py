import itertools

import torch

import flowzoo


def test_optimal_transport_finds_minimum_cost_permutation_within_each_label():
    x0, x1 = torch.randn(2, 7, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    labels = torch.tensor([0, 1, 0, 1, 1, 0, 0])
    allowed = [list(order) for order in itertools.permutations(range(7)) if labels[list(order)].equal(labels)]
    expected = min(allowed, key=lambda order: float((x0[order] - x1).square().sum()))
    assert flowzoo.couplings.build_entry("optimal-transport")(x0, x1, {"label": labels}).equal(x0[expected])
