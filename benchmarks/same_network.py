"""A plugin that lets flowzoo train the peer's network."""

import torch

import flowzoo
from benchmarks.torchcfm_peer import make_network


@flowzoo.networks.register("torchcfm-peer")
class PeerNetwork(torch.nn.Module):
    def __init__(self, layout: flowzoo.Layout) -> None:
        super().__init__()
        self.unet = make_network(layout.shape)

    def forward(self, x: torch.Tensor, t: torch.Tensor) -> torch.Tensor:
        return self.unet(t, x)
