"""The training progress bar."""

from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Callback, Trainer

from flowzoo.methods.base import Method
from flowzoo.reporting.metric_tables import format_number
from flowzoo.utils.progress import ProgressTask


class TrainingProgressBar(Callback):
    """Shows the step, the throughput, the latest loss and the latest Fréchet distance."""

    def __init__(self, method: Method) -> None:
        self.method, self.task, self.exit_stack = method, ProgressTask("Training"), ExitStack()

    def on_train_start(self, *_: Any) -> None:
        self.exit_stack.enter_context(self.task)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        progress, history = self.method.progress, self.method.history
        status = f"step {progress.step:,}  {progress.step / max(progress.seconds, 1e-9):.1f} steps/s"
        if history and (loss_names := [name for name in history[-1] if name.endswith("loss")]):
            status += f"  loss {format_number(history[-1][loss_names[0]])}"
        for name in ("fid", "fd"):
            if name in trainer.progress_bar_metrics:
                status += f"  {name.upper()} {format_number(trainer.progress_bar_metrics[name])}"
        self.task.update_progress(progress.fraction if progress.steps or progress.minutes else None, status)

    def on_train_end(self, *_: Any) -> None:
        self.exit_stack.close()

    def on_exception(self, *_: Any) -> None:
        self.exit_stack.close()
