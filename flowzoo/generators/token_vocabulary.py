"""The fixed token tables and the token sampling that table generators have in common.

An encoded row has shape (group_count, 2): for each column group, a token and a position within the token's bin.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from flowzoo.codecs.token_features import Vocabulary, compute_token_angles, compute_token_features

EMBEDDING_WIDTH, EMBEDDING_NORM = 8, 3.0  # Stored models depend on these: a change requires a new format version.
HALF_SHRINKAGE_ROW_COUNT = 30_000  # With this many rows, an uncorrelated feature is scaled by 0.5.


def compute_token_embeddings(group: Mapping[str, Any]) -> Tensor:
    """Return embeddings of shape (token_count, EMBEDDING_WIDTH) on a sphere.

    Ordered tokens lie on a curve, so that noise removes fine differences first. Categories are far apart.
    """
    token_count, angles = len(group["counts"]), compute_token_angles(group)
    if angles is not None:
        frequencies = 2.0 ** torch.arange(EMBEDDING_WIDTH // 2)
        phases = angles[:, None] * frequencies
        points = torch.cat([phases.cos() / frequencies, phases.sin() / frequencies], 1)
    elif token_count <= EMBEDDING_WIDTH:
        one_hot = torch.eye(token_count, EMBEDDING_WIDTH)
        points = one_hot - one_hot.mean(0)
    else:  # farthest-point sampling
        candidates = torch.randn(4096, EMBEDDING_WIDTH, generator=torch.Generator().manual_seed(0))
        candidates = functional.normalize(candidates, dim=1)
        selected, max_similarity = [0], candidates @ candidates[0]
        for _ in range(token_count - 1):
            selected.append(int(max_similarity.argmin()))
            max_similarity = torch.maximum(max_similarity, candidates @ candidates[selected[-1]])
        points = candidates[selected]
    return EMBEDDING_NORM * functional.normalize(points, dim=1)


class TokenVocabulary(nn.Module):
    """The log counts, features and embeddings of all tokens. They are stored with the weights, but not trained."""

    priors: Tensor
    features: Tensor
    embeddings: Tensor
    weighed: Tensor  # whether `shrink_features` has run; the name is a key of stored state dicts
    group_offsets: Tensor  # the index of each group's first token
    group_indices: Tensor  # the group of each token

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__()
        features = [compute_token_features(group) for group in vocabulary]
        self.sizes, self.widths = ([matrix.shape[axis] for matrix in features] for axis in (0, 1))
        counts = [float(count) for group in vocabulary for count in group["counts"]]
        self.register_buffer("priors", torch.tensor(counts).log())
        self.register_buffer("features", torch.cat([matrix.flatten() for matrix in features]))
        self.register_buffer("embeddings", torch.cat([compute_token_embeddings(group) for group in vocabulary]))
        self.register_buffer("weighed", torch.tensor(False))
        sizes = torch.tensor(self.sizes)
        self.register_buffer("group_offsets", sizes.cumsum(0) - sizes, persistent=False)
        self.register_buffer("group_indices", torch.repeat_interleave(sizes), persistent=False)

    def shrink_features(self, x: Tensor, row_count: int) -> None:
        """Shrink the features that are uncorrelated with all features of other groups.

        On a small table, the network would otherwise overfit them before it learns the dependencies.

        Args:
            x: A sample of encoded rows, of shape (sample_size, group_count, 2).
            row_count: The size of the training table.
        """
        matrices, widths = self.get_feature_matrices(), torch.tensor(self.widths)
        tokens = x[: 2**26 // sum(self.widths), :, 0].long().T.to(self.features.device)
        observed = torch.cat([matrix[indices] for matrix, indices in zip(matrices, tokens, strict=True)], dim=1)
        observed = functional.normalize(observed - observed.mean(0), dim=0)
        groups = torch.arange(len(matrices)).repeat_interleave(widths).to(observed.device)
        max_squared_correlations = [
            ((block @ observed) * (block_groups[:, None] != groups)).square().amax(1)
            for block, block_groups in zip(observed.T.split(1024), groups.split(1024), strict=True)
        ]
        chi_squared = len(observed) * torch.cat(max_squared_correlations)
        threshold = 4 * math.log(len(groups) + 1)  # above the maximum of len(groups) independent χ² variables
        min_scale = row_count / (row_count + HALF_SHRINKAGE_ROW_COUNT)
        scales = (1 - threshold / chi_squared).clamp_min(0).lerp(chi_squared.new_ones(()), min_scale)
        for matrix, scale in zip(matrices, scales.split(self.widths), strict=True):
            matrix.mul_(scale)
        self.weighed.fill_(True)

    def get_feature_matrices(self) -> list[Tensor]:
        """Return a (token_count, feature_count) view of `features` for each group."""
        blocks = self.features.split([size * width for size, width in zip(self.sizes, self.widths, strict=True)])
        return [block.view(size, -1) for block, size in zip(blocks, self.sizes, strict=True)]


def sample_tokens(logits: Tensor, normal: Tensor) -> Tensor:
    """Sample from `logits`, (token_count, batch_size), by the inverse CDF of the Gaussian noise `normal`."""
    cumulative = logits.T.softmax(1).cumsum(1)  # A CPU scans the contiguous dimension five times as fast.
    thresholds = torch.special.ndtr(normal).clamp(1e-7, 1 - 1e-7) * cumulative[:, -1]
    return (cumulative < thresholds[:, None]).sum(1)


def build_encoded_rows(tokens: Sequence[Tensor], noise: Tensor) -> Tensor:
    """Stack the tokens of each group with uniform positions that are derived from `noise[..., -1]`."""
    return torch.stack([torch.stack(list(tokens), dim=1), torch.erf(noise[..., -1] / 2**0.5)], dim=2)
