"""`OneDNNLinear` must be interchangeable with `nn.Linear`."""

import pytest
import torch

from flowzoo.evaluation.schedule import count_flops
from flowzoo.nets.layers import Layout
from flowzoo.nets.linear import OneDNNLinear
from flowzoo.nets.lora import add_lora
from flowzoo.nets.residual import ResidualMLP


@pytest.mark.parametrize("row_count", [0, 1, 2, 300])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@torch.no_grad()
def test_inference_matches_matrix_product(row_count, dtype):
    layer, x = OneDNNLinear(37, 20, dtype=dtype), torch.randn(37, row_count, dtype=dtype).T
    for _ in range(2):  # No packed weights may outlive an update.
        torch.testing.assert_close(layer(x), x @ layer.weight.T + layer.bias)
        layer.weight.neg_()


@torch.no_grad()
def test_inference_follows_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        assert OneDNNLinear(4, 4)(torch.ones(8, 4)).dtype == torch.bfloat16


@torch.no_grad()
def test_flops_of_single_row_are_counted():
    assert count_flops(lambda: OneDNNLinear(37, 20)(torch.ones(1, 37))) == 2 * 37 * 20


@pytest.mark.slow
def test_lora_adapts_all_layers():
    pytest.importorskip("peft")
    net = ResidualMLP(Layout((10,)), depth=2)
    add_lora(net, ["*"], 2)
    assert sum(hasattr(layer, "lora_A") for layer in net.modules()) == 6
