"""The feature extractors, against their reference implementations."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torch_fidelity
from PIL import Image
from safetensors.torch import save_file
from torchvision import transforms

import flowzoo
from flowzoo.data.datasets import ArrayDataset
from flowzoo.evaluation.extraction import compute_cache_key
from flowzoo.evaluation.features.factory import build_feature_extractor
from flowzoo.evaluation.metrics.scores import CPU
from flowzoo.nets.weights import read_weights
from tests.support.oracles import ImageDataset, make_smooth_images, write_seeded_inception


@pytest.fixture(scope="module")
def inception_weights(tmp_path_factory):
    return write_seeded_inception(tmp_path_factory.mktemp("weights") / "seeded.pth")


@pytest.mark.slow
@pytest.mark.parametrize("size", [(32, 32), (330, 410)], ids=["upscaled", "downscaled"])
def test_inception_metrics_match_torch_fidelity(inception_weights, size):
    generated, real = make_smooth_images(33, size, 0, contrast=0.8), make_smooth_images(32, size, 1)
    actual = flowzoo.evaluate(generated, data=real, weights=inception_weights)
    expected = torch_fidelity.calculate_metrics(
        **{"input1": ImageDataset(generated), "input2": ImageDataset(real)},
        **dict.fromkeys(("fid", "kid", "isc", "prc", "save_cpu_ram"), True),
        **dict.fromkeys(("cuda", "verbose", "cache"), False),
        feature_extractor="inception-v3-compat",
        feature_extractor_weights_path=str(inception_weights),
        kid_subset_size=32,
        batch_size=4,
    )
    assert actual["inception_score"] > 1.01
    assert actual["fid"] == pytest.approx(expected["frechet_inception_distance"], rel=1e-4)
    assert actual["kid"] == pytest.approx(expected["kernel_inception_distance_mean"], rel=1e-4)
    assert actual["inception_score"] == pytest.approx(expected["inception_score_mean"], rel=1e-4)
    assert (actual["precision"], actual["recall"]) == pytest.approx(
        (expected["precision"], expected["recall"]), rel=1e-4
    )


def test_inception_accepts_grayscale_and_mixed_sizes_and_ignores_autocast(inception_weights):
    features = build_feature_extractor("inception", inception_weights, flowzoo.Pixels(()))
    grayscale, color = make_smooth_images(1, (20, 30), 0)[..., :1], make_smooth_images(1, (40, 40), 1)
    with torch.autocast("cpu"):
        batched = features([grayscale[0], color[0]], CPU)
    unbatched = torch.cat([features(grayscale.repeat(3, axis=3), CPU), features(color, CPU)])
    torch.testing.assert_close(batched, unbatched, atol=1e-4, rtol=1e-4)


def test_unavailable_or_invalid_weights_raise(monkeypatch):
    def raise_network_error(*_):
        raise OSError("no route")

    monkeypatch.setenv("TORCH_HOME", "empty")
    monkeypatch.setattr(torch.hub, "download_url_to_file", raise_network_error)
    torch.save({"other": torch.zeros(1)}, "other.pth")
    torch.save(Path("any object"), "code.pth")
    for weights, message in [(None, "cannot be downloaded"), ("other.pth", "does not contain"), ("code.pth", "plain")]:
        with pytest.raises(flowzoo.FlowzooError, match=message):
            build_feature_extractor("inception", weights, flowzoo.Pixels(()))


def test_dinov2_matches_the_published_preprocessing():
    name = "vit_small_patch14_dinov2.lvd142m"
    network, images = (
        timm.create_model(name, num_classes=0).eval().requires_grad_(False),
        make_smooth_images(2, (32, 48), 0),
    )
    for block in network.blocks:
        block.ls1.gamma.fill_(1)
    torch.save(network.state_dict(), "dino.pth")
    resize = transforms.Resize((224, 224), transforms.InterpolationMode.BICUBIC)
    normalize = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    x = torch.stack([normalize(transforms.ToTensor()(resize(Image.fromarray(image)))) for image in images])
    embedding = network.pos_embed[0, 1:].T.reshape(1, -1, 37, 37)
    positions = torch.nn.functional.interpolate(embedding, scale_factor=16.1 / 37, mode="bicubic")
    patches = (network.patch_embed.proj(x) + positions).flatten(2).mT
    tokens = torch.cat([(network.cls_token + network.pos_embed[:, :1]).expand(2, -1, -1), patches], dim=1)
    features = build_feature_extractor(name, "dino.pth", flowzoo.Pixels(()))
    np.testing.assert_allclose(features(images, CPU), network.norm(network.blocks(tokens))[:, 0], atol=1e-4)


@pytest.mark.parametrize(("size", "channel_count"), [((20, 24), 1), ((150, 90), 3)])
def test_fast_protocol_resizes_like_pillow_and_has_its_own_cache_key(size, channel_count):
    torch.save(timm.create_model("test_resnet").state_dict(), "weights.pth")
    reference, fast = (build_feature_extractor("test_resnet@64", "weights.pth", flowzoo.Pixels(())) for _ in range(2))
    fast.enable_fast_protocol()
    images = make_smooth_images(4, size, 0, contrast=0.5)[..., :channel_count]
    difference = (fast.preprocess_examples(images, CPU) - reference.preprocess_examples(images, CPU)) * fast.std * 255
    assert difference.abs().max() < 2.01 and difference.abs().mean() < 0.3
    dataset = ArrayDataset.from_arrays(images, "key")
    assert compute_cache_key(fast, dataset) != compute_cache_key(reference, dataset)


@pytest.mark.parametrize("save", [save_file, torch.save, partial(torch.save, _use_new_zipfile_serialization=False)])
def test_weights_without_a_suffix_are_read(save):
    save(expected := {"weight": torch.arange(3.0)}, "blob")
    torch.testing.assert_close(read_weights(Path("blob")), expected)
