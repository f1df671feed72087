"""Checks that the sections of a recipe are consistent with each other and with its parent models."""

from typing import cast

from flowzoo.config.schema import Recipe
from flowzoo.methods.base import Method
from flowzoo.methods.compatibility import require_supported_modality
from flowzoo.modalities.lookup import get_modality
from flowzoo.runs.resolve import ParentModels
from flowzoo.utils import registry
from flowzoo.utils.errors import FlowzooError


def get_method_class(recipe: Recipe) -> type[Method]:
    """Return the class that `method.name` selects."""
    return cast(type[Method], registry.training_methods.get(recipe.method.name))


def validate_recipe(recipe: Recipe, parents: ParentModels) -> None:
    """Raise a FlowzooError if the resolved `recipe` cannot be trained. No data is read."""
    method_class, method_name = get_method_class(recipe), recipe.method.name
    if method_class.requires_teacher and not recipe.teacher:
        raise FlowzooError(f"The method '{method_name}' needs teacher=MODEL.")
    if recipe.teacher and not method_class.requires_teacher:
        raise FlowzooError(f"The method '{method_name}' takes no teacher; the 'distill' recipe does.")
    if recipe.teacher and recipe.network:
        raise FlowzooError(
            f"The network comes from the teacher, got network.name={recipe.network.name}. Remove the network section."
        )
    if (recipe.train.layers or recipe.train.lora) and (recipe.teacher or not recipe.init):
        raise FlowzooError(
            "train.layers and train.lora are for fine-tuning: they need init=MODEL, and no teacher. "
            f"Got train.layers={recipe.train.layers} and train.lora={recipe.train.lora}."
        )
    if recipe.data.values and recipe.data.drop_worst is None:
        raise FlowzooError(f"data.values={recipe.data.values} needs data.drop_worst, the fraction to drop.")
    if parents.init:
        get_modality(parents.init.space).validate_init_model(parents.init, method_class)
    if parents.primary:
        require_supported_modality(method_class, parents.primary.space)
