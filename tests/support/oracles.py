"""Independent references: closed forms, and a seeded Inception network."""

import math
from unittest import mock

import numpy as np
import torch
from torch import nn


class GaussianMixture(nn.Module):
    """The exact flow-matching network for a mixture of isotropic Gaussians. `label` selects one component."""

    def __init__(self, weights, means, std, path="straight", prediction="velocity"):
        super().__init__()
        self.register_buffer("weights", torch.tensor(weights, dtype=torch.float64))
        self.means = nn.Parameter(torch.tensor(means, dtype=torch.float64))
        self.std, self.path, self.prediction = std, path, prediction

    def forward(self, x, t, label=None):
        t, point = t.double()[:, None, None], x.double()[:, None]
        if self.path == "straight":
            a, b, da, db = 1 - t, t, -1, 1
        else:
            a, b = torch.cos(math.pi / 2 * t), torch.sin(math.pi / 2 * t)
            da, db = -math.pi / 2 * b, math.pi / 2 * a
        variance, offset = a**2 + (b * self.std) ** 2, point - b * self.means
        logits = self.weights.log()[:, None] - offset.square().sum(2, keepdim=True) / (2 * variance)
        if label is not None:
            components = torch.arange(len(self.weights))
            allowed = (label[:, None] == components) | (label[:, None] == len(components))
            logits = logits.masked_fill(~allowed[..., None], -torch.inf)
        x0, x1 = a * offset / variance, self.means + b * self.std**2 * offset / variance
        target = x1 if self.prediction == "data" else da * x0 + db * x1
        return (logits.softmax(1) * target).sum(1).to(x.dtype)

    def compute_log_density(self, x):
        log_probabilities = (
            torch.distributions.Normal(self.means.detach(), self.std).log_prob(x.double()[:, None]).sum(2)
        )
        return (log_probabilities + self.weights.log()).logsumexp(1)


def build_two_gaussians(**options):
    return GaussianMixture([0.3, 0.7], [[-2.0, 0.0], [2.0, 0.0]], 0.5, **options)


def make_smooth_images(count, size, seed, contrast=1.0):
    """Return random color fields with high-frequency noise, as uint8 (count, height, width, 3)."""
    generator = torch.Generator().manual_seed(seed)
    coarse = nn.functional.interpolate(torch.randn(count, 3, 4, 4, generator=generator), size, mode="bicubic")
    values = 128 + contrast * (50 * coarse + 15 * torch.randn(coarse.shape, generator=generator))
    return np.ascontiguousarray(values.clamp(0, 255).byte().permute(0, 2, 3, 1).numpy())


class ImageDataset(torch.utils.data.Dataset):
    """Images in torch-fidelity's input format."""

    def __init__(self, images):
        self.images = torch.from_numpy(images).permute(0, 3, 1, 2).contiguous()

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.images[index]


def write_seeded_inception(path):
    """Write random weights for the FID network, with batch norms calibrated so that features vary."""
    from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3

    with torch.random.fork_rng():
        torch.manual_seed(0)
        with mock.patch("torch.load"), mock.patch.object(FeatureExtractorInceptionV3, "load_state_dict"):
            net = FeatureExtractorInceptionV3("inception", ["2048"], "none")
        for layer in net.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.momentum = 1.0
                layer.weight.uniform_(0.7, 1.3)
                layer.bias.normal_(0.5, 0.2)
        net.fc.weight.mul_(10)
        net.train()(torch.from_numpy(make_smooth_images(6, (32, 32), seed=9)).permute(0, 3, 1, 2))
    torch.save(net.state_dict(), path)
    return path
