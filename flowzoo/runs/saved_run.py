"""Reads the run state in a checkpoint, and checks that a recipe and its inputs continue that run."""

import copy
from collections.abc import Container, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flowzoo.config.keys import get_value, list_input_keys, replace_values
from flowzoo.config.schema import Recipe
from flowzoo.config.trees import flatten_tree
from flowzoo.data.in_memory import locate_persisted_data
from flowzoo.modalities.lookup import find_modality
from flowzoo.models.checkpoint import RUN_STATE_KEY, read_checkpoint
from flowzoo.models.metadata import ModelMetadata
from flowzoo.models.run_layout import RECIPE
from flowzoo.models.serialization import parse_metadata
from flowzoo.runs.recipe_recovery import recover_recipe
from flowzoo.runs.resolve import resolve_component
from flowzoo.runs.run_directory import find_resume_checkpoint
from flowzoo.training.progress import TrainingProgress
from flowzoo.utils.errors import FlowzooError
from flowzoo.utils.files import hash_values
from flowzoo.utils.outputs import get_file_status
from flowzoo.utils.pretrained import HUB_PREFIX, parse_hub_name
from flowzoo.utils.registry import networks, training_methods

BUDGET_KEYS = ("train.steps", "train.minutes")
MUTABLE_KEYS = {
    *("description", *BUDGET_KEYS, "train.plateau", "train.micro_batch", "train.compile", "train.cuda_graph"),
    *("trainer.devices", "trainer.num_nodes", "trainer.strategy", "trainer.accelerator"),
}
# For each recipe key that can name a Hub repository, the key in a model's state that has its commit.
PINNED_KEYS = {
    "teacher": "teacher",
    "init": "init.model",
    "data.vae": "space.codec.vae",
    "data.text_encoder": "space.text.source",
}


def fingerprint_encoders(space: Mapping[str, Any]) -> dict[str, str]:
    """Hash the frozen networks in the state of a Space: a directory by its weights, a Hub repository by its commit."""
    fingerprints = {}
    if text := space.get("text"):
        fingerprints["text encoder"] = hash_values(text["weights"] or text["source"], text["width"], text["tokens"])
    if "vae" in (codec := space["codec"]):
        fingerprints["VAE"] = hash_values(codec["weights"] or codec["vae"], codec["images"], codec["shape"])
    return fingerprints


