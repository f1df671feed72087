"""Checks that a method supports its data and its Trainer."""

import warnings
from typing import TYPE_CHECKING

from lightning.pytorch.trainer.states import TrainerFn

from flowzoo.codecs.space import Space
from flowzoo.data.base import ExampleData
from flowzoo.nets.adapters import UNetAdapter
from flowzoo.utils.errors import FlowzooError

if TYPE_CHECKING:
    from flowzoo.methods.base import Method

IGNORED_WARNINGS = (
    "LeafSpec",  # Lightning's use of a deprecated torch API
    "AccumulateGrad node's stream",
    "ModelCheckpoint with manual optimization",  # A checkpoint must contain the state after the step.
    "TensorFloat32",  # precision=32 means full float32.
    "`validation_step` but have no `val_dataloader`",  # Validation is optional.
    "Total length of `list` across ranks is zero",  # A DataModule has no validation split.
    "`training_step` returned `None`",  # A CUDA graph has already run the backward pass.
)


def require_supported_modality(method_class: type["Method"], space: Space) -> None:
    """Raise unless `method_class` supports the modality of `space`."""
    if space.modality not in method_class.supported_modalities:
        message = f"{method_class.__name__} does not work on {space.modality}s. {method_class.modality_hint}"
        raise FlowzooError(message.strip())


def validate_space(method: "Method", space: Space) -> None:
    """Raise unless `method` and its network support `space`."""
    require_supported_modality(type(method), space)
    if space.labels and space.text and not method.supports_labels_with_text:
        raise FlowzooError(
            f"A generator takes labels or captions, not both; got captions and {len(space.labels)} labels. "
            "Set data.labels=false."
        )
    if isinstance(net := method.generator.net, UNetAdapter):
        conditions = {"vector": space.vector_codec, "text": space.text, "span": method.takes_span}
        net.validate_conditions(len(space.labels), [name for name, value in conditions.items() if value])


def validate_augmentation(method: "Method", data: ExampleData | None) -> None:
    """Raise unless the network of `method` learns the transforms of `data`, which would otherwise reach the samples."""
    if not (data and data.has_augmentation_condition):
        return
    if not method.supports_augmentation:
        raise FlowzooError(f"{type(method).__name__} does not support data.augment. Set it to false.")
    net = method.generator.net
    if not any(getattr(layer, "takes_augmentation", False) for layer in net.modules()):
        raise FlowzooError(
            f"The network {type(net).__name__} does not take the condition of data.augment. Set it to false."
        )


def prepare_trainer(method: "Method", steps_optimizers: bool) -> None:
    """Prepare for Lightning's configuration check. `steps_optimizers` is true if the method implements `train_on`."""
    warnings.filterwarnings("ignore", f".*({'|'.join(IGNORED_WARNINGS)})")
    trainer = method.trainer
    if steps_optimizers and trainer.state.fn == TrainerFn.FITTING:
        if (count := trainer.accumulate_grad_batches) != 1:
            raise FlowzooError(
                f"`accumulate_grad_batches` must be 1 for {type(method).__name__}, which steps its optimizers itself; "
                f"got {count}. Increase the batch size, and limit memory with `flowzoo.Train(micro_batch=...)`."
            )
        # The check rejects `gradient_clip_val` under manual optimization, although `update` applies it.
        # `Method.setup` restores the mode.
        method.automatic_optimization = bool(trainer.gradient_clip_val)
