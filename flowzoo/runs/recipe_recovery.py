"""Recovers the recipe of a checkpoint that stores none. The run's recipe.yaml may have been edited since."""

import html
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from flowzoo.config.loading import load_recipe
from flowzoo.config.schema import Recipe, Train
from flowzoo.config.validation import parse_recipe
from flowzoo.config.yaml_files import parse_yaml
from flowzoo.models.run_layout import RECIPE, REPORT
from flowzoo.models.serialization import parse_metadata
from flowzoo.training.progress import TrainingProgress
from flowzoo.utils.errors import FlowzooError


def read_reported_recipe(directory: Path) -> Recipe | None:
    """Return the recipe in the run's report, or None if there is no readable report."""
    with suppress(OSError, ValueError, FlowzooError):
        if blocks := re.findall("<pre>(description:.*?)</pre>", (directory / REPORT).read_text("utf-8"), re.DOTALL):
            return parse_recipe(parse_yaml(html.unescape(blocks[-1]), REPORT))
    return None


def infer_peak_lr(train: Train, progress: TrainingProgress, last_lr: float) -> float:
    """Divide the last step's learning rate by the schedule. Return `train.lr` if it agrees or cannot be checked."""
    previous = replace(progress, step=progress.step - 1, seconds=progress.seconds_before)
    # During the warmup, the schedule of a time or plateau budget depends on values that the checkpoint lacks.
    if (progress.minutes or train.has_plateau_budget) and previous.step - progress.warm_from[0] < train.warmup:
        return train.lr
    factor = previous.compute_lr_factor(train.warmup, train.decay)
    return train.lr if not factor or math.isclose(factor * train.lr, last_lr) else float(f"{last_lr / factor:.9g}")


def recover_recipe(directory: Path, checkpoint: Mapping[str, Any]) -> Recipe:
    """Return the report's recipe, or else recipe.yaml corrected by what the model and the optimizer record."""
    metadata = parse_metadata(checkpoint["flowzoo"]["model"])
    progress = TrainingProgress(**checkpoint["flowzoo"]["clock"])
    if not (recipe := read_reported_recipe(directory)):
        recipe = load_recipe(directory / RECIPE)
        train, group = recipe.train, checkpoint["optimizer_states"][0]["param_groups"][0]
        train.batch_size = metadata.batch_size or train.batch_size
        for name, value in metadata.network.items():
            if getattr(recipe.network, name, None) is not None:  # None is inferred from the data.
                setattr(recipe.network, name, value)
        if recipe.method.name == "flow-matching":  # Other methods may use other schedules and optimizers.
            train.lr = infer_peak_lr(train, progress, group["lr"])
            train.betas, train.weight_decay = tuple(group["betas"]), group["weight_decay"]
    if not recipe.train.has_plateau_budget:
        recipe.train.steps, recipe.train.minutes = progress.steps, progress.minutes
    return recipe
