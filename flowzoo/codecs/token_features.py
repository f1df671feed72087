"""Fixed feature vectors of a token vocabulary. They are the inputs and outputs of a table model's network."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # `flowzoo data inspect` reads a table without torch.
    from torch import Tensor


Vocabulary = Sequence[Mapping[str, Any]]  # the token `counts`, `ranks` and `spans` of each column group
# Stored models depend on these constants: a change requires a new format version.
FOURIER_FEATURE_COUNT = 12
MIN_ONE_HOT_COUNT = 20  # rows that a numeric value needs to get a one-hot feature


def compute_token_angles(group: Mapping[str, Any]) -> "Tensor | None":
    """Map ordered tokens to (0, π) by the mean of their normalized rank and their quantile. None if unordered."""
    import torch

    if group["ranks"] is None or len(group["counts"]) <= 3:
        return None
    ranks, counts = torch.tensor(group["ranks"]), torch.tensor(group["counts"], dtype=torch.float32)
    fractions = counts[ranks.argsort()] / counts.sum()
    return math.pi * ((fractions.cumsum(0) - fractions / 2)[ranks] + (ranks + 0.5) / len(ranks)) / 2


def compute_token_features(group: Mapping[str, Any]) -> "Tensor":
    """Return centered features (token_count, feature_count).

    Categories and frequent values have one-hot features. Ordered tokens also have Fourier features.
    """
    import torch

    counts, angles = torch.tensor(group["counts"], dtype=torch.float32), compute_token_angles(group)
    features = torch.eye(len(counts))
    if angles is not None:
        frequencies = torch.arange(1, min(FOURIER_FEATURE_COUNT, len(counts) - 1) + 1)
        is_frequent = ~torch.tensor(group["spans"]) & (counts >= MIN_ONE_HOT_COUNT)
        fourier_features = (angles[:, None] * frequencies).cos() / frequencies**0.75
        features = torch.cat([fourier_features, features[:, is_frequent]], dim=1)
    return features - counts / counts.sum() @ features


def count_token_features(vocabulary: Vocabulary) -> int:
    """Return the total number of features of all column groups."""
    return sum(compute_token_features(group).shape[1] for group in vocabulary)
