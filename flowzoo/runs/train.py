"""Trains one run of a recipe. This module imports torch only after the recipe has been validated."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flowzoo.config.fields import StringFormat
from flowzoo.config.keys import get_value, list_input_keys, list_string_keys, replace_values
from flowzoo.config.loading import load_recipe
from flowzoo.config.schema import Recipe
from flowzoo.config.trees import Tree, flatten_tree
from flowzoo.models.run_layout import RECIPE
from flowzoo.utils.errors import FlowzooError
from flowzoo.utils.imports import suspend_garbage_collection
from flowzoo.zoo.catalog import is_model_name

if TYPE_CHECKING:
    from flowzoo.runs.saved_run import SavedRun

# By the generator kind of the parent model, the shipped recipes that are replaced by another.
RECIPE_SUBSTITUTIONS = {
    "token-flow": {"distill": "distill-table", "finetune": "finetune-table"},
    "it-gan": {"distill": "distill-table", "finetune": "itgan"},
    "token-chain": {"distill": "distill-table"},
}


@dataclass(frozen=True)
class RecipeSource:
    """The inputs from which a run's recipe is loaded.

    Attributes:
        name: A shipped recipe's name, or a YAML file.
        overrides: Nested keys that replace the recipe's.
        frame: A DataFrame to train on. It is written to disk once the recipe determines its PII columns.
    """

    name: str | Path
    overrides: Tree
    frame: Any = None

    def load_recipe(self, substitutions: Mapping[str, str] | None = None, inherit_options: bool = True) -> Recipe:
        """Return the recipe with absolute paths, so that the run and its model work from any directory."""
        recipe = load_recipe(self.name, self.overrides, substitutions, inherit_options)
        model_keys = list_string_keys(StringFormat.MODEL)
        paths = {
            key: str(Path(value).expanduser().resolve())
            for key in list_input_keys()
            if isinstance(value := get_value(recipe, key), str) and not (key in model_keys and is_model_name(value))
        }
        return replace_values(recipe, paths)


def require_budget(recipe: Recipe) -> Recipe:
    """Return `recipe`, or raise if it neither sets a budget nor inherits one."""
    if not (recipe.train.steps or recipe.train.minutes or recipe.train.plateau or recipe.teacher):
        raise FlowzooError("The recipe needs a budget: train.steps or train.minutes.")
    return recipe


def load_run_recipe(source: RecipeSource, saved_run: "SavedRun | None") -> Recipe:
    """Load the variant of the recipe that suits its parent model, with the input paths of `saved_run`."""
    from flowzoo.zoo.reading import read_generator_kind

    is_stored = saved_run and Path(source.name).expanduser().resolve() == (saved_run.directory / RECIPE).resolve()
    explicit_keys = dict(flatten_tree(source.overrides)) if is_stored else list_input_keys()

    def load_variant(substitutions: Mapping[str, str] | None) -> Recipe:
        recipe = source.load_recipe(substitutions, saved_run.inherits_options if saved_run else True)
        return saved_run.locate_inputs(recipe, explicit_keys) if saved_run else recipe

    recipe = load_variant(None)
    parent_name = recipe.teacher or recipe.init
    substitutions = RECIPE_SUBSTITUTIONS.get(read_generator_kind(parent_name)) if parent_name else None
    return load_variant(substitutions) if substitutions else recipe


def persist_frame(frame: Any, recipe: Recipe) -> Recipe:
    """Write `frame` to the data directory without its PII values, and return `recipe` with that `data.path`."""
    from flowzoo.modalities.table.persistence import persist_redacted_frame
    from flowzoo.zoo.resolve import load

    parent_name = recipe.teacher or recipe.init
    parent_space = load(parent_name, device="cpu").space if parent_name else None
    return replace_values(recipe, {"data.path": str(persist_redacted_frame(frame, recipe.data, parent_space))})


def train_run(source: RecipeSource, directory: Path | None, in_sweep: bool = False) -> Path:
    """Start or resume the run in `directory`, by default a new one under `runs/`, and return its directory."""
    with suspend_garbage_collection():
        from flowzoo.runs.build import build_training_run
        from flowzoo.runs.fit import fit_run
        from flowzoo.runs.saved_run import read_saved_run

    saved_run = read_saved_run(directory) if directory else None
    recipe = load_run_recipe(source, saved_run)
    if source.frame is not None:
        recipe = persist_frame(source.frame, recipe)
    return fit_run(build_training_run(recipe, saved_run), directory, Path(source.name).stem, saved_run, in_sweep)
