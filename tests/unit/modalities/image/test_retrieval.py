"""Retrieval accuracy against scikit-learn."""

import pytest
import torch
from sklearn.metrics import top_k_accuracy_score

from flowzoo.modalities.image.retrieval import compute_top_k_accuracies


def test_top_k_accuracies_match_scikit_learn():
    generator = torch.Generator().manual_seed(0)
    targets = torch.arange(200) % 20
    is_match = targets[:, None] == torch.arange(20)
    similarity = torch.randn(200, 20, generator=generator) + is_match
    top_1, top_5 = (top_k_accuracy_score(targets, similarity, k=k) for k in (1, 5))
    assert 0 < top_1 < top_5 < 1
    assert compute_top_k_accuracies("key", similarity, is_match) == pytest.approx({"key": top_1, "key_5": top_5})