@dataclass(frozen=True)
class SavedRun:
    """The state of a run at its latest valid checkpoint.

    Attributes:
        directory: The run directory.
        checkpoint: The path of the checkpoint.
        recipe: The resolved recipe that the checkpoint was trained with.
        model: The state of the latest model, without its weights.
        progress: The step, the elapsed time and the budget.
        input_fingerprints: Hashes of the data and of the frozen networks.
        moved_paths: The new location of each input that moved together with the run.
        inherits_options: Whether a plugin subclass keeps the options of the entry that it replaces. False for a run
            that version 0.1.0 started, whose command must resolve to the same recipe as it did then.
    """

    directory: Path
    checkpoint: Path
    recipe: Recipe
    model: dict[str, Any]
    progress: TrainingProgress
    input_fingerprints: dict[str, str]
    moved_paths: dict[str, str]
    inherits_options: bool

    @property
    def metadata(self) -> ModelMetadata:
        """The metadata of the latest model."""
        return parse_metadata(self.model)

    def get_pinned_names(self) -> dict[str, str]:
        """Return `hf:OWNER/NAME@COMMIT` for each key of the saved recipe that names a Hub repository."""
        model = dict(flatten_tree(self.model))
        keys = [key for key in PINNED_KEYS if str(get_value(self.recipe, key)).startswith(HUB_PREFIX)]
        return {key: model[PINNED_KEYS[key]] for key in keys if model.get(PINNED_KEYS[key])}

    def locate_inputs(self, recipe: Recipe, explicit_keys: Container[str]) -> Recipe:
        """Return `recipe` with the new paths of moved inputs, and the Hub commits that the run started with.

        A path in one of `explicit_keys` was set by the user, and is kept if it exists.
        """
        updates = {}
        for key in list_input_keys():
            path = get_value(recipe, key)
            if path in self.moved_paths and not (key in explicit_keys and get_file_status(path)):
                updates[key] = self.moved_paths[path]
        for key, pinned_name in self.get_pinned_names().items():
            if get_value(recipe, key) in (get_value(self.recipe, key), HUB_PREFIX + parse_hub_name(pinned_name)[0]):
                updates[key] = pinned_name
        return replace_values(recipe, updates)

    def unpin_hub_names(self, recipe: Recipe) -> Recipe:
        """Undo the pinning of `locate_inputs`, so that every checkpoint has the names of the original command."""
        keys = [key for key, pinned_name in self.get_pinned_names().items() if get_value(recipe, key) == pinned_name]
        return replace_values(recipe, {key: get_value(self.recipe, key) for key in keys})

    def require_same_inputs(self, fingerprints: Mapping[str, str]) -> None:
        """Raise if `fingerprints` differ from those in the checkpoint."""
        for name, expected in self.input_fingerprints.items():
            if expected and fingerprints.get(name) != expected:  # An unused input has no fingerprint.
                raise FlowzooError(
                    f"The {name} has changed since the run in {self.directory} started. Choose another `out`."
                )

    def require_same_recipe(self, recipe: Recipe, init_digest: str | None) -> None:
        """Raise for any changed key, except a larger budget, other devices and other paths to the same content."""
        old, new = (dict(flatten_tree(version.model_dump(mode="json"))) for version in (self.recipe, recipe))
        if new["data.path"]:  # An unset data.name is inferred from the path.
            path = locate_persisted_data(Path(new["data.path"]))
            for values in (old, new):
                values["data.name"] = values["data.name"] or find_modality(path).dataset_name
        # `require_same_inputs` compares the content of all paths except `init` and `eval.scorer`.
        relocatable = {key for key in list_input_keys() if all(isinstance(v.get(key), str) for v in (old, new))}
        if init_digest != self.metadata.init.get("weights"):
            relocatable.discard("init")
        if "eval.scorer" in relocatable and (
            old["eval.scorer"].startswith(HUB_PREFIX) or Path(old["eval.scorer"]).exists()
        ):
            relocatable.discard("eval.scorer")
        changed = [key for key in old | new if old.get(key) != new.get(key) and key not in MUTABLE_KEYS | relocatable]
        changed += [key for key in BUDGET_KEYS if old[key] and new[key] and new[key] < old[key]]
        if changed:
            lines = "".join(f"\n  {key}: was {old.get(key)}, now {new.get(key)}" for key in changed)
            raise FlowzooError(
                f"The run in {self.directory} has different settings:{lines}\n"
                "Only a larger budget or other devices can continue a run. Undo the change, or choose another `out`."
            )


def read_saved_run(directory: Path) -> SavedRun | None:
    """Read the latest valid checkpoint in `directory`. Return None if a new run can start there."""
    if not (path := find_resume_checkpoint(directory)):
        return None
    checkpoint = read_checkpoint(path)
    run_state, fingerprints = checkpoint.get(RUN_STATE_KEY, {}), checkpoint.get("callbacks", {}).get("RunWriter")
    if fingerprints is None or not (run_state or (directory / RECIPE).is_file()):
        raise FlowzooError(f"{directory} is not empty, and {path} has no recipe to resume with. Choose another `out`.")
    # A copy, so that the checkpoint file does not stay memory-mapped during the run.
    model = copy.deepcopy({key: value for key, value in checkpoint["flowzoo"]["model"].items() if key != "weights"})
    recipe = Recipe.model_validate(run_state["recipe"]) if run_state else recover_recipe(directory, checkpoint)
    # Options that were added after the checkpoint was written take their defaults.
    recipe.method = resolve_component(recipe.method, training_methods, "method")
    recipe.network = resolve_component(recipe.network, networks, "network") if recipe.network else None
    fingerprints = fingerprints | fingerprint_encoders(model["space"])  # Older checkpoints hashed their paths too.
    progress = TrainingProgress(**checkpoint["flowzoo"]["clock"])
    moved_paths, inherits_options = run_state.get("moved_paths", {}), run_state.get("inherits_options", False)
    return SavedRun(directory, path, recipe, model, progress, fingerprints, moved_paths, inherits_options)
