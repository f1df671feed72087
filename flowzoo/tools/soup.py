"""`flowzoo soup`."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from flowzoo.evaluation.request import load_without_weights
from flowzoo.models.sampling.sampler import Sampler
from flowzoo.nets.layers import is_running_statistic
from flowzoo.nets.lora import copy_stored_weights
from flowzoo.runs.finetune import hash_model_weights, load_network
from flowzoo.tools import weight_averaging
from flowzoo.tools.model_selector import ModelSelector, can_be_averaged
from flowzoo.tools.sweep_ranking import expand_sweep_directory
from flowzoo.utils.errors import FlowzooError, require_choice
from flowzoo.utils.logs import logger
from flowzoo.utils.memory import translate_memory_errors
from flowzoo.utils.outputs import require_new_path
from flowzoo.utils.progress import ProgressTask, track_progress
from flowzoo.zoo.resolve import load, save

METHODS = ("uniform", "greedy", "learned")


def list_averaged_tensors(module: nn.Module) -> list[Tensor]:
    """Return the stored parameters and running statistics of `module`."""
    state = module.state_dict(keep_vars=True)
    return [tensor for name, tensor in state.items() if isinstance(tensor, nn.Parameter) or is_running_statistic(name)]


def flatten_parameters(module: nn.Module) -> Tensor:
    """Return the averaged tensors of `module` as one vector on the CPU."""
    return parameters_to_vector(tensor.detach().cpu().reshape(-1) for tensor in list_averaged_tensors(module))


def get_compared_properties(model: Sampler) -> dict[str, Any]:
    """Return the properties that all ingredients must have in common, keyed by their name in error messages."""
    return {
        "labels": model.labels,
        "example shape": model.space.example_shape,
        "generator": (model.generator.kind, model.generator.get_architecture_config()),
        "network": {key: value for key, value in model.metadata.network.items() if key != "dropout"},
        "base model": model.metadata.init["weights"],
        "encoding": model.space.fingerprint,
    }


def require_compatible_models(models: Mapping[str, Sampler]) -> None:
    """Raise FlowzooError unless `models` are fine-tuned from one base model and have the same architecture."""
    for name, model in models.items():
        if not model.metadata.init:
            raise FlowzooError(f"{name} was not fine-tuned. Only models with the same init=MODEL can be averaged.")
        if not can_be_averaged(model):
            raise FlowzooError(f"{name} is a pipeline's adapters or a contrastive model. A soup needs full generators.")
    (first_name, expected), *others = ((name, get_compared_properties(model)) for name, model in models.items())
    for name, actual in others:
        for key in expected:
            if actual[key] != expected[key]:
                values = "" if key in ("base model", "encoding") else f": {expected[key]} and {actual[key]}"
                raise FlowzooError(f"{first_name} and {name} differ in their {key}{values}.")


def load_base_vector(model: Sampler) -> Tensor | None:
    """Return the parameters that `model` was initialized with, or None if its base model is missing or changed."""
    try:
        base_model = load(model.metadata.init["model"] or "", device="cpu")
    except FlowzooError:
        return None
    if hash_model_weights(base_model) != model.metadata.init["weights"]:
        return None
    generator = copy_stored_weights(model.generator)
    state = {name: tensor for name, tensor in base_model.generator.state_dict().items() if not name.startswith("net.")}
    generator.load_state_dict(state, strict=False)
    load_network(base_model, generator.net, model.labels)
    return flatten_parameters(generator)


@ProgressTask("Making the soup")
@translate_memory_errors("making the soup", "Reduce `n`, or use `method='uniform'`.")
def soup(
    *models: str | Path, out: str | Path, method: str = "greedy", data: Any = None, n: int | None = None
) -> dict[str, Any]:
    """Average models that were fine-tuned from one base model. The result has the first one's sampling settings.

    Args:
        *models: Run or model directories. A sweep directory expands to its runs.
        out: A new model directory.
        method: "uniform", "greedy" or "learned".
        data: The validation data. Defaults to the models' validation split.
        n: If set, models are scored on this many samples instead of their validation loss.

    Returns:
        A dict with the `criterion`, the soup's `score`, the `ingredients` (dicts of `model`, `score` and the weight
        `share`), the `angles` in degrees between their fine-tuning directions, and a `note` on the protocol.
    """
    names = list(dict.fromkeys(str(run) for model in models for run in expand_sweep_directory(model)))
    out = Path(out).expanduser()
    require_choice("soup", method, METHODS)
    if len(names) < 2:
        raise FlowzooError(f"A soup needs at least two models, or a sweep directory, got {len(names)}.")
    require_new_path(out)
    meta_models = {name: load_without_weights(Path(name)) for name in names}
    require_compatible_models(meta_models)
    selector = ModelSelector(list(meta_models.values()), data, n)
    if method == "learned" and not selector.has_loss:
        raise FlowzooError("`method='learned'` requires flows with a validation loss. Use `method='greedy'`.")
    averaged_model = load(names[0], device="cpu")

    def load_vector(index: int) -> Tensor:
        return flatten_parameters(load(names[index], device="cpu").generator)

    def set_parameters(vector: Tensor) -> Sampler:
        tensors = list_averaged_tensors(averaged_model.generator.to(selector.device))
        vector_to_parameters(vector.to(selector.device), tensors)
        return averaged_model

    def compute_cost(vector: Tensor) -> float:
        return selector(set_parameters(vector))

    def compute_gradient(vector: Tensor, step: int) -> Tensor:
        task.update_progress(step / weight_averaging.LEARNING_STEPS)
        field = set_parameters(vector).generator
        tensors = [tensor.requires_grad_() for tensor in list_averaged_tensors(field)]
        loss = next(selector.compute_losses(field, [step % len(selector.batches)])).mean()
        gradients = torch.autograd.grad(loss, tensors, materialize_grads=True)
        return parameters_to_vector(gradient.reshape(-1) for gradient in gradients).cpu()

    base_vector, count = load_base_vector(averaged_model), len(names)
    costs = [
        compute_cost(load_vector(index)) for index in track_progress(range(count), count, "Scoring the ingredients")
    ]
    if method == "greedy":
        weights = weight_averaging.select_greedy_weights(load_vector, costs, compute_cost)
    elif method == "learned":
        with ProgressTask("Learning the weights") as task:
            weights = weight_averaging.optimize_weights(load_vector, count, compute_gradient)
    else:
        weights = [1 / count] * count
    score = compute_cost(weight_averaging.average_vectors(load_vector, weights))
    selector.log_memorization_warning(averaged_model)
    metadata = replace(
        averaged_model.metadata,
        step=0,
        real_scores={},
        scores={selector.criterion: score},
        protocol=selector.protocol if "k" in selector.protocol else {},
        soup={"method": method, "shares": weights, "models": [Path(name).name for name in names]},
    )
    metadata.inherit_training_features(*(model.metadata for model in meta_models.values()))
    require_new_path(out)
    save(replace(averaged_model, metadata=metadata), out)
    if base_vector is None:
        logger.info("The base model is missing or has changed, so no angles are computed.")
    return {
        "criterion": selector.title,
        "score": score,
        "ingredients": [
            {"model": name, "score": cost, "share": weight}
            for name, cost, weight in zip(names, costs, weights, strict=True)
        ],
        "angles": None if base_vector is None else weight_averaging.compute_angles(load_vector, count, base_vector),
        "note": selector.describe_criterion(),
    }
