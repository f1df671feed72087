"""`flowzoo.train`: trains a single run, or the runs of a sweep."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from flowzoo.config.trees import Tree, apply_overrides, merge_trees, nest_keys
from flowzoo.runs.train import RecipeSource, require_budget, train_run
from flowzoo.tools.sweep import expand_sweep, run_sweep
from flowzoo.utils.logs import logger
from flowzoo.utils.memory import TRAINING_REMEDY, translate_memory_errors
from flowzoo.utils.progress import ProgressTask


@ProgressTask("Preparing")
@translate_memory_errors("training", TRAINING_REMEDY)
def train(
    recipe: str | Path,
    overrides: Mapping[str, Any] | None = None,
    *,
    data: Any = None,
    out: str | Path | None = None,
    **sections: Any,
) -> Path:
    """Train a recipe, or resume its run in `out`.

    Args:
        recipe: A shipped recipe's name, or a YAML file.
        overrides: Dotted or nested recipe keys, as in `{"train.steps": 500}`.
        data: A path, a DataFrame, an array of shape (N, ...), a tuple of arrays, a Dataset, or a dict of `data` keys.
        out: The run directory. By default a new numbered directory under `runs/`.
        **sections: More overrides, as in `teacher=run` or `train={"steps": 500}`.

    Returns:
        The run directory. For a sweep, the directory that contains its runs.
    """
    source = build_recipe_source(recipe, merge_trees(nest_keys(overrides or {}), nest_keys(sections)), data)
    directory, base_recipe = Path(out).expanduser() if out else None, source.load_recipe()
    logger.info(f"Preparing {recipe}.")
    if not base_recipe.sweep:
        require_budget(base_recipe)
        return train_run(source, directory)
    sources = {
        name: replace(source, overrides=apply_overrides(source.overrides, nest_keys(values)) | {"sweep": None})
        for name, values in expand_sweep(base_recipe.sweep).items()
    }
    recipes = {name: require_budget(run_source.load_recipe()) for name, run_source in sources.items()}
    return run_sweep(
        recipes, directory, Path(recipe).stem, lambda _, path: train_run(sources[path.name], path, in_sweep=True)
    )


def build_recipe_source(recipe: str | Path, overrides: Tree, data: Any) -> RecipeSource:
    """Convert the `data` argument of `train` to overrides. Arrays and Datasets are written to the data directory."""
    if data is None:
        return RecipeSource(recipe, overrides)
    if isinstance(data, Mapping):
        return RecipeSource(recipe, merge_trees(overrides, nest_keys({"data": data})))
    from flowzoo.modalities.in_memory import locate_training_data

    frame, path = locate_training_data(data)
    return RecipeSource(recipe, merge_trees(overrides, {"data": {"path": path}}), frame)
