"""`data.augment`: the transforms against closed forms, and the condition that keeps them out of the samples."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning import Trainer

import flowzoo
from flowzoo.config.loading import load_recipe
from flowzoo.modalities.image.augmentation import (
    apply_transforms,
    compute_probability,
    encode_transforms,
    sample_transforms,
)
from flowzoo.modalities.image.evaluator import ImageEvaluator
from flowzoo.runs.build import build_training_run
from flowzoo.utils.errors import FlowzooError
from tests.support.oracles import make_smooth_images
from tests.support.runs import TINY, load_weights

IMAGES = make_smooth_images(40, (16, 16), 0)
SETTINGS = TINY | {"data.path": "images.npz", "train.steps": 2, "sample.steps": 1, "eval": None}


@pytest.fixture
def image_file(temporary_working_directory):
    np.savez("images.npz", IMAGES, np.arange(40) % 2)


@given(st.integers(1, 6), st.integers(1, 6), st.booleans(), st.integers(-15, 15), st.integers(-15, 15))
def test_transforms_match_numpy_padding(height, width, is_flipped, row_shift, column_shift):
    image = np.arange(height * width, dtype=np.float32).reshape(height, width)
    expected = np.pad(image, 15, "symmetric")[15 + row_shift :, 15 + column_shift :][:height, :width]
    transforms = np.array([[is_flipped, row_shift, column_shift], [0, 0, 0]])
    actual = apply_transforms(torch.from_numpy(image).expand(2, 1, -1, -1), transforms)[:, 0]
    np.testing.assert_array_equal(actual, [expected[:, ::-1] if is_flipped else expected, image])


def test_transforms_have_their_probability_and_a_standardized_condition():
    size = (400, 800)
    condition = encode_transforms(sample_transforms(np.random.default_rng(0), 20_000, 0.2, size), size)
    np.testing.assert_allclose((condition != 0).float().mean(0), 0.2, atol=0.01)
    np.testing.assert_allclose(condition.square().mean(0), 0.2, atol=0.02)


@pytest.mark.parametrize(
    ("setting", "epoch", "budget_fraction", "expected"),
    [
        ("auto", 10, 0.1, 0),
        ("auto", 30, 0.1, 0.25),
        ("auto", 100, 0, 0.5),
        (0.3, 0, 0, 0.3),
        (0.3, 75, 0.75, 0.15),
        (0.3, 90, 0.9, 0),
        (0.3, 900, 0.9, 0.3),
        (0.3, 980, 0.98, 0),
    ],
)
def test_probability_rises_with_the_epochs_and_ends_at_zero(setting, epoch, budget_fraction, expected):
    assert compute_probability(setting, epoch, budget_fraction) == pytest.approx(expected)


@pytest.mark.usefixtures("image_file")
def test_run_ends_on_untransformed_images(monkeypatch):
    is_transformed = []

    def record_batch(method, batch, rng):
        is_transformed.append(bool(batch.condition["augmentation"].any()))
        return batch

    monkeypatch.setattr(flowzoo.FlowMatching, "prepare_batch", record_batch)
    flowzoo.train("images", SETTINGS | {"data.augment": 0.9, "train.steps": 10})
    assert is_transformed == [True] * 9 + [False]


def test_shards_of_a_batch_equal_the_whole_batch(monkeypatch):
    data = flowzoo.ImageData(IMAGES, augment=0.5, batch_size=8)
    expected = data.get_train_batch(3)
    monkeypatch.setattr(data, "get_train_shard", lambda: range(5, 8))
    actual = data.get_train_batch(3)
    torch.testing.assert_close(actual.x, expected.x[5:])
    assert torch.equal(actual.condition["augmentation"], expected.condition["augmentation"][5:])


@pytest.mark.usefixtures("image_file")
def test_auto_changes_nothing_during_the_first_epochs():
    actual, expected = (load_weights(flowzoo.train("images", SETTINGS | {"data.augment": v})) for v in ("auto", False))
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [({}, "auto"), ({"data.augment": 0.3}, 0.3), ({"data.size": 8}, False), ({"network.name": "mlp"}, False)],
)
@pytest.mark.usefixtures("image_file")
def test_auto_applies_to_image_networks_from_16_pixels(overrides, expected):
    assert build_training_run(load_recipe("images", SETTINGS | overrides)).datamodule.augment == expected


@pytest.mark.usefixtures("image_file")
def test_children_do_not_inherit_the_setting():
    parent = str(flowzoo.train("images", SETTINGS | {"data.augment": 0.3}))
    student = build_training_run(load_recipe("distill", {"teacher": parent, "eval.features": "pixels"}))
    assert student.datamodule.augment is False
    for overrides, expected in (({}, "auto"), ({"train.layers": ["output"]}, False)):
        run = build_training_run(load_recipe("finetune", {"init": parent, "eval": None} | overrides))
        assert run.datamodule.augment == expected


def test_network_that_would_ignore_the_condition_is_rejected():
    class Network(torch.nn.Conv2d):
        def forward(self, x, t, **condition):
            return super().forward(x)

    trainer = Trainer(accelerator="cpu", max_steps=1, logger=False, enable_checkpointing=False)
    with pytest.raises(FlowzooError, match=r"Network does not take the condition of data\.augment"):
        trainer.fit(flowzoo.FlowMatching(Network(3, 3, 1)), flowzoo.ImageData(IMAGES, augment=0.1))


def test_setting_does_not_distinguish_the_training_data_of_a_named_dataset(digits_run):
    student = flowzoo.load(digits_run)
    teacher = replace(student, metadata=replace(student.metadata, data=student.data_section | {"augment": "auto"}))
    assert ImageEvaluator.is_training_data_equal([teacher, student])


@pytest.mark.parametrize("setting", [True, 1, -0.1, "false"])
def test_invalid_setting_is_rejected(setting):
    with pytest.raises(FlowzooError, match=f"`augment` must be .*, got {setting!r}"):
        flowzoo.ImageData(IMAGES, augment=setting)
    with pytest.raises(FlowzooError, match=r"data\.augment: .*expected 'auto', false or a probability below 1"):
        load_recipe("images", {"data.augment": setting})
