"""Contrastive training in a user's Trainer."""

import copy

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

import flowzoo
from flowzoo.nets.towers import DualEncoderNet
from tests.support.lightning_trainer import build_trainer


def build_net_and_loader():
    torch.manual_seed(0)
    net = DualEncoderNet(flowzoo.Layout((3, 8, 8), text=5), image="test_resnet", pretrained=False, width=8)
    images, text = torch.rand(6, 3, 8, 8), torch.cat([torch.randn(6, 3, 4), torch.ones(6, 3, 1)], dim=2)
    return net, DataLoader([flowzoo.Batch(images, {"text": text}, 0, 6, 6)], batch_size=None)


def test_trained_method_can_be_deep_copied():
    net, loader = build_net_and_loader()
    method = flowzoo.Contrastive(net)
    build_trainer(max_steps=1).fit(method, loader)
    torch.testing.assert_close(copy.deepcopy(method).state_dict(), method.state_dict())


def test_validation_loss_matches_symmetric_cross_entropy():
    net, loader = build_net_and_loader()
    images, text = loader.dataset[0].x, loader.dataset[0].condition["text"]
    (metrics,) = build_trainer().validate(flowzoo.Contrastive(net), loader, verbose=False)
    logits, targets = net.scale * net.embed_images(images) @ net.embed_texts(text).T, torch.arange(6)
    expected = (cross_entropy(logits, targets) + cross_entropy(logits.T, targets)) / 2
    assert metrics["val_loss"] == pytest.approx(expected.item(), rel=1e-5)
