"""MeanFlow's loss and its forward-mode derivative."""

import shutil

import pytest
import torch

import flowzoo
from flowzoo import FlowzooError, Space
from flowzoo.codecs.arrays import StandardizingCodec
from flowzoo.data.batches import Batch
from flowzoo.training.rng import BatchRNG
from tests.support.lightning_trainer import POINTS, PointNet
from tests.support.oracles import make_smooth_images
from tests.support.runs import TINY


def test_loss_matches_finite_difference_of_mean_flow_identity():
    net, x1 = PointNet().double(), POINTS[:16].double()
    method = flowzoo.MeanFlow(net, power=0, space=Space(StandardizingCodec.build_identity((2,))))
    batch, device = Batch(x1, {}, 0, 16, 16), torch.device("cpu")
    rng = BatchRNG(batch, device, 0)
    t, span = (value.double() for value in method.sample_intervals(rng))
    x0 = rng.sample_normal((2,)).double()
    x_t, velocity, h = torch.lerp(x0, x1, t[:, None]), x1 - x0, 1e-5
    tangent = net(x_t, t, 0 * span).detach()
    du_dt = (net(x_t + h * tangent, t + h, span - h) - net(x_t - h * tangent, t - h, span + h)) / (2 * h)
    expected = (net(x_t, t, span) - velocity - span[:, None] * du_dt).square().mean(1)
    assert (span == 0).sum() == 8
    torch.testing.assert_close(method.compute_loss(batch, BatchRNG(batch, device, 0)), expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("network", ["conv", "transformer"])
def test_mean_flow_trains_image_networks_in_mixed_precision(network):
    settings = TINY | {"network.name": network, "train.steps": 3, "train.batch_size": 8, "eval": None}
    run = flowzoo.train(
        "meanflow", settings | {"trainer.precision": "bf16-mixed"}, data=make_smooth_images(8, (20, 20), 0)
    )
    assert next(flowzoo.load(run).with_sampling_config(steps=2).generate_batches(range(1))).nfe == 2
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(FlowzooError, match="must be a flow"):
        flowzoo.train("distill", teacher=run)
