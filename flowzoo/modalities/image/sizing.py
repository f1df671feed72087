"""The values of an image recipe's `auto` keys, from the devices, the data and the budget.

Compute is split evenly between the network's size and the number of training images, so the width grows with the
fourth root of the FLOP count. The same rule gives width 32 for ten CPU minutes and 64 for about three hours.
"""

import math
from typing import Any

from flowzoo.config.automatic import AUTO, FALLBACK_VALUES
from flowzoo.config.keys import get_value
from flowzoo.config.schema import Recipe
from flowzoo.modalities.image.readers.sizes import MAX_DEFAULT_SIDE, choose_default_size
from flowzoo.modalities.image.splits import ImageSplits
from flowzoo.nets.conv import choose_patch, choose_width
from flowzoo.utils.compute_budget import ComputeBudget
from flowzoo.utils.registry import datasets

BASE_WIDTH, BASE_PATCH_COUNT, BASE_FLOP_COUNT, BASE_VALUE_COUNT = 32, 256, 3e13, 1e5
BASE_LR = 3e-3
MAX_WIDTH, MAX_DEPTH, MAX_BLOCK_COUNT, MAX_DEVICE_BATCH_SIZE = 256, 8, 3, 256
GPU_SIDE, LARGE_GPU_SIDE, LARGE_FLOP_COUNT = 256, 512, 1e18
TRAINING_FLOPS = 800  # per patch and squared width, for the forward and the backward pass
ACTIVATION_BYTES = 100  # per patch, width and block, in mixed precision
MAX_FEATURE_SIDE = 224
IMAGE_NETWORKS, MIN_SIDE = ("conv", "transformer", "uvit"), 16


def choose_max_side(budget: ComputeBudget) -> int:
    """Return the side length to which larger images are downscaled."""
    if not budget.gpu_count:
        return MAX_DEFAULT_SIDE
    return LARGE_GPU_SIDE if budget.flop_count >= LARGE_FLOP_COUNT else GPU_SIDE


def round_down_to_power_of_two(value: float) -> int:
    """Return the largest power of two that does not exceed `value`, and at least 1."""
    return 1 << max(int(value).bit_length() - 1, 0)


def choose_training_sizes(
    shape: tuple[int, ...], example_count: int, budget: ComputeBudget, patch: int | None = None
) -> dict[str, Any]:
    """Return the size of a `conv` network for inputs of `shape`, with its batch size and learning rate."""
    patch = patch or choose_patch(shape[1:])
    patch_count = math.prod(shape[1:]) / patch**2
    compute_ratio = budget.flop_count / BASE_FLOP_COUNT * BASE_PATCH_COUNT / max(patch_count, BASE_PATCH_COUNT)
    data_ratio = example_count * math.prod(shape) / BASE_VALUE_COUNT  # A larger network would only memorize sooner.
    ideal_width = min(BASE_WIDTH * min(compute_ratio, data_ratio) ** 0.25, MAX_WIDTH)
    multiple = 16 if ideal_width < 64 else 64  # Tensor cores are fastest on multiples of 64.
    width = max(multiple * int(ideal_width / multiple + 0.25), choose_width(patch))
    growth = width // choose_width(patch)
    block_count = min(max(width // 64, 2 if budget.gpu_count else 1), MAX_BLOCK_COUNT)

    image_count = budget.flop_count / (TRAINING_FLOPS * max(patch_count, BASE_PATCH_COUNT) * width**2)
    batch_size = max(min(math.sqrt(image_count) / 8, example_count / 8), FALLBACK_VALUES["train.batch_size"])
    if budget.gpu_count:
        memory_limit = budget.gpu_memory_bytes / 2 / (ACTIVATION_BYTES * patch_count * width * block_count)
        device_batch_size = min(batch_size / budget.gpu_count, memory_limit, MAX_DEVICE_BATCH_SIZE)
        batch_size = budget.gpu_count * round_down_to_power_of_two(device_batch_size)
    else:
        batch_size = round_down_to_power_of_two(batch_size)
    return {
        "network.width": width,
        "network.depth": min(2 + growth, MAX_DEPTH),
        "network.blocks": block_count,
        "train.batch_size": batch_size,
        "train.lr": float(f"{BASE_LR * min(math.sqrt(64 / width), 1):.2g}"),
        "sample.steps": FALLBACK_VALUES["sample.steps"] * (2 if width >= 128 else 1),
    }


def should_augment(recipe: Recipe, network_name: str | None, shape: tuple[int, ...]) -> bool:
    """Return whether `data.augment=auto` applies. With frozen layers, the network could not learn the condition."""
    return (
        recipe.method.name == "flow-matching"
        and network_name in IMAGE_NETWORKS
        and min(shape[1:]) >= MIN_SIDE
        and not (recipe.train.layers or recipe.train.lora or get_value(recipe, "data.vae"))
    )


def choose_image_defaults(
    data: ImageSplits, recipe: Recipe, network_name: str | None, budget: ComputeBudget
) -> dict[str, Any]:
    """Return values for the `auto` keys of `recipe`, and apply those of its `data` section to the unread `data`.

    With an explicit network size, the resolution and the batch size keep their CPU values.
    """
    values: dict[str, Any] = {}
    keys = recipe.automatic_keys
    sizes_network = recipe.network is not None and "network.width" in keys
    takes_image_keys = recipe.data.name in (None, *datasets.built_in)  # A plugin's signature may lack them.
    if takes_image_keys and sizes_network and "data.size" in keys and budget.gpu_count:
        size = choose_default_size(data.get_original_shapes()[:, :2], choose_max_side(budget))
        if max(size) > MAX_DEFAULT_SIDE:
            values["data.size"] = data.size = (size[0], size[1])
    shape, side = data.space.shape, max(data.space.example_shape[:2])
    if takes_image_keys and "data.augment" in keys and should_augment(recipe, network_name, shape):
        values["data.augment"] = data.augment = AUTO
    if side > MAX_DEFAULT_SIDE and not recipe.init:
        values["eval.features"] = f"resnet18.a1_in1k@{min(side, MAX_FEATURE_SIDE)}"
    if sizes_network:
        values |= choose_training_sizes(shape, len(data.train_dataset), budget, get_value(recipe, "network.patch"))
    return values
