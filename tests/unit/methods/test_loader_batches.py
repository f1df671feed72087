"""The batch formats of a user's DataLoader, and third-party U-Nets as the network."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import flowzoo
from flowzoo import FlowzooError
from tests.support.lightning_trainer import build_trainer

IMAGES = torch.rand(8, 1, 8, 8, generator=torch.Generator().manual_seed(0)) * 2 - 1
LABELS = torch.arange(8) % 3
UNLABELED_SPACE = flowzoo.Space(flowzoo.Pixels((1, 8, 8)))
LABELED_SPACE = flowzoo.Space(flowzoo.Pixels((1, 8, 8)), labels=("a", "b", "c"))


class RecordingMethod(flowzoo.Method):
    def compute_loss(self, batch, rng):
        self.last_batch = batch
        return self.generator.net(batch.x).flatten(1).mean(1)


def fit_one_batch(method, batch):
    build_trainer(max_steps=1).fit(method, DataLoader([batch], batch_size=None))
    return method


def build_diffusers_unet(class_count=None, **options):
    from diffusers import UNet2DModel

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    sizes = {"in_channels": 1, "out_channels": 1, "layers_per_block": 1, "norm_num_groups": 4}
    return UNet2DModel(8, num_class_embeds=class_count, **blocks, **sizes, **options)


def build_torchcfm_unet(class_count=None):
    from torchcfm.models.unet import UNetModel

    classes = {"class_cond": bool(class_count), "num_classes": class_count}
    return UNetModel(dim=(1, 8, 8), num_channels=32, num_res_blocks=1, channel_mult=(1,), **classes)


@pytest.mark.parametrize(
    "batch",
    [(IMAGES, LABELS), {"image": IMAGES, "label": LABELS}, {"labels": LABELS.int(), "pixel_values": IMAGES}],
    ids=["tuple", "dict", "transformers-dict"],
)
def test_inputs_and_labels_reach_compute_loss(batch):
    actual = fit_one_batch(RecordingMethod(nn.Conv2d(1, 1, 1), LABELED_SPACE), batch).last_batch
    torch.testing.assert_close((actual.x, actual.condition), (IMAGES, {"label": LABELS}), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("batch", "space", "message"),
    [
        ((IMAGES, LABELS), UNLABELED_SPACE, "second value, but `space` has no labels"),
        ((IMAGES, LABELS), None, "second value, but `space` has no labels"),
        ((IMAGES, IMAGES), LABELED_SPACE, r"integer tensor of shape \(8,\), got torch.float32"),
        ((IMAGES, LABELS + 2), LABELED_SPACE, r"3 `labels` of `space`, got \[2, 4\]"),
        ((IMAGES, LABELS, LABELS), LABELED_SPACE, "got 3 values"),
        ({"image": IMAGES, "x": IMAGES}, UNLABELED_SPACE, r"got \['image', 'x'\]"),
        (IMAGES.sign() * 127.5 + 127.5, UNLABELED_SPACE, r"floats in \[-1, 1\].*values in \[0, 255\]"),
        (IMAGES.byte(), UNLABELED_SPACE, "float tensors as inputs, got torch.uint8"),
        (IMAGES[..., :4], UNLABELED_SPACE, r"shape \(1, 8, 4\), but `space` has \(1, 8, 8\)"),
    ],
)
def test_invalid_batch_is_rejected(batch, space, message):
    with pytest.raises(FlowzooError, match=message):
        fit_one_batch(RecordingMethod(nn.Conv2d(1, 1, 1), space), batch)


@pytest.mark.parametrize("class_count", [None, 4])
@pytest.mark.parametrize(
    ("build_unet", "call_unet"),
    [
        (build_diffusers_unet, lambda unet, x, t, label: unet(x, 1000 * (1 - t), class_labels=label).sample),
        (build_torchcfm_unet, lambda unet, x, t, label: unet(t, x, label)),
    ],
    ids=["diffusers", "torchcfm"],
)
def test_third_party_unet_trains_saves_and_loads(build_unet, call_unet, class_count):
    unet, label = build_unet(class_count), LABELS if class_count else None
    initial_weights = nn.utils.parameters_to_vector(unet.parameters())
    method = flowzoo.FlowMatching(unet, space=LABELED_SPACE if class_count else UNLABELED_SPACE)
    build_trainer(max_steps=3).fit(method, DataLoader([(IMAGES, LABELS) if class_count else IMAGES], batch_size=None))
    assert not nn.utils.parameters_to_vector(unet.parameters()).equal(initial_weights)
    t, condition = torch.linspace(0, 1, 8), {"label": LABELS} if class_count else {}
    torch.testing.assert_close(method.generator(IMAGES, t, condition), call_unet(unet, IMAGES, t, label))

    flowzoo.save(method.sampler(), "model")
    loaded = flowzoo.load("model", net=build_unet(class_count), device="cpu")
    np.testing.assert_array_equal(loaded.sample(2, steps=2), method.sampler().sample(2, steps=2))


def test_incompatible_unet_is_rejected():
    with pytest.raises(FlowzooError, match="has 3 class embeddings, but 3 labels require 4"):
        flowzoo.FlowMatching(build_diffusers_unet(3), space=LABELED_SPACE)
    with pytest.raises(FlowzooError, match=r"only labels, got \['span'\]"):
        flowzoo.MeanFlow(build_diffusers_unet(), space=UNLABELED_SPACE)
    with pytest.raises(FlowzooError, match="must be 'positional', got 'fourier'"):
        flowzoo.FlowMatching(build_diffusers_unet(time_embedding_type="fourier"))


def test_hugging_face_batch_uses_the_transformed_images_and_reports_unused_keys(caplog):
    batch = {"img": IMAGES.byte(), "pixel_values": IMAGES, "label": LABELS, "id": list("abcdefgh")}
    actual = fit_one_batch(RecordingMethod(nn.Conv2d(1, 1, 1), LABELED_SPACE), batch).last_batch
    torch.testing.assert_close((actual.x, actual.condition), (IMAGES, {"label": LABELS}), atol=0, rtol=0)
    assert "ignores ['img', 'id']" in caplog.text


@pytest.mark.parametrize(
    ("batch", "message"), [(IMAGES, "the DataLoader yields none"), (((IMAGES + 1) / 2, LABELS), "no negative value")]
)
def test_missing_labels_and_unit_range_pixels_warn(batch, message, caplog):
    fit_one_batch(RecordingMethod(nn.Conv2d(1, 1, 1), LABELED_SPACE), (IMAGES, LABELS))
    assert message not in caplog.text
    fit_one_batch(RecordingMethod(nn.Conv2d(1, 1, 1), LABELED_SPACE), batch)
    assert message in caplog.text
