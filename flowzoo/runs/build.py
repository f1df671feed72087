"""Builds the DataModule, the LightningModule and the evaluation callback of a recipe."""

from dataclasses import dataclass
from typing import Any

import torch

from flowzoo.callbacks.evaluation import EvaluationCallback
from flowzoo.callbacks.factory import build_evaluation_callback
from flowzoo.config.keys import fill_automatic_keys, get_value
from flowzoo.config.schema import DataConfig, Recipe, Train
from flowzoo.data.base import ExampleData, StepData
from flowzoo.data.splits import DATA_VERSION
from flowzoo.evaluation.features.independence import is_trained_against
from flowzoo.methods.base import Method
from flowzoo.methods.compatibility import require_supported_modality, validate_augmentation
from flowzoo.modalities.factory import build_datamodule
from flowzoo.models.metadata import ModelMetadata
from flowzoo.models.sampling.sampler import Sampler, get_default_device
from flowzoo.models.serialization import build_network
from flowzoo.nets.target_device import set_target_device
from flowzoo.nets.weights import hash_weights
from flowzoo.runs.finetune import build_initializer
from flowzoo.runs.resolve import ParentModels, choose_automatic_values, load_parent_models, resolve_recipe
from flowzoo.runs.saved_run import SavedRun, fingerprint_encoders
from flowzoo.runs.validate import get_method_class, validate_recipe
from flowzoo.runs.valuation import drop_lowest_valued
from flowzoo.training.rng import derive_seed
from flowzoo.utils import registry
from flowzoo.utils.errors import FlowzooError
from flowzoo.utils.files import hash_values
from flowzoo.utils.logs import logger
from flowzoo.utils.memory import TRAINING_COPIES, limit_network_size


@dataclass(frozen=True)
class TrainingRun:
    """The components of a run that is ready for `Trainer.fit`.

    Attributes:
        recipe: The resolved recipe.
        method: The LightningModule.
        train_datamodule: The Trainer's DataModule. Its batches are empty if the method needs no data.
        datamodule: The examples for training or evaluation, if any.
        evaluation_callback: The callback that evaluates and selects the model, if any.
        input_fingerprints: Hashes of the inputs that must be unchanged when the run resumes.
        inherits_options: See `SavedRun.inherits_options`.
    """

    recipe: Recipe
    method: Method
    train_datamodule: StepData
    datamodule: ExampleData | None
    evaluation_callback: EvaluationCallback | None
    input_fingerprints: dict[str, str]
    inherits_options: bool


def build_training_run(recipe: Recipe, saved_run: SavedRun | None = None) -> TrainingRun:
    """Resolve and validate `recipe` and build its components, so that any error is raised before the first step.

    Args:
        recipe: A recipe from `load_recipe`. It is not modified.
        saved_run: The run to resume, if any.
    """
    if saved_run:
        recipe = fill_automatic_keys(recipe, {key: get_value(saved_run.recipe, key) for key in recipe.automatic_keys})
    has_explicit_data, requested_eval = bool(recipe.data.name or recipe.data.path), recipe.eval
    parents = load_parent_models(recipe)
    inherits_options = saved_run.inherits_options if saved_run else True
    recipe = resolve_recipe(recipe, parents, inherits_options)
    validate_recipe(recipe, parents)

    data_version = get_data_version(parents.teacher, saved_run)
    datamodule = None if parents.teacher else build_datamodule(recipe.data)
    if datamodule:
        datamodule.version = data_version
        if saved_run:
            datamodule.restore_space(saved_run.model["space"])
    recipe = choose_automatic_values(recipe, datamodule, parents)
    with torch.random.fork_rng(devices=[]), set_target_device(recipe.trainer.get("accelerator", "auto")):
        torch.default_generator.manual_seed(derive_seed(recipe.seed))
        method, recipe.train = build_method(recipe, datamodule, parents)
    if recipe.train.has_plateau_budget and not method.supports_plateau:
        raise FlowzooError(
            f"train.plateau is for the flow of a table, got the method '{recipe.method.name}' on "
            f"{method.space.modality}s. Set train.steps or train.minutes."
        )
    if parents.teacher and (method.needs_data or has_explicit_data):
        datamodule = build_teacher_datamodule(recipe.data, parents.teacher, data_version)
    elif parents.teacher and recipe.eval:
        try:
            datamodule = build_teacher_datamodule(recipe.data, parents.teacher, data_version)
        except FlowzooError as error:
            raise FlowzooError(
                f"Evaluation needs the teacher's data. {error}\nSet data.path=..., or distill without data: eval=null."
            ) from error
    validate_augmentation(method, datamodule)
    train_datamodule = datamodule if datamodule and method.needs_data else StepData()
    train_datamodule.batch_size, train_datamodule.seed = recipe.train.batch_size, recipe.seed
    record_data_metadata(method, recipe.data, datamodule, data_version)

    if recipe.eval and is_trained_against(recipe.eval.features, [method.metadata]):
        recipe.eval = requested_eval  # The features of a parent are not inherited, and explicit ones are rejected.
    callback = build_evaluation_callback(method, datamodule, recipe.eval)
    method.ema.train()  # `sampler()` sets evaluation mode, about which Lightning would warn.
    validator = callback.validator if callback else None
    extractor = validator.feature_extractor if validator else None
    if recipe.eval and validator and extractor:
        method.metadata.features = {"name": validator.feature_source, "weights": recipe.eval.weights}
    fingerprints = {
        "data": datamodule.compute_fingerprint() if datamodule else "",
        "teacher": hash_weights(parents.teacher.generator.state_dict()) if parents.teacher else "",
        **fingerprint_encoders(method.space.get_state()),
        "feature network": hash_values(extractor.weights_hash) if extractor else "",
    }
    if training_features := method.metadata.training_features:
        fingerprints["network of method.features"] = hash_values(sorted(training_features.values()))
    if recipe.train.layers or recipe.train.lora:  # Checkpoints omit the frozen weights of the init model.
        fingerprints["init model"] = method.metadata.init["weights"]
    recipe = saved_run.unpin_hub_names(recipe) if saved_run else recipe
    return TrainingRun(recipe, method, train_datamodule, datamodule, callback, fingerprints, inherits_options)


