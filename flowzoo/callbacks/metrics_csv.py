"""The callback that writes a run's `metrics.csv`."""

import csv
import io
from typing import Any

from lightning.pytorch import Callback, Trainer

from flowzoo.callbacks.context import RunContext
from flowzoo.utils.files import write_text


class MetricsCSVWriter(Callback):
    """Writes the method's history on rank 0, with one row for each logged step and one column for each metric.

    The history is restored from the checkpoint, so a resumed run neither loses nor repeats a row.
    """

    def __init__(self, context: RunContext) -> None:
        self.context = context

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.is_global_zero and self.context.is_save_due:
            self.write_metrics()

    def on_fit_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.is_global_zero:  # Epoch-level metrics are logged after the last batch.
            self.write_metrics()

    def write_metrics(self) -> None:
        """Replace the file atomically."""
        history, buffer = self.context.method.history, io.StringIO()
        writer = csv.DictWriter(buffer, list({name: None for row in history for name in row}), lineterminator="\n")
        writer.writeheader()
        writer.writerows(history)
        write_text(self.context.directory / "metrics.csv", buffer.getvalue())
