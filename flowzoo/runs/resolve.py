"""Completes a recipe with the defaults of its registry entries and the settings of its teacher or init model."""

from dataclasses import dataclass

from flowzoo.config.automatic import FALLBACK_VALUES
from flowzoo.config.keys import fill_automatic_keys, get_value
from flowzoo.config.schema import ComponentConfig, EvalConfig, Recipe, Train
from flowzoo.data.base import ExampleData
from flowzoo.generators.velocity_field import VelocityField
from flowzoo.methods.flow_matching import FlowMatching
from flowzoo.modalities.inheritance import inherit_data
from flowzoo.models.sampling.sampler import Sampler
from flowzoo.nets.target_device import set_target_device
from flowzoo.runs.launcher import count_gpus
from flowzoo.utils import registry
from flowzoo.utils.compute_budget import estimate_compute_budget
from flowzoo.utils.logs import logger
from flowzoo.zoo.resolve import load

TEACHER_TIME_FACTOR = 1.9  # Including its setup, the student's run then takes twice the teacher's time.
MIN_STUDENT_MINUTES = 2.0


@dataclass(frozen=True)
class ParentModels:
    """The models that a recipe names in `teacher` and `init`."""

    teacher: Sampler | None = None
    init: Sampler | None = None

    @property
    def primary(self) -> Sampler | None:
        """The model whose data and evaluation settings the run inherits."""
        return self.teacher or self.init


def load_parent_models(recipe: Recipe) -> ParentModels:
    """Load the recipe's teacher and init model onto the CPU."""
    with set_target_device(recipe.trainer.get("accelerator", "auto")):
        return ParentModels(*(load(name, device="cpu") if name else None for name in (recipe.teacher, recipe.init)))


def resolve_recipe(recipe: Recipe, parents: ParentModels, inherit_options: bool = True) -> Recipe:
    """Return a copy of `recipe` with every method and network option, and everything that `parents` supply.

    With `inherit_options`, a subclass of flow matching also takes its path and prediction from the init model.
    """
    recipe = recipe.model_copy(deep=True)
    if parents.init and (inherit_options or recipe.method.name in registry.training_methods.built_in):
        recipe.method = inherit_flow_options(recipe.method, parents.init)
    recipe.method = resolve_component(recipe.method, registry.training_methods, "method")
    if recipe.network and parents.init and not parents.teacher:
        if not recipe.network.model_dump().items() <= parents.init.metadata.network.items():
            logger.info("The network comes from the init model, so the recipe's network section is ignored.")
        recipe.network = None
    elif recipe.network:
        recipe.network = resolve_component(recipe.network, registry.networks, "network")
    if parents.teacher:
        recipe.train = inherit_budget(recipe.train, parents.teacher)
    if parents.primary:
        recipe.data = inherit_data(recipe.data, parents.primary, is_teacher=parents.teacher is not None)
        recipe.eval = inherit_features(recipe.eval, parents.primary) if recipe.eval else None
    return recipe


def choose_automatic_values(recipe: Recipe, datamodule: ExampleData | None, parents: ParentModels) -> Recipe:
    """Return `recipe` with its `auto` keys sized for the devices, the data and the budget. A student's stay unset."""
    if not (datamodule and recipe.automatic_keys):
        return fill_automatic_keys(recipe, {})
    network_name = parents.init.metadata.network.get("name") if parents.init else get_value(recipe, "network.name")
    budget = estimate_compute_budget(recipe.train.steps, recipe.train.minutes, count_gpus(recipe.trainer))
    return fill_automatic_keys(recipe, FALLBACK_VALUES | datamodule.choose_defaults(recipe, network_name, budget))


def resolve_component(config: ComponentConfig, entries: registry.Registry, key: str) -> ComponentConfig:
    """Validate the options of the section `key` against its entry's signature, and add their defaults."""
    return ComponentConfig(name=config.name, **entries.validate_options(config.name, config.options, key))


def inherit_flow_options(config: ComponentConfig, init_model: Sampler) -> ComponentConfig:
    """Default the path and the prediction of flow matching, or of a subclass of it, to the init model's."""
    methods = registry.training_methods
    if init_model.generator.kind != VelocityField.kind or FlowMatching not in getattr(
        methods.get(config.name), "__mro__", ()
    ):
        return config
    parameters = methods.get_parameters(config.name)
    inherited = {
        name: value for name, value in init_model.generator.get_architecture_config().items() if name in parameters
    }
    return ComponentConfig(**inherited | config.model_dump())


def inherit_budget(train: Train, teacher: Sampler) -> Train:
    """Derive a student's unset budget and batch size from its teacher's."""
    updates: dict[str, float] = {}
    if not (train.steps or train.minutes):
        updates["minutes"] = max(TEACHER_TIME_FACTOR * teacher.metadata.minutes, MIN_STUDENT_MINUTES)
    if "batch_size" not in train.model_fields_set:
        updates["batch_size"] = teacher.metadata.batch_size or train.batch_size
    return train.model_copy(update=updates)


def inherit_features(config: EvalConfig, parent: Sampler) -> EvalConfig:
    """Default the feature extractor to the one that evaluated `parent`, so that their metrics are comparable."""
    if config.features is not None or not (features := parent.metadata.features):
        return config
    return config.model_copy(update={"features": features["name"], "weights": config.weights or features["weights"]})
