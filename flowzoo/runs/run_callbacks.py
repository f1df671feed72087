"""The callbacks of a run, in the order that its resume guarantees depend on."""

from pathlib import Path
from typing import Any

from filelock import FileLock
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import Logger

from flowzoo.callbacks.checkpoint import FinalCheckpoint, PeriodicCheckpoint
from flowzoo.callbacks.context import RunContext
from flowzoo.callbacks.heartbeat import Heartbeat
from flowzoo.callbacks.metrics_csv import MetricsCSVWriter
from flowzoo.callbacks.model_directory import ModelDirectoryWriter
from flowzoo.callbacks.progress_bar import TrainingProgressBar
from flowzoo.callbacks.report import ReportWriter
from flowzoo.callbacks.sample_preview import SamplePreviewWriter
from flowzoo.callbacks.signals import StopOnSignal
from flowzoo.models.checkpoint import RUN_STATE_KEY
from flowzoo.models.locations import describe_locations
from flowzoo.runs.build import TrainingRun
from flowzoo.runs.loggers import close_loggers, open_loggers
from flowzoo.runs.run_directory import create_numbered_directory, lock_run_directory
from flowzoo.utils.errors import FlowzooError

INPUT_FINGERPRINTS_KEY = "RunWriter"  # the key under `callbacks` in format-1 checkpoints


class RunDirectorySetup(Callback):
    """Locks the run directory, starts its loggers, and stores the recipe and the input fingerprints in checkpoints.

    Args:
        run: The run to be trained.
        directory: The run directory, or None for a new numbered directory under `runs/`.
        name: The suffix of a numbered directory's name.
        checkpoint: The checkpoint that the run resumes from, if any.
    """

    def __init__(self, run: TrainingRun, directory: Path | None, name: str, checkpoint: Path | None = None) -> None:
        self.context = RunContext(run.recipe, run.method, run.datamodule, run.evaluation_callback)
        self.input_fingerprints, self.checkpoint = run.input_fingerprints, checkpoint
        self.requested_directory, self.name = directory, name
        self.inherits_options = run.inherits_options
        self.lock: FileLock | None = None
        self.loggers: list[Logger] = []

    @property
    def state_key(self) -> str:
        return INPUT_FINGERPRINTS_KEY

    def state_dict(self) -> dict[str, Any]:
        return self.input_fingerprints

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        def open_directory() -> Path:
            directory = self.requested_directory or create_numbered_directory(self.name)
            self.lock = lock_run_directory(directory, self.context.recipe)
            trainer.loggers = self.loggers = open_loggers(self.context.recipe, directory)
            return directory

        module.save_hyperparameters({}, logger=False)  # The loggers receive the recipe instead.
        ranks = self.context.method.distributed_context
        local_inputs = self.input_fingerprints | {"checkpoint": self.checkpoint and self.checkpoint.name}
        for rank_inputs in ranks.all_gather_results(lambda: local_inputs):
            if mismatches := [name for name in local_inputs if local_inputs[name] != rank_inputs[name]]:
                raise FlowzooError(
                    f"The processes do not all see the same {mismatches[0]}. "
                    "Put the data and `out` on a file system that all nodes share."
                )
        self.context.directory = ranks.run_on_rank_zero(open_directory)

    def on_save_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        recipe = self.context.recipe.model_dump(mode="json")
        settings = {"recipe": recipe, "model": self.context.method.metadata.to_dict()}
        locations = describe_locations(settings, self.context.directory / "checkpoints")
        checkpoint[RUN_STATE_KEY] = {"recipe": recipe, "inherits_options": self.inherits_options} | locations

    def release_directory(self) -> None:
        """Close the loggers and release the lock."""
        close_loggers(self.loggers)
        if self.lock:
            self.lock.release()


def build_callbacks(directory_setup: RunDirectorySetup, signal_handler: StopOnSignal) -> list[Callback]:
    """Return all callbacks of a run. The output callbacks follow the evaluation, whose results they save."""
    context = directory_setup.context
    return [
        Heartbeat(),
        signal_handler,
        *([context.evaluation] if context.evaluation else []),
        TrainingProgressBar(context.method),
        directory_setup,
        PeriodicCheckpoint(context),
        ModelDirectoryWriter(context),
        MetricsCSVWriter(context),
        SamplePreviewWriter(context),
        ReportWriter(context),
        FinalCheckpoint(context),
    ]
