"""Synthetic two-dimensional datasets."""

from pathlib import Path

import numpy as np

from flowzoo.modalities.array.datamodule import TensorData
from flowzoo.utils.registry import datasets

EXAMPLE_COUNT = 20_000


@datasets.register("two-gaussians")
def build_two_gaussians(holdout: float | str | Path | None = None, labels: bool = False) -> TensorData:
    """30% at (−2, 0) and 70% at (2, 0), each with standard deviation 0.5."""
    rng = np.random.RandomState(0)
    is_right = np.arange(EXAMPLE_COUNT) >= 0.3 * EXAMPLE_COUNT
    points = 0.5 * rng.randn(EXAMPLE_COUNT, 2) + np.where(is_right[:, None], [2, 0], [-2, 0])
    names = np.where(is_right, "right", "left")
    return TensorData((points.astype(np.float32), names), holdout=holdout, labels=labels)


@datasets.register("moons")
def build_moons(holdout: float | str | Path | None = None, labels: bool = False) -> TensorData:
    """scikit-learn's two interleaving half circles."""
    from sklearn.datasets import make_moons

    points, classes = make_moons(EXAMPLE_COUNT, noise=0.06, random_state=0)
    return TensorData((points.astype(np.float32), classes), holdout=holdout, labels=labels)
