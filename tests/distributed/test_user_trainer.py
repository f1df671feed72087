"""Methods in a user's Trainer with two spawned processes."""

import pytest
import torch
from torch.utils.data import DataLoader

from tests.support.lightning_trainer import POINTS, ManualRegression, PointNet, build_trainer

pytestmark = [pytest.mark.distributed, pytest.mark.slow]


class WithWeightDecay(ManualRegression):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.02, weight_decay=0.5)


def test_optimizer_of_all_parameters_does_not_decay_the_ema():
    def train_weights(devices, strategy):
        method = WithWeightDecay(PointNet())
        trainer = build_trainer(max_steps=3, devices=devices, strategy=strategy)
        trainer.fit(method, DataLoader(POINTS[:16], batch_size=16 // devices))
        return method.state_dict()

    torch.testing.assert_close(train_weights(2, "ddp_spawn"), train_weights(1, "auto"))
