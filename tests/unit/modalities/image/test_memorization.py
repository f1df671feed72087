"""Near copies of images."""

import numpy as np
from scipy import ndimage
from sklearn.datasets import load_digits

from flowzoo.evaluation import memorization
from flowzoo.modalities.image.memorization import ImageIndex
from tests.support.memorization import build_index, measure_near_copies


def test_noisy_and_mirrored_images_are_copies_but_flat_and_blurred_images_are_not():
    rng, digits = np.random.default_rng(0), (load_digits().images[..., None] * 15).astype(np.uint8)
    digits = digits[rng.permutation(len(digits))]
    train, new = digits[:300], digits[300:600]
    index = build_index(train, ImageIndex)
    noisy = (train + 5 * rng.normal(size=train.shape)).clip(0, 255).astype(np.uint8)
    assert measure_near_copies(index, noisy, train[:, :, ::-1]) == [1, 1]
    flat = np.arange(256, dtype=np.uint8).reshape(-1, 1, 1, 1) * np.ones((8, 8, 1), np.uint8)
    blurred = [ndimage.gaussian_filter(images, (0, 2, 2, 0)) for images in (train, new)]
    assert measure_near_copies(index, flat, *blurred) == [0, 0, 0] and measure_near_copies(index, new)[0] < 0.1


def test_count_sketch_bounds_index_size_and_preserves_copies(monkeypatch):
    monkeypatch.setattr(memorization, "MAX_INDEX_VALUES", 1000)
    train, new = np.random.default_rng(0).integers(256, size=(2, 200, 16, 16, 3), dtype=np.uint8)
    index = build_index(train, ImageIndex)
    copies, novel = measure_near_copies(index, train // 4 * 4, new)
    assert index.points.shape == (200, 128) and copies == 1 and novel < 0.05
