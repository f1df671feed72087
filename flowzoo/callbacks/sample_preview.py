"""The callback that writes a run's sample previews."""

from typing import Any

from lightning.pytorch import Callback, Trainer

from flowzoo.callbacks.context import RunContext
from flowzoo.callbacks.image_logging import log_image
from flowzoo.models.run_layout import get_sample_grid_path
from flowzoo.utils.progress import ProgressTask


class SamplePreviewWriter(Callback):
    """Writes a preview of the latest model to `samples/` and to the loggers, after each evaluation and at the end."""

    def __init__(self, context: RunContext) -> None:
        self.context = context

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        context, step = self.context, self.context.method.progress.step
        if trainer.is_global_zero and context.is_preview_due:
            with ProgressTask("Sampling a preview"):
                png = context.reporter.write_preview(
                    context.method.sampler(), get_sample_grid_path(context.directory, step)
                )
            if png:
                log_image(trainer.loggers, png, step)
