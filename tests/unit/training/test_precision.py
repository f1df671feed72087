"""The use of bfloat16 on CPUs."""

import io

import numpy as np
import pytest
import torch
from PIL import Image

import flowzoo
from flowzoo.evaluation.features.base import CustomImageFeatureExtractor
from flowzoo.modalities.image.reporter import ImageReporter
from flowzoo.models.run_layout import get_sample_grid_path
from flowzoo.training.optimizer import orthogonalize_matrices
from flowzoo.training.precision import select_precision
from tests.support.oracles import make_smooth_images


@pytest.fixture
def fast_bfloat16(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})


@pytest.mark.parametrize(
    ("capabilities", "parameter_count", "expected"),
    [({"amx_bf16": True}, 10**7, "bf16-mixed"), ({"amx_bf16": True}, 10**6, "32-true"), ({}, 10**7, "32-true")],
)
def test_cpu_selects_bfloat16_only_for_large_networks_with_native_support(
    monkeypatch, capabilities, parameter_count, expected
):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    assert select_precision("cpu", parameter_count) == expected


def test_bfloat16_orthogonalization_matches_svd(fast_bfloat16):
    matrix = torch.randn(1, 256, 512, generator=torch.Generator().manual_seed(0))
    u, _, v = torch.linalg.svd(matrix, full_matrices=False)
    result = orthogonalize_matrices(matrix)
    assert result.dtype == torch.float32 and torch.cosine_similarity(result.flatten(), (u @ v).flatten(), 0) > 0.98


@pytest.mark.parametrize("rank", [1, 8, 128])
def test_gram_iteration_matches_iterated_singular_values(monkeypatch, rank):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    generator = torch.Generator().manual_seed(0)
    matrix = torch.randn(1, 128, rank, generator=generator) @ torch.randn(1, rank, 2304, generator=generator)
    u, values, v = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    expected = u * values @ v
    assert (orthogonalize_matrices(matrix) - expected).norm() < 1e-3 * expected.norm()


def test_feature_extractor_uses_bfloat16_only_if_allowed(fast_bfloat16):
    net, images = torch.nn.Conv2d(3, 4, 8), make_smooth_images(5, (8, 8), 0)
    features, cpu = CustomImageFeatureExtractor(net), torch.device("cpu")
    exact = net(torch.from_numpy(images).permute(0, 3, 1, 2) / 255).flatten(1).detach()
    torch.testing.assert_close(features(images, cpu), exact)
    features.allow_bfloat16 = True
    assert 1e-5 < (features(images, cpu) - exact).abs().max() < 0.02


def test_large_network_trains_in_bfloat16_by_default(fast_bfloat16, monkeypatch):
    monkeypatch.setattr("flowzoo.training.precision.MIN_CPU_BFLOAT16_PARAMETER_COUNT", 1)
    points = np.random.default_rng(0).normal([5, -1], [2, 0.1], size=(500, 2))
    settings = {"train.steps": 60, "network.width": 16, "network.depth": 1, "trainer.accelerator": "cpu", "eval": None}
    mixed, exact = (
        flowzoo.load(flowzoo.train("tensors", settings | overrides, data=points)).sample(100)
        for overrides in ({}, {"trainer.precision": 32})
    )
    assert 0 < np.abs(mixed - exact).mean() < 0.05


@pytest.mark.parametrize("is_fast", [True, False])
def test_preview_uses_bfloat16_only_with_native_support(monkeypatch, capsys, is_fast):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": is_fast})
    settings = {"train.steps": 20, "train.lr": 0.01, "trainer.precision": "bf16-mixed", "eval": None}
    settings |= {"trainer.accelerator": "cpu", "train.batch_size": 4, "network.width": 8, "sample.steps": 2}
    run = flowzoo.train("images", settings, data=make_smooth_images(16, (8, 8), 0))
    preview = np.asarray(Image.open(get_sample_grid_path(run, 20)), float)
    model = flowzoo.load(run, device="cpu")
    error = np.abs(
        preview - np.asarray(Image.open(io.BytesIO(ImageReporter(model).render_preview(model))), float)
    ).mean()
    assert 0 < error < 1 if is_fast else error == 0
    assert ("trainer.precision=32" in capsys.readouterr().err) != is_fast
