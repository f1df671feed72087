"""Callbacks that save a run's checkpoints."""

from typing import Any

from lightning.pytorch import Callback, Trainer

from flowzoo.callbacks.context import RunContext
from flowzoo.models.run_layout import LAST_CHECKPOINT, UNSTARTED_MARKER
from flowzoo.training.checkpoints import rotate_checkpoints


def save_checkpoint(trainer: Trainer, context: RunContext, is_numbered: bool) -> None:
    """Save `last.ckpt` and, if `is_numbered`, its copy `step-N.ckpt`. All ranks must call it."""
    trainer.save_checkpoint(context.directory / LAST_CHECKPOINT, weights_only=False)
    if trainer.is_global_zero:
        (context.directory / UNSTARTED_MARKER).unlink(missing_ok=True)
        if is_numbered:
            rotate_checkpoints(context.directory, context.method.progress.step, context.recipe.train.keep)


class PeriodicCheckpoint(Callback):
    """Saves the checkpoints before the last step.

    It precedes the other output callbacks, so a kill or an error in one of them loses no training progress.
    """

    def __init__(self, context: RunContext) -> None:
        self.context = context

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if self.context.is_save_due and not self.context.method.progress.is_finished:
            save_checkpoint(trainer, self.context, is_numbered=self.context.is_checkpoint_due)


class FinalCheckpoint(Callback):
    """Saves the checkpoint of the last step.

    It follows the other output callbacks, so a run that is killed before its report does not count as finished.
    """

    def __init__(self, context: RunContext) -> None:
        self.context = context

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if self.context.method.progress.is_finished:
            save_checkpoint(trainer, self.context, is_numbered=True)
