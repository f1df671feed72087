import pytest
import torch

from flowzoo import FlowzooError, Layout, networks
from flowzoo.config.loading import load_recipe

SMALL = {"mlp": {"width": 16}, "conv": {"width": 8}, "transformer": {"width": 16}, "unet": {"widths": [8, 16]}}
SMALL["uvit"] = {"width": 8, "levels": 2, "depth": 1, "blocks": 1}


def build_random_network(name, layout):
    torch.manual_seed(0)
    net = networks.get(name)(layout, **SMALL[name]).eval()
    for parameter in net.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return net


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize("shape", [(1, 8, 8), (3, 21, 34), (1, 1, 5)])
def test_output_has_input_shape_and_is_independent_of_batch(name, shape):
    net, x = build_random_network(name, Layout(shape, classes=2)), torch.randn(3, *shape)
    t, label = torch.tensor([0.1, 0.7, 0.9]), torch.tensor([0, 1, 2])
    output = net(x, t, label=label)
    assert output.shape == x.shape
    torch.testing.assert_close(net(x[1:], t[1:], label=label[1:]), output[1:], atol=1e-3, rtol=1e-3)
    assert not torch.allclose(net(x, t + 0.05, label=label), output)
    assert not torch.allclose(net(x, t, label=label.flip(0)), output)


@pytest.mark.parametrize("name", ["mlp", "conv", "transformer", "uvit"])
def test_output_depends_on_vector_and_span(name):
    net, x, t = (
        build_random_network(name, Layout((1, 8, 8), vector=3, span=True)),
        torch.randn(2, 1, 8, 8),
        torch.rand(2),
    )
    output = net(x, t, vector=torch.zeros(2, 3), span=t)
    assert not torch.allclose(net(x, t, vector=torch.ones(2, 3), span=t), output)
    assert not torch.allclose(net(x, t, vector=torch.zeros(2, 3), span=t / 2), output)


def test_cifar10_network_has_published_parameter_count():
    network = load_recipe("cifar10").network
    net = networks.get(network.name)(Layout((3, 32, 32)), **network.options)
    assert sum(parameter.numel() for parameter in net.parameters()) == 35_746_307


def test_image_network_rejects_flat_examples():
    with pytest.raises(FlowzooError, match=r"network\.name=mlp"):
        networks.get("conv")(Layout((7,)))
