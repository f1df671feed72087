"""Measures near copies with a training index."""

import numpy as np
import torch

from flowzoo.data.datasets import ArrayDataset
from flowzoo.evaluation.memorization import TrainingIndex


def build_index(train: np.ndarray, index_class: type[TrainingIndex] = TrainingIndex) -> TrainingIndex:
    """Return an index of `train` without validation examples."""
    return index_class(ArrayDataset.from_arrays(train, ""), None, torch.device("cpu"))


def measure_near_copies(index: TrainingIndex, *sample_sets: np.ndarray) -> list[float]:
    """Return the fraction of near copies in each sample set."""
    return [index.score_samples(ArrayDataset.from_arrays(samples, ""))[0]["near_copies"] for samples in sample_sets]
