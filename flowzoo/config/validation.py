"""Converts nested mappings to typed sections, with error messages that name the invalid key."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import ValidationError

from flowzoo.config.automatic import split_automatic_keys
from flowzoo.config.keys import list_data_config_classes, list_keys
from flowzoo.config.scalars import normalize_values
from flowzoo.config.schema import ConfigSection, DataConfig, Recipe
from flowzoo.config.trees import Tree
from flowzoo.utils import registry
from flowzoo.utils.errors import FlowzooError, format_suggestion

SectionT = TypeVar("SectionT", bound=ConfigSection)


def format_unknown_key(key: str, value: Any) -> str:
    """Return the error message for `key`, extended to the first leaf of `value`, with the nearest valid key."""
    while isinstance(value, dict) and value:
        child_key, value = next(iter(value.items()))
        key = f"{key}.{child_key}"
    valid_keys = ["base", *list_keys()]
    same_leaf_keys = [valid_key for valid_key in valid_keys if valid_key.split(".")[-1] == key.split(".")[-1]]
    hint = f"Did you mean '{same_leaf_keys[0]}'?" if same_leaf_keys else format_suggestion(key, valid_keys)
    return f"Unknown key '{key}'. {hint}"


def parse_section(schema: type[SectionT], values: Mapping[str, Any], *parent_keys: str) -> SectionT:
    """Validate `values`, the section at `parent_keys`. The error has one line for each invalid key."""
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        messages: dict[str, str] = {}
        for details in error.errors():
            location = (*parent_keys, *details["loc"])
            key = ".".join(map(str, location[: 3 if location[:2] == ("data", "columns") else 2]))
            if details["type"] == "extra_forbidden":
                messages[key] = format_unknown_key(key, details["input"])
            elif details["type"] == "missing":
                messages[key] = f"The recipe needs {key}."
            elif details["type"] == "model_type":
                messages[key] = f"{key} is a section, got {details['input']!r}. Set its keys, as in {key}.KEY=VALUE."
            else:
                messages.setdefault(key, f"{key}: {details['msg']}, got {details['input']!r}.")
        raise FlowzooError("\n".join(messages.values())) from None


def parse_data_config(config: DataConfig, schema: type[DataConfig], dataset_name: str) -> DataConfig:
    """Convert `config` to one modality's `schema`, and reject the keys of other modalities."""
    typed_config = parse_section(schema, config.model_dump(exclude_none=True), "data")
    for name in typed_config.model_extra or ():
        hint = format_suggestion(f"data.{name}", (f"data.{valid_name}" for valid_name in schema.model_fields))
        raise FlowzooError(f"Unknown key 'data.{name}' for the data set '{dataset_name}'. {hint}")
    return typed_config


def parse_data_option(name: str, value: Any, dataset_name: str | None) -> Any:
    """Validate `data.NAME` while the modality is unknown: the first modality that accepts `value` converts it."""
    if not any(name in schema.model_fields for schema in list_data_config_classes()):
        registry.load_entry_points()
    error = None
    for schema in list_data_config_classes():
        if name in schema.model_fields:
            try:
                return None if value is None else parse_section(schema, {name: value}, "data").model_dump()[name]
            except FlowzooError as schema_error:
                error = schema_error
    if error:
        raise error
    if dataset_name in (None, *registry.datasets.built_in):
        raise FlowzooError(format_unknown_key(f"data.{name}", value))
    return value  # The signature of a plugin's data set validates its options.


def parse_recipe(tree: Tree) -> Recipe:
    """Convert nested keys to a Recipe, and check that its registry entries exist."""
    tree, automatic_keys = split_automatic_keys(tree)
    recipe = parse_section(Recipe, normalize_values(tree))
    recipe.automatic_keys = automatic_keys
    if recipe.data.name:
        registry.datasets.require_name(recipe.data.name)
    options = {
        name: parse_data_option(name, value, recipe.data.name)
        for name, value in (recipe.data.model_extra or {}).items()
    }
    values = recipe.data.model_dump() | options
    recipe.data = DataConfig(**{name: value for name, value in values.items() if value is not None})
    registry.training_methods.require_name(recipe.method.name)
    if recipe.network:
        registry.networks.require_name(recipe.network.name)
    if recipe.sample.solver:
        registry.solvers.require_name(recipe.sample.solver)
    return recipe
