"""The callback that writes a run's `model/` directory."""

from typing import Any

from lightning.pytorch import Callback, Trainer

from flowzoo.callbacks.context import RunContext
from flowzoo.models.directory import write_model_directory
from flowzoo.models.run_layout import MODEL_DIRECTORY
from flowzoo.models.serialization import get_model_state
from flowzoo.utils.progress import ProgressTask


class ModelDirectoryWriter(Callback):
    """Writes the selected model on rank 0, at each step that saves a checkpoint."""

    def __init__(self, context: RunContext) -> None:
        self.context = context

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        context = self.context
        if context.method.progress.is_finished:  # At earlier steps, saving the checkpoint has already made this check.
            context.method.raise_if_non_finite()
        if trainer.is_global_zero and context.is_save_due:
            with ProgressTask("Writing the model"):
                write_model_directory(
                    get_model_state(context.get_selected_model()), context.directory / MODEL_DIRECTORY
                )