def get_data_version(teacher: Sampler | None, saved_run: SavedRun | None) -> int:
    """Return the version of the preprocessing rules. A resumed run keeps its version; a student uses its teacher's."""
    metadata = saved_run.metadata if saved_run else teacher.metadata if teacher else ModelMetadata()
    return metadata.data_version or DATA_VERSION


def build_method(recipe: Recipe, datamodule: ExampleData | None, parents: ParentModels) -> tuple[Method, Train]:
    """Return the LightningModule, and the `train` section with the defaults that depend on the network."""
    if parents.teacher:
        method, train = instantiate_method(recipe, parents.teacher, train=recipe.train), recipe.train
        method.metadata.training_rows = parents.teacher.metadata.training_rows
    else:
        assert datamodule is not None
        method, train = build_method_from_data(recipe, datamodule, parents.init)
    if parents.init:
        build_initializer(parents.init).initialize_method(method, str(recipe.init), load_net=bool(parents.teacher))
    try:
        method.sampling = method.sampler().with_sampling_config(**recipe.sample.model_dump()).sampling
    except FlowzooError as error:
        keys = ", ".join(f"sample.{key}={value}" for key, value in recipe.sample.model_dump(exclude_none=True).items())
        raise FlowzooError(f"{error} The recipe has {keys}; sample.KEY=null removes a key.") from error
    return method, train


def instantiate_method(recipe: Recipe, net_or_teacher: Any, **arguments: Any) -> Method:
    """Call the method's constructor with the recipe's seed and method options."""
    return get_method_class(recipe)(net_or_teacher, seed=recipe.seed, **arguments, **recipe.method.options)


def build_method_from_data(recipe: Recipe, datamodule: ExampleData, init_model: Sampler | None) -> tuple[Method, Train]:
    """Like `build_method`, for a run with no teacher. Adapts `datamodule` to `init_model` and `data.drop_worst`."""
    initializer, train = build_initializer(init_model) if init_model else None, recipe.train
    if initializer:
        initializer.adapt_data(datamodule)
        network = initializer.get_network_config(train)
    elif recipe.network:
        network = recipe.network.model_dump(mode="json")
    else:
        names = ", ".join(registry.networks.list_names())
        raise FlowzooError(f"The recipe needs init=MODEL to fine-tune, or network.name: one of {names}.")
    require_supported_modality(get_method_class(recipe), datamodule.space)
    training_rows = datamodule.train_dataset.key  # Before `drop_worst`, since it identifies the split.
    if recipe.data.drop_worst:
        drop_lowest_valued(datamodule, recipe.data)
    options = {key: value for key, value in network.items() if key != "name"}
    # An init model's weights may be frozen, and then have no gradients or optimizer state.
    host_copy_count = TRAINING_COPIES if get_default_device().type == "cpu" and not initializer else 1
    with limit_network_size("network.width or network.depth", host_copy_count):
        net = build_network(network["name"], options, datamodule.space, get_method_class(recipe).takes_span)
    if initializer:
        train = initializer.initialize_network(net, datamodule.space.labels, train)
    method = instantiate_method(recipe, net, space=datamodule.space, train=train)
    # Sizes inferred from the data are stored too, so that loading does not depend on the inference rules.
    method.metadata.network = network | getattr(net, "sizes", {})
    method.metadata.training_rows = training_rows
    return method, train


def build_teacher_datamodule(config: DataConfig, teacher: Sampler, data_version: int) -> ExampleData:
    """Return the DataModule of `config`, encoded in the teacher's space."""
    datamodule = build_datamodule(config)
    datamodule.version = data_version
    datamodule.apply_space(teacher.space, "the teacher")
    is_teacher_source = all(getattr(config, key) == teacher.metadata.data.get(key) for key in ("path", "holdout"))
    if is_teacher_source and teacher.metadata.training_rows not in (None, datamodule.train_dataset.key):
        logger.info("The data has changed since the teacher was trained, so it may have seen the validation examples.")
    if config.drop_worst:
        drop_lowest_valued(datamodule, config)
    return datamodule


def record_data_metadata(method: Method, config: DataConfig, datamodule: ExampleData | None, version: int) -> None:
    """Store in the model's metadata what is needed to read and split its data again."""
    method.metadata.data = config.model_dump(mode="json", exclude_none=True) | method.space.pretrained_sources
    method.metadata.data_version = version
    if datamodule and datamodule.validation_dataset and isinstance(config.holdout, str):
        method.metadata.validation_rows = datamodule.validation_dataset.key
