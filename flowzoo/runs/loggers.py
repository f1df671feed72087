"""Lightning's loggers, from a recipe's `trainer.logger`."""

import inspect
import os
import uuid
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lightning.pytorch import loggers
from lightning.pytorch.loggers import Logger

from flowzoo.config.schema import Recipe
from flowzoo.config.trees import flatten_tree
from flowzoo.utils.errors import FlowzooError, format_suggestion, require_choice
from flowzoo.utils.files import write_text

# By name: the logger class, its package, and the options that it accepts through `**kwargs`.
LOGGER_TYPES: dict[str, tuple[Any, str, tuple[str, ...]]] = {
    "tensorboard": (loggers.TensorBoardLogger, "tensorboard", ()),
    "wandb": (loggers.WandbLogger, "wandb", ("entity", "group", "job_type", "notes", "tags")),
    "mlflow": (loggers.MLFlowLogger, "mlflow", ()),
    "comet": (loggers.CometLogger, "comet_ml", ("name", "tags")),
}
EXCLUDED_OPTIONS = ("kwargs", "experiment", "api_key")  # An API key would be copied to recipe.yaml and the report.


def parse_logger_options(setting: Any) -> dict[str, dict[str, Any]]:
    """Validate `trainer.logger`: a name, a list of names, or a mapping. Returns each logger's options by name."""
    if not isinstance(setting, dict):
        setting = dict.fromkeys(map(str, setting if isinstance(setting, list) else [setting] if setting else []))
    for name, options in setting.items():
        require_choice("logger", name, LOGGER_TYPES)
        if not isinstance(options or {}, dict):
            raise FlowzooError(
                f"trainer.logger.{name} must be a mapping, got {options!r}. Set trainer.logger.{name}.KEY=VALUE."
            )
        logger_class, package, extra_options = LOGGER_TYPES[name]
        valid_keys = {*inspect.signature(logger_class).parameters, *extra_options} - {*EXCLUDED_OPTIONS}
        if unknown_keys := [key for key in options or {} if key not in valid_keys]:
            key = unknown_keys[0]
            hint = "Put API keys in the environment." if "key" in key else format_suggestion(key, valid_keys)
            raise FlowzooError(f"Unknown key 'trainer.logger.{name}.{key}'. {hint}")
        if not find_spec(package):
            raise FlowzooError(f"The logger '{name}' needs its package: pip install {package}")
    return {name: options or {} for name, options in setting.items()}


def open_mlflow(arguments: dict[str, Any], log_directory: Path) -> Logger:
    """Start or continue the MLflow run. Without a tracking URI it uses SQLite, since MLflow rejects a file store."""
    if not (uri := arguments.get("tracking_uri") or os.environ.get("MLFLOW_TRACKING_URI")):
        directory = Path(arguments.get("save_dir") or log_directory).expanduser().resolve()
        directory.mkdir(parents=True, exist_ok=True)
        uri = f"sqlite:///{directory.as_posix()}/mlflow.db"
        arguments = {"artifact_location": (directory / "mlflow-artifacts").as_uri()} | arguments
    id_file = log_directory / "mlflow-id"
    run_id = id_file.read_text() if id_file.exists() else None
    arguments = {"run_id": run_id} | arguments | {"tracking_uri": uri}
    logger = loggers.MLFlowLogger(**arguments)
    write_text(id_file, str(logger.run_id))
    return logger


def open_loggers(recipe: Recipe, run_directory: Path) -> list[Logger]:
    """Start the recipe's loggers in `run_directory`. A resumed run continues the same experiments."""
    if not (options_by_name := parse_logger_options(recipe.trainer.get("logger"))):
        return []
    log_directory, run_name = run_directory.resolve() / "logs", run_directory.resolve().name
    if not (id_file := log_directory / "id").exists():
        write_text(id_file, uuid.uuid4().hex)
    defaults: dict[str, dict[str, Any]] = {
        "tensorboard": {"save_dir": log_directory, "name": "", "version": "tensorboard", "default_hp_metric": False},
        "wandb": {"save_dir": log_directory, "name": run_name, "project": "flowzoo", "id": id_file.read_text()},
        "mlflow": {"run_name": run_name, "experiment_name": "flowzoo"},
        "comet": {"name": run_name, "project": "flowzoo", "experiment_key": id_file.read_text()},
    }
    defaults["comet"]["offline_directory"] = str(log_directory / "comet")
    started_loggers = []
    for name, options in options_by_name.items():
        try:
            arguments = defaults[name] | options
            if name == "comet" and arguments.pop("online", None) is False:
                os.environ["COMET_START_ONLINE"] = "0"  # With online=False, Lightning disables logging altogether.
            logger = open_mlflow(arguments, log_directory) if name == "mlflow" else LOGGER_TYPES[name][0](**arguments)
            started_loggers.append(logger)
            parameters = dict(flatten_tree(recipe.model_dump(mode="json", exclude_none=True)))
            if isinstance(logger, loggers.MLFlowLogger):  # MLflow rejects a changed value, such as a larger budget.
                logged_parameters = logger.experiment.get_run(logger.run_id).data.params
                parameters = {key: value for key, value in parameters.items() if key not in logged_parameters}
            logger.log_hyperparams(parameters)
        except Exception as error:  # The clients' exceptions have no common base class.
            raise FlowzooError(f"The logger '{name}' cannot start: {error}") from error
    return started_loggers


def close_loggers(started_loggers: list[Logger]) -> None:
    """End the W&B and Comet runs. Lightning leaves them open, so the next run in this process would reuse them."""
    for logger in started_loggers:
        if isinstance(logger, loggers.WandbLogger):
            logger.experiment.finish()
        elif isinstance(logger, loggers.CometLogger):
            logger.experiment.end()
