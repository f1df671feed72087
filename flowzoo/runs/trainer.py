"""Builds Lightning's Trainer from a recipe's `trainer` section."""

import inspect
from typing import Any

from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, Trainer

from flowzoo.runs.launcher import detect_launcher, silence_lightning
from flowzoo.runs.loggers import parse_logger_options
from flowzoo.training.checkpoints import AtomicCheckpointIO
from flowzoo.training.distributed.fsdp import FSDP2Strategy
from flowzoo.training.precision import has_fast_bfloat16, select_precision
from flowzoo.utils.errors import FlowzooError, format_suggestion
from flowzoo.utils.logs import logger

# The Trainer arguments that flowzoo sets, each with the setting that replaces it.
RESERVED_ARGUMENTS = {
    **dict.fromkeys(("max_steps", "min_steps", "max_epochs", "min_epochs"), "train.steps"),
    **dict.fromkeys(("limit_train_batches", "overfit_batches", "fast_dev_run"), "train.steps"),
    **dict.fromkeys(("gradient_clip_val", "gradient_clip_algorithm"), "train.clip"),
    **dict.fromkeys(("val_check_interval", "check_val_every_n_epoch"), "eval.every"),
    "max_time": "train.minutes",
    "accumulate_grad_batches": "train.micro_batch",
    "enable_checkpointing": "train.save_every",
    "default_root_dir": "`out`",
    **dict.fromkeys(("callbacks", "plugins", "barebones"), "a lightning.Trainer from Python"),
}
PRECISIONS = ("32", "32-true", "16", "16-mixed", "bf16", "bf16-mixed")
STRATEGIES = ("auto", "ddp", "fsdp")


def validate_trainer_options(options: dict[str, Any]) -> None:
    """Raise for an unknown or reserved key, and for an unsupported precision, strategy or logger."""
    valid_keys = set(inspect.signature(Trainer).parameters) - set(RESERVED_ARGUMENTS)
    for key in options:
        if key in RESERVED_ARGUMENTS:
            raise FlowzooError(f"flowzoo sets trainer.{key} itself. Use {RESERVED_ARGUMENTS[key]} instead.")
        if key not in valid_keys:
            suggestion = format_suggestion(f"trainer.{key}", (f"trainer.{valid_key}" for valid_key in valid_keys))
            raise FlowzooError(f"Unknown key 'trainer.{key}'. {suggestion}")
    if (precision := str(options.get("precision", "32"))) not in PRECISIONS:
        raise FlowzooError(f"trainer.precision must be 32, bf16-mixed or 16-mixed, got {precision!r}.")
    if (strategy := str(options.get("strategy", "auto"))) not in STRATEGIES:
        raise FlowzooError(f"trainer.strategy must be auto, ddp or fsdp, got {strategy!r}.")
    parse_logger_options(options.get("logger"))  # The loggers start later, in the run directory.


def build_trainer(options: dict[str, Any], callbacks: list[Callback], parameter_count: int = 0) -> Trainer:
    """Return a Trainer for the `trainer` section `options`. `parameter_count` selects the default CPU precision."""
    validate_trainer_options(options)
    silence_lightning()
    accelerator, strategy = options.get("accelerator", "auto"), str(options.get("strategy", "auto"))
    defaults: dict[str, Any] = {
        "precision": select_precision(accelerator, parameter_count),
        "benchmark": None if options.get("deterministic") else True,  # Batch shapes are static, so cuDNN can autotune.
        "log_every_n_steps": 25,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    try:
        environment, topology = detect_launcher(accelerator)
        overrides: dict[str, Any] = {
            "logger": False,
            "strategy": FSDP2Strategy() if strategy == "fsdp" else strategy,
            # The evaluation callback replaces the validation loop. Stored recipes may set these two, to no effect.
            "limit_val_batches": 0,
            "num_sanity_val_steps": 0,
        }
        trainer = Trainer(
            **{**defaults, **topology, **options, **overrides},
            max_epochs=-1,
            callbacks=callbacks,
            plugins=[AtomicCheckpointIO(), environment],
            enable_checkpointing=False,
        )
        environment.validate_settings(trainer.num_devices, trainer.num_nodes)
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise FlowzooError(f"The trainer section is not valid: {error}") from error
    if getattr(trainer.strategy, "_start_method", "popen") != "popen":
        raise FlowzooError(
            f"A notebook cannot start several devices, got trainer.devices={trainer.num_devices}. "
            "Run a script, or the flowzoo command."
        )
    if strategy == "fsdp" and trainer.precision == "16-mixed":
        raise FlowzooError("trainer.strategy=fsdp needs trainer.precision=bf16-mixed or 32, got 16-mixed.")
    device_type = trainer.strategy.root_device.type
    if trainer.precision == "bf16-mixed" and device_type == "cpu" and not has_fast_bfloat16(device_type):
        logger.warning("This CPU has no bfloat16 instructions. trainer.precision=32 is many times faster on it.")
    return trainer
