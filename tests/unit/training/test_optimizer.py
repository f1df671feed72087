"""MuonAdamW, compared with torch's optimizers."""

import copy

import pytest
import torch
from torch import nn

from flowzoo import Train
from flowzoo.training.optimizer import MuonAdamW


def run_optimizer(layer, build_optimizer):
    layer = copy.deepcopy(layer)
    optimizer, generator = build_optimizer(layer), torch.Generator().manual_seed(0)
    for _ in range(4):
        layer.weight.grad = torch.randn(layer.weight.shape, generator=generator)
        optimizer.step()
    return layer.weight.detach()


def test_adamw_matches_torch():
    layer, settings = nn.Linear(16, 24), {"lr": 0.01, "betas": (0.8, 0.9), "weight_decay": 0.1}
    actual = run_optimizer(layer, lambda net: MuonAdamW(net, Train(optimizer="adamw", **settings)))
    torch.testing.assert_close(actual, run_optimizer(layer, lambda net: torch.optim.AdamW([net.weight], **settings)))


@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
def test_muon_matches_torch_within_bfloat16_error(shape):
    layer, settings = nn.Linear(*shape), {"lr": 0.01, "weight_decay": 0.1}
    actual = run_optimizer(layer, lambda net: MuonAdamW(net, Train(**settings)))
    expected = run_optimizer(
        layer, lambda net: torch.optim.Muon([net.weight], momentum=0.9, adjust_lr_fn="match_rms_adamw", **settings)
    )
    assert (actual - expected).norm() < 0.03 * (expected - layer.weight).norm()
