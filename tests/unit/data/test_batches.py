"""The order and sharding of training and validation batches."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from flowzoo import FlowzooError, ImageData, StepData, TensorData
from flowzoo.data.batches import BatchLoader, get_batch_indices, get_shard_range
from tests.support.oracles import make_smooth_images


def attach_trainer(data, rank=0, world_size=1, global_step=0, accumulate_grad_batches=1):
    data.trainer = SimpleNamespace(
        global_rank=rank,
        world_size=world_size,
        global_step=global_step,
        accumulate_grad_batches=accumulate_grad_batches,
        max_epochs=1,
        strategy=SimpleNamespace(root_device=torch.device("cpu")),
    )
    return data


@given(st.integers(1, 40), st.integers(1, 60))
def test_each_epoch_covers_each_example_once_in_full_batches(example_count, batch_size):
    batches = [get_batch_indices(step, batch_size, example_count, seed=3) for step in range(example_count)]
    assert (np.sort(np.concatenate(batches).reshape(batch_size, example_count)) == np.arange(example_count)).all()


@given(st.integers(0, 50), st.integers(1, 9))
def test_shards_cover_batch_without_padding(row_count, world_size):
    rows = [row for rank in range(world_size) for row in get_shard_range(row_count, rank, world_size)]
    assert rows == list(range(row_count))


@pytest.mark.parametrize("prefetch", [False, True])
def test_loader_starts_at_first_index(prefetch):
    assert list(BatchLoader(lambda index: index, lambda: 7, 3, prefetch)) == [7, 8, 9]


def test_gradient_accumulation_does_not_repeat_batches():
    data = TensorData(np.arange(40.0), holdout=0, batch_size=4)
    loader = attach_trainer(data, global_step=3, accumulate_grad_batches=2).train_dataloader()
    assert torch.equal(next(iter(loader)).x, data.get_train_batch(6).x)


@pytest.mark.parametrize("flip", [False, True])
def test_images_are_flipped_only_if_enabled(flip):
    image = make_smooth_images(1, (4, 6), 0)
    data = ImageData(image, flip=flip, batch_size=100)
    decoded = data.space.codec.decode(data.get_train_batch(0).x)
    original_count, flipped_count = ((decoded == x).all((1, 2, 3)).sum() for x in (image, image[:, :, ::-1]))
    assert original_count + flipped_count == 100 and (30 < flipped_count < 70 if flip else flipped_count == 0)


@pytest.mark.parametrize("world_size", [1, 3])
def test_validation_loader_yields_each_example_once_across_ranks(world_size):
    images, labels, vectors = make_smooth_images(36, (4, 6), 0), np.arange(36) % 2, np.arange(36) + 0.5
    data = ImageData((images, labels, vectors), holdout=0.25, flip=True, batch_size=4)
    batches_by_rank = [list(attach_trainer(data, rank, world_size).val_dataloader()) for rank in range(world_size)]
    shards = [shard for global_batch in zip(*batches_by_rank, strict=True) for shard in global_batch]
    rows = data.validation_dataset.rows
    assert np.array_equal(data.space.codec.decode(torch.cat([shard.x for shard in shards])), images[rows])
    assert torch.cat([shard.condition["label"] for shard in shards]).tolist() == labels[rows].tolist()
    assert [shard.total for shard in batches_by_rank[0]] == [4, 4, 1]
    assert all(len(shard.x) == len(shard.condition["vector"]) == shard.stop - shard.start for shard in shards)


def test_validation_loader_is_empty_without_validation_split():
    assert TensorData(np.arange(20.0), holdout=0).val_dataloader() == StepData().val_dataloader() == []


def test_batch_size_below_world_size_is_rejected_with_both_values():
    with pytest.raises(FlowzooError, match="`batch_size` must be >= the device count 4, got 3"):
        attach_trainer(StepData(batch_size=3), world_size=4).get_train_batch(0)
