"""Conversion of a user's DataLoader output to a `Batch`, and its division into micro-batches."""

from collections.abc import Mapping
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from flowzoo.codecs.arrays import StandardizingCodec
from flowzoo.codecs.space import Space
from flowzoo.data.batches import Batch
from flowzoo.training.distributed.context import DistributedContext
from flowzoo.utils.errors import FlowzooError
from flowzoo.utils.logs import logger

if TYPE_CHECKING:
    from flowzoo.methods.base import Method

INPUT_KEYS, LABEL_KEYS = ("image", "images", "img", "pixel_values", "x"), ("label", "labels", "y")
RANGE_TOLERANCE = 0.25  # of the range's width; resampling and dequantization noise can exceed it slightly


def convert_loader_output(method: "Method", output: Any, batch_index: int) -> Batch:
    """Return what a DataLoader yielded as a `Batch`. A method without a space gets one for unstandardized arrays."""
    if isinstance(output, Batch):
        return output
    x, labels = unpack_loader_output(output)
    if not method.has_space:
        method.space = Space(StandardizingCodec.build_identity(x.shape[1:]))
    batch = build_batch(x, labels, method.space, method.distributed_context)
    if batch_index % method.metric_recorder.interval_steps == 0:
        validate_batch_values(x, labels, method.space)
    trainer = method.trainer
    if method.needs_data and trainer.training and trainer.is_global_zero and not (batch_index or trainer.current_epoch):
        warn_about_batch(output, x, labels, method.space)
    return batch


def unpack_loader_output(output: Any) -> tuple[Tensor, Tensor | None]:
    """Return the inputs and the labels of `x`, `(x, label)` or a dict."""
    if isinstance(output, Mapping):
        output = [output[key] for key in select_batch_keys(output)]
    x, *labels = output if isinstance(output, tuple | list) else (output,)
    if len(labels) > 1:
        raise FlowzooError(f"A DataLoader must yield x or (x, label), got {1 + len(labels)} values.")
    if not isinstance(x, Tensor) or not x.is_floating_point():
        raise FlowzooError(f"A DataLoader must yield float tensors as inputs, got {getattr(x, 'dtype', type(x))}.")
    return x, labels[0] if labels else None


def select_batch_keys(output: Mapping[str, Any]) -> list[str]:
    """Return the key of the inputs in the dict batch `output`, followed by the key of the labels if it has one."""
    input_keys, label_keys = ([key for key in keys if key in output] for keys in (INPUT_KEYS, LABEL_KEYS))
    if len(input_keys) > 1:  # A Hugging Face transform adds `pixel_values` and keeps the raw `image`.
        input_keys = [key for key in input_keys if isinstance(output[key], Tensor) and output[key].is_floating_point()]
    if len(input_keys) != 1 or len(label_keys) > 1:
        raise FlowzooError(
            f"A dict batch must have float inputs under one key of {INPUT_KEYS}, and at most one key of {LABEL_KEYS}; "
            f"got {list(output)}."
        )
    return input_keys + label_keys


def warn_about_batch(output: Any, x: Tensor, labels: Tensor | None, space: Space) -> None:
    """Warn about unused keys, missing labels and unscaled pixels. It synchronizes with the device."""
    if isinstance(output, Mapping) and (unused_keys := [key for key in output if key not in select_batch_keys(output)]):
        logger.warning(f"Training uses the batch keys {select_batch_keys(output)} and ignores {unused_keys}.")
    if space.labels and labels is None:
        logger.warning(
            f"`space` has {len(space.labels)} labels, but the DataLoader yields none, so only the null label is "
            f"trained. Yield (x, label), or a dict with one key of {LABEL_KEYS}."
        )
    if space.codec.value_range == (-1, 1) and x.min() >= 0:
        logger.warning(
            f"The '{space.codec.kind}' codec needs floats in [-1, 1], but the first batch has no negative value. "
            "If the images are in [0, 1], yield 2 * x - 1."
        )


def build_batch(x: Tensor, labels: Any, space: Space, context: DistributedContext) -> Batch:
    """Return this rank's `Batch`, assuming that every rank has `len(x)` examples. It reads no tensor values."""
    if tuple(x.shape[1:]) != tuple(space.shape):
        raise FlowzooError(f"The DataLoader's examples have shape {tuple(x.shape[1:])}, but `space` has {space.shape}.")
    condition = space.build_null_condition(len(x), x.device)
    if labels is not None:
        if not space.labels:
            raise FlowzooError(
                "The DataLoader yields a second value, but `space` has no labels. To use it as a class index, pass "
                "`space=flowzoo.Space(codec, labels=(...))`. For an unconditional model, yield only the inputs."
            )
        if not isinstance(labels, Tensor) or labels.is_floating_point() or labels.shape != (len(x),):
            actual = f"{labels.dtype} of shape {tuple(labels.shape)}" if isinstance(labels, Tensor) else type(labels)
            raise FlowzooError(f"Labels must be an integer tensor of shape ({len(x)},), got {actual}.")
        condition["label"] = labels.long()
    start = context.rank * len(x)
    return Batch(x, condition, start, start + len(x), context.world_size * len(x))


def validate_batch_values(x: Tensor, labels: Tensor | None, space: Space) -> None:
    """Raise if inputs or labels are out of range. It synchronizes with the device."""
    if value_range := space.codec.value_range:
        (minimum, maximum), (low, high) = value_range, map(float, torch.aminmax(x.detach()))
        if max(minimum - low, high - maximum) > RANGE_TOLERANCE * (maximum - minimum):
            raise FlowzooError(
                f"The '{space.codec.kind}' codec needs floats in [{minimum:g}, {maximum:g}], but the DataLoader yields "
                f"values in [{low:g}, {high:g}]. Rescale them."
            )
    if labels is not None:
        low, high = map(int, torch.aminmax(labels))
        if low < 0 or high > len(space.labels):  # `len(space.labels)` is the null label.
            raise FlowzooError(f"Labels must index the {len(space.labels)} `labels` of `space`, got [{low}, {high}].")


def select_rows(tensors: Any, start: int, stop: int) -> Any:
    """Slice every tensor in the nested container `tensors` along its first dimension."""
    return tree_map_only(Tensor, itemgetter(slice(start, stop)), tensors)


def split_batch(batch: Batch, micro_batch_size: int) -> list[Batch]:
    """Return consecutive micro-batches, each with its own row range in the global batch."""
    return [
        select_rows(batch, start - batch.start, start - batch.start + micro_batch_size)._replace(
            start=start, stop=min(start + micro_batch_size, batch.stop)
        )
        for start in range(batch.start, batch.stop, micro_batch_size)
    ]
