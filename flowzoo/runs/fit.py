"""Runs `Trainer.fit` on a TrainingRun, and reports how it ended."""

import shlex
import signal
from dataclasses import replace
from pathlib import Path

from flowzoo.callbacks.signals import StopOnSignal
from flowzoo.modalities.lookup import get_modality
from flowzoo.models.run_layout import REPORT
from flowzoo.runs.build import TrainingRun
from flowzoo.runs.launcher import is_child_process
from flowzoo.runs.run_callbacks import RunDirectorySetup, build_callbacks
from flowzoo.runs.run_directory import repair_finished_run
from flowzoo.runs.saved_run import SavedRun
from flowzoo.runs.trainer import build_trainer
from flowzoo.training.progress import TrainingProgress
from flowzoo.utils.errors import FlowzooError
from flowzoo.utils.logs import logger
from flowzoo.utils.text import format_table


def restore_progress(run: TrainingRun, saved_run: SavedRun) -> TrainingProgress:
    """Check that `run` continues `saved_run`, and return the saved progress under the budget of `run`."""
    saved_run.require_same_recipe(run.recipe, run.method.metadata.init.get("weights"))
    saved_run.require_same_inputs(run.input_fingerprints)
    train, progress = run.recipe.train, saved_run.progress
    return progress if train.has_plateau_budget else replace(progress, steps=train.steps, minutes=train.minutes)


def format_run_summary(run: TrainingRun) -> str:
    """Return the message that states the parameter count, the budget and the data of `run`."""
    train, parameters = run.recipe.train, run.method.generator.parameters()
    trainable_count = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
    limits = [f"{train.steps:,} steps" if train.steps else "", f"{train.minutes:g} minutes" if train.minutes else ""]
    budget = f"for {' or '.join(filter(None, limits))}" if any(limits) else "until the validation loss plateaus,"
    text = f"Training {trainable_count:,} parameters {budget}"
    if not (run.datamodule and run.method.needs_data):
        return text + "."
    schema_rows = get_modality(run.method.space).describe_schema(run.datamodule)
    return "\n".join(
        [*(format_table(schema_rows, "  ") if schema_rows else []), f"{text} on {run.datamodule.format_summary()}."]
    )


def require_shardable(run: TrainingRun, world_size: int) -> None:
    """Raise unless `trainer.strategy=fsdp` can train `run` on `world_size` devices."""
    train = run.recipe.train
    if not run.method.supports_sharding or train.optimizer != "adamw":
        raise FlowzooError(
            "trainer.strategy=fsdp is for flow matching on images or arrays, with train.optimizer=adamw. "
            f"Got the method '{run.recipe.method.name}' on {run.method.space.modality}s, with {train.optimizer}."
        )
    if train.batch_size % world_size:  # Otherwise the ranks could differ in their number of micro-batches.
        raise FlowzooError(
            f"With trainer.strategy=fsdp, train.batch_size must be a multiple of the {world_size} devices, "
            f"got {train.batch_size}."
        )


def format_next_commands(run: TrainingRun, directory: Path) -> str:
    """Return the message that suggests commands for the finished run in `directory`."""
    argument = shlex.quote(str(directory))
    return f"Next:\n  {run.method.generator.format_usage(argument, run.method.space)}\n  flowzoo eval {argument}"


def fit_run(run: TrainingRun, directory: Path | None, name: str, saved_run: SavedRun | None, in_sweep: bool) -> Path:
    """Train `run` until its budget is spent, and return its directory.

    Args:
        run: The run to train.
        directory: The run directory, or None for a new numbered directory under `runs/`.
        name: The suffix of a numbered directory's name.
        saved_run: The state of `directory` to resume from, if any.
        in_sweep: Whether other runs follow. A signal then stops the process even if this run has finished.
    """
    if saved_run:
        progress = restore_progress(run, saved_run)
        if progress.is_finished:
            logger.info(
                f"The run in {saved_run.directory} is already finished, after {progress.step:,} steps. "
                "A larger budget continues it."
            )
            repair_finished_run(saved_run.directory, saved_run.checkpoint, run.recipe)
            return saved_run.directory
        logger.info(f"Resuming from step {progress.step:,}.")
    method, checkpoint = run.method, saved_run.checkpoint if saved_run else None
    signal_handler, directory_setup = StopOnSignal(method), RunDirectorySetup(run, directory, name, checkpoint)
    parameter_count = sum(parameter.numel() for parameter in method.generator.parameters())
    trainer = build_trainer(
        run.recipe.trainer,
        build_callbacks(directory_setup, signal_handler),
        parameter_count if get_modality(method.space).allows_cpu_bfloat16 else 0,
    )
    if run.recipe.trainer.get("strategy") == "fsdp":
        require_shardable(run, trainer.world_size)
    logger.info(format_run_summary(run))
    try:
        trainer.fit(method, datamodule=run.train_datamodule, ckpt_path=checkpoint)
    finally:
        signal_handler.restore_handlers()
        directory_setup.release_directory()
    directory, stop_signal = directory_setup.context.directory, signal_handler.stop_signal
    if not method.progress.is_finished or (stop_signal and in_sweep):
        hint = "" if in_sweep else f" To resume, run the same command with --out {shlex.quote(str(directory))}"
        logger.info(f"Stopped at step {method.progress.step:,}.{hint}")
        if is_child_process(trainer):
            raise SystemExit  # If a child's exit status is nonzero, Lightning kills rank 0, which loses its status.
        raise KeyboardInterrupt if stop_signal == signal.SIGINT else SystemExit(128 + stop_signal)
    logger.info(f"Finished {method.progress.step:,} steps. Report: {directory / REPORT}")
    if not in_sweep:
        logger.info(format_next_commands(run, directory))
    return directory
