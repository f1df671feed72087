"""A method's part of a Lightning checkpoint: its constructor arguments, progress, history and EMA model."""

import inspect
from collections.abc import Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from lightning.pytorch.utilities.parsing import collect_init_args
from torch.utils._pytree import tree_leaves, tree_map_only

from flowzoo.codecs.space import Space
from flowzoo.config.schema import Train
from flowzoo.models.checkpoint import RUN_STATE_KEY
from flowzoo.models.serialization import FORMAT_VERSION, build_model, get_model_state, require_format
from flowzoo.nets.lora import has_lora
from flowzoo.training.checkpoints import get_omitted_keys
from flowzoo.training.progress import TrainingProgress
from flowzoo.utils.errors import FlowzooError

if TYPE_CHECKING:
    from flowzoo.methods.base import Method

PLAIN_TYPES = (type(None), bool, int, float, str)


def write_method_state(method: "Method", checkpoint: dict[str, Any]) -> None:
    """Add the state of `method` to `checkpoint`, and remove the weights that are stored elsewhere."""
    for key in get_omitted_keys(method.generator, method.ema):
        del checkpoint["state_dict"][key]
    rename_keys(checkpoint["state_dict"], method.checkpoint_keys)
    # A subclass's call of `save_hyperparameters` may have added objects.
    checkpoint["hyper_parameters"] = select_plain_arguments(method.hparams)
    checkpoint["flowzoo"] = {
        "format": FORMAT_VERSION,
        "clock": asdict(method.progress),
        "history": method.history,
        "model": get_model_state(method.sampler()),
        "unsaved_arguments": method.unsaved_arguments,
    }


def restore_method_state(method: "Method", checkpoint: dict[str, Any]) -> None:
    """Restore the state of `method`, and complete `checkpoint` so that Lightning can load its weights and loops."""
    state, state_dict = checkpoint["flowzoo"], checkpoint["state_dict"]
    model = state["model"]
    if (stored_kind := model["generator"]["kind"]) != method.generator.kind:
        raise FlowzooError(
            f"The checkpoint holds a {stored_kind!r} generator, but {type(method).__name__} trains a "
            f"{method.generator.kind!r} generator."
        )
    for name, value in method.generator.get_config().items():
        if name in ("path", "prediction") and (stored_value := model["generator"].get(name, value)) != value:
            raise FlowzooError(f"The checkpoint was trained with `{name}`={stored_value!r}, got {value!r}.")
    method.progress, method.history = TrainingProgress(**state["clock"]), state["history"]
    method.batch_size = model.get("batch_size", method.batch_size)
    if init := model.get("init"):  # The init model may have been trained further since the run started.
        method.metadata.init = init
    rename_keys(state_dict, {stored_key: key for key, stored_key in method.checkpoint_keys.items()})
    if has_lora(method.ema):  # The stored model has its adapters merged.
        initial_weights = method.state_dict()
        state_dict.update({key: initial_weights[key] for key in get_omitted_keys(method.generator, method.ema)})
    else:  # A frozen weight equals its EMA.
        for name, weight in model["weights"].items():
            state_dict[f"ema.{name}"] = weight
            state_dict.setdefault(f"generator.{name}", weight)
    synchronize_step_counters(checkpoint)


def save_constructor_arguments(method: "Method") -> list[str]:
    """Save the plain arguments of the running outermost constructor as hyperparameters. Return the others' names."""
    arguments = collect_init_args(cast(Any, inspect.currentframe()), [], classes=(type(method),))[-1]
    arguments |= {"train": method.settings} if "train" in arguments else {}
    plain_arguments = select_plain_arguments(arguments)
    unsaved_names = [name for name in arguments if name not in plain_arguments]
    method.save_hyperparameters(plain_arguments, ignore=unsaved_names)
    return unsaved_names


def select_plain_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments that `torch.load(weights_only=True)` can read, with a `Train` as a dict."""
    converted = tree_map_only(np.generic, np.generic.item, dict(arguments))
    converted = tree_map_only(Train, lambda train: train.model_dump(mode="json"), converted)
    return {
        name: value
        for name, value in converted.items()
        if all(type(leaf) in PLAIN_TYPES for leaf in tree_leaves(value))
    }


def restore_arguments(method_class: type, checkpoint: Mapping[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Return the constructor arguments of the method that wrote `checkpoint`, updated with `overrides`."""
    require_format(checkpoint.get("flowzoo", {}).get("format"), "The checkpoint")
    state, parameters = checkpoint["flowzoo"], inspect.signature(method_class).parameters
    model = state["model"]
    # A checkpoint without hyperparameters has the generator's options, and the recipe if a run wrote it.
    recipe = checkpoint.get(RUN_STATE_KEY, {}).get("recipe", {})
    implied = model["generator"] | recipe.get("method", {}) | {k: recipe[k] for k in ("train", "seed") if k in recipe}
    arguments = {name: value for name, value in implied.items() if name in parameters and name != "name"}
    arguments |= checkpoint.get("hyper_parameters", {}) | overrides
    if isinstance(arguments.get("train"), dict):
        arguments["train"] = Train(**arguments["train"])
    unsaved = state.get("unsaved_arguments", [name for name in ("net", "teacher", "space") if name in parameters])
    for name in unsaved:
        if name in overrides:
            continue
        if name == "space":
            arguments[name] = Space.from_state(model["space"])
        elif name == "net" and model.get("network"):
            arguments[name] = build_model(model, "The checkpoint").generator.net.requires_grad_(True).train()
        else:
            raise FlowzooError(f"Checkpoints do not store the object `{name}`. Pass `{name}=` to load_from_checkpoint.")
    return arguments


def synchronize_step_counters(checkpoint: dict[str, Any]) -> None:
    """Write `global_step` to both of Lightning's counters, so that either optimization mode resumes the checkpoint."""
    if fit_loop := checkpoint.get("loops", {}).get("fit_loop"):
        automatic_progress = fit_loop["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"]
        for progress in (automatic_progress, fit_loop["epoch_loop.manual_optimization.optim_step_progress"]):
            progress["total"] = dict.fromkeys(("ready", "completed"), checkpoint["global_step"])


def rename_keys(state_dict: dict[str, Any], new_names: Mapping[str, str]) -> None:
    """Rename in place the keys of `state_dict` that `new_names` maps."""
    for old_name, new_name in new_names.items():
        if old_name in state_dict:
            state_dict[new_name] = state_dict.pop(old_name)
