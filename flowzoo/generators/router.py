"""The cluster assignment that precedes the network of a one-step generator of unlabeled images."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

MAX_THUMBNAIL_SIDE = 16


class Router(nn.Module):
    """Assigns noise to one of `modes` image clusters, and adds the learned offset of that cluster.

    A continuous network maps noise between two modes to a blend of both. The offsets make the input discontinuous
    there. The router operates on thumbnails, so its size is independent of the image size.
    """

    centres: Tensor  # The spelling is a key of stored state dicts.

    def __init__(self, shape: Sequence[int], modes: int) -> None:
        super().__init__()
        channels, *size = shape
        self.grid = (channels, *(math.ceil(side / math.ceil(max(size) / MAX_THUMBNAIL_SIDE)) for side in size))
        self.noise_scale = (math.prod(shape) / math.prod(self.grid)) ** 0.5  # restores unit variance after pooling
        self.register_buffer("centres", torch.zeros(modes, math.prod(self.grid)))
        self.offsets = nn.Parameter(torch.zeros_like(self.centres))
        self.linear = nn.Linear(modes, modes)
        self.correction = nn.Sequential(nn.Linear(modes, 128), nn.SiLU(), nn.Linear(128, modes))
        nn.init.eye_(self.linear.weight)  # A flow maps noise approximately to the cluster with the closest direction.

    def compute_thumbnails(self, images: Tensor) -> Tensor:
        """Average-pool `images` to `grid` and flatten them."""
        return functional.adaptive_avg_pool2d(images, (self.grid[1], self.grid[2])).flatten(1)

    @torch.no_grad()
    def initialize_clusters(self, centers: Tensor) -> None:
        """Initialize the clusters from flattened thumbnails of shape (modes, thumbnail_size)."""
        self.centres.copy_(centers)
        self.offsets.copy_((centers - centers.mean(0)) / 2)

    def find_nearest_clusters(self, images: Tensor) -> Tensor:
        """Return the index of the nearest cluster for each image."""
        return torch.cdist(self.compute_thumbnails(images), self.centres).argmin(1)

    def compute_logits(self, noise: Tensor) -> Tensor:
        """Return the cluster logits of `noise`, with shape (batch_size, modes)."""
        directions = functional.normalize(self.centres - self.centres.mean(0), dim=1)
        projections = self.noise_scale * self.compute_thumbnails(noise) @ directions.T
        return 3 * (self.linear(projections) + self.correction(projections))

    def forward(self, noise: Tensor, mode: Tensor | None = None) -> Tensor:
        """Add the cluster offsets to `noise`. `mode` overrides the predicted cluster indices."""
        mode = self.compute_logits(noise).argmax(1) if mode is None else mode
        offsets = functional.embedding(mode, self.offsets).view(-1, *self.grid)
        return noise + functional.interpolate(offsets, noise.shape[2:])
