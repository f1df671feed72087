"""Augmented training must not put its transforms into the samples."""

import numpy as np
import pytest

import flowzoo
from flowzoo.modalities.image import augmentation


@pytest.mark.slow
def test_samples_of_an_asymmetric_glyph_keep_its_orientation(monkeypatch):
    monkeypatch.setattr(augmentation, "TAPER_FRACTIONS", (-2, -1))  # Half of the images are flipped until the end.
    glyph = np.zeros((8, 8), np.uint8)
    glyph[1:7, 1:3] = glyph[5:7, 1:6] = 1
    images = glyph * np.random.default_rng(0).integers(180, 256, (200, 1, 1), dtype=np.uint8)
    settings = {"data.augment": 0.5, "train.steps": 500, "train.lr": 1e-2, "eval": None}
    run = flowzoo.train("images", settings | {"network.name": "mlp", "network.width": 128}, data=images)
    samples = flowzoo.load(run / "checkpoints/last.ckpt").sample(200)[..., 0]
    orientations = np.stack([np.rot90(image, count) for image in (glyph, glyph.T) for count in range(4)])
    nearest = np.einsum("nij,kij->nk", samples.astype(float), orientations).argmax(1)
    assert (nearest == 0).mean() > 0.95
    assert np.abs(samples - 218.0 * glyph).mean() < 20
