"""A recipe's `sweep`: a run for each combination of values."""

import gc
import itertools
import math
import re
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from flowzoo.config.schema import Recipe
from flowzoo.config.trees import flatten_tree
from flowzoo.models.run_layout import RECIPE, REPORT
from flowzoo.utils.console import is_rank_zero
from flowzoo.utils.errors import DivergenceError, FlowzooError
from flowzoo.utils.files import hash_values
from flowzoo.utils.logs import logger

MAX_RUN_COUNT = 256


def expand_sweep(sweep: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the overrides of each combination of values, keyed by the name of its run directory."""
    values_by_key = dict(flatten_tree(sweep))
    for key, values in values_by_key.items():
        if not (isinstance(values, list) and values):
            raise FlowzooError(f"sweep.{key} must be a list of values, such as [1e-4, 3e-4], got {values!r}.")
        if key.split(".")[0] in ("trainer", "sweep", "base"):
            raise FlowzooError(f"{key} cannot be swept.")
    if (run_count := math.prod(map(len, values_by_key.values()))) > MAX_RUN_COUNT:
        raise FlowzooError(f"sweep expands to {run_count:,} runs, and the limit is {MAX_RUN_COUNT}. List fewer values.")
    overrides_by_name = {}
    for values in itertools.product(*values_by_key.values()):
        overrides = dict(zip(values_by_key, values, strict=True))
        text = ",".join(f"{key}={value}" for key, value in overrides.items())
        safe_name = re.sub(r"[^A-Za-z0-9_.=,+-]+", "_", text)[:80]
        overrides_by_name[safe_name if safe_name == text else f"{safe_name}-{hash_values(text)[:6]}"] = overrides
    return overrides_by_name


def run_sweep(recipes: Mapping[str, Recipe], out: Path | None, name: str, run: Callable[[Recipe, Path], Path]) -> Path:
    """Call `run(recipe, run_directory)` for each recipe, rank the runs, and return the sweep directory."""
    from flowzoo.runs.launcher import detect_launcher
    from flowzoo.runs.output_paths import guard_report
    from flowzoo.runs.run_directory import create_numbered_directory
    from flowzoo.tools.sweep_ranking import RANKING_FILE_NAME, guard_ranking, rank_runs

    trainer_options = detect_launcher()[1] | next(iter(recipes.values())).trainer
    devices, node_count = trainer_options["devices"], trainer_options.get("num_nodes", 1)
    if out is None and (devices, node_count) != (1, 1):
        raise FlowzooError(
            "A sweep on several devices requires `out`. "
            f"Got trainer.devices={devices} and trainer.num_nodes={node_count}."
        )
    if out and (
        out.is_file() or (out / RECIPE).exists() or ((out / REPORT).exists() and not (out / RANKING_FILE_NAME).exists())
    ):
        raise FlowzooError(f"{out} is a file, or contains a run or an unrelated report. Choose another `out`.")
    if out:
        with guard_report(out / REPORT, (), parameter_name="out"), guard_ranking(out):
            pass  # Both are checked before the runs, and written after them.
    sweep_directory, finished = out or create_numbered_directory(name), []
    for index, (title, recipe) in enumerate(recipes.items(), start=1):
        logger.info(f"Run {index} of {len(recipes)}: {title}")
        gc.collect()  # The previous Trainer is in a reference cycle that retains its weights and data.
        try:
            finished.append(run(recipe, sweep_directory / title))
        except DivergenceError as error:  # Divergence is a valid result of a sweep.
            logger.info(str(error))
        except (KeyboardInterrupt, SystemExit):
            logger.info(
                f"The sweep is stopped. To resume, run the same command with `out` {shlex.quote(str(sweep_directory))}"
            )
            raise
    if not finished:
        raise FlowzooError(f"All {len(recipes)} runs of the sweep diverged. Try a lower train.lr.")
    if is_rank_zero():
        with guard_report(sweep_directory / REPORT, (), parameter_name="out"), guard_ranking(sweep_directory):
            rank_runs(
                sweep_directory, finished, [title for title in recipes if sweep_directory / title not in finished]
            )
    return sweep_directory
