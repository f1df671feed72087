"""Small networks, data and a quiet Trainer for tests that use the methods in a user's own Trainer."""

import copy

import torch
from lightning import Trainer
from torch import nn
from torch.utils.data import DataLoader

import flowzoo
from flowzoo.codecs.arrays import StandardizingCodec
from flowzoo.generators.base import SamplingConfig
from flowzoo.generators.velocity_field import VelocityField

POINTS = torch.randn(512, 2, generator=torch.Generator().manual_seed(0)) * 0.5 + torch.tensor([3.0, -1.0])


class PointNet(nn.Module):
    """A network for 2-D points that is not in the registry. Its initial weights depend only on `seed`."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.Sequential(nn.Linear(3, 32), nn.SiLU(), nn.Linear(32, 2))

    def forward(self, x, t, span=None):
        time = t if span is None else t + 2 * span
        return self.layers(torch.cat([x, time[:, None]], dim=1))


class Regression(flowzoo.Method):
    """A method without randomness, so that a plain torch loop can reproduce it."""

    def compute_loss(self, batch, rng):
        return compute_regression_loss(self.generator.net, batch.x)


class ManualRegression(flowzoo.Method):
    """The same method under manual optimization."""

    def train_on(self, batch, rng):
        self.update(lambda x: compute_regression_loss(self.generator.net, x), batch, batch.x)


def compute_regression_loss(net, x):
    return (net(x, x[:, 0]) - x.flip(1)).square().mean(1)


def build_trainer(**options):
    defaults = dict.fromkeys(("enable_progress_bar", "enable_model_summary", "logger"), False)
    return Trainer(accelerator="cpu", **defaults | {"enable_checkpointing": "callbacks" in options} | options)


def build_loader(example_count=64, batch_size=16):
    return DataLoader(POINTS[:example_count], batch_size=batch_size)


def build_teacher():
    return flowzoo.Sampler(
        VelocityField(PointNet(seed=7)), flowzoo.Space(StandardizingCodec.build_identity((2,))), SamplingConfig()
    )


def copy_weights(module):
    return copy.deepcopy(module.state_dict())
