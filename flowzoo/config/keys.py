"""The dotted keys of a recipe: listing them, and access to their values."""

from collections.abc import Iterator, Mapping
from typing import Any

from flowzoo.config.fields import StringFormat
from flowzoo.config.schema import ComponentConfig, ConfigSection, DataConfig, EvalConfig, Recipe, SampleConfig, Train
from flowzoo.utils.registry import data_modalities


def list_data_config_classes() -> list[type[DataConfig]]:
    """Return the `data` schema of each registered modality, built-in ones first. This does not import torch."""
    names = dict.fromkeys([*data_modalities.built_in, *data_modalities.list_names()])
    return [data_modalities.get(name)().get_config_class() for name in names]


def iterate_sections() -> Iterator[tuple[str, type[ConfigSection]]]:
    """Yield the key prefix and the schema of the recipe and of each of its sections."""
    yield "", Recipe
    yield from (("data.", config_class) for config_class in list_data_config_classes())
    yield from (("network.", ComponentConfig), ("method.", ComponentConfig))
    yield from (("train.", Train), ("sample.", SampleConfig), ("eval.", EvalConfig))


def list_keys() -> list[str]:
    """Return every key in the schema."""
    return list(dict.fromkeys(prefix + name for prefix, section in iterate_sections() for name in section.model_fields))


def list_string_keys(*formats: StringFormat) -> list[str]:
    """Return the keys that are annotated with one of `formats`."""
    keys = (prefix + name for prefix, section in iterate_sections() for name in section.list_annotated_keys(*formats))
    return list(dict.fromkeys(keys))


def list_input_keys() -> list[str]:
    """Return the keys whose value can be the path of an input."""
    return list_string_keys(StringFormat.PATH, StringFormat.MODEL)


def get_value(recipe: Recipe, key: str) -> Any:
    """Return the value of `key`, or None if the key is unset or its section is null."""
    section, _, name = key.rpartition(".")
    return getattr(getattr(recipe, section) if section else recipe, name, None)


def replace_values(recipe: Recipe, values: dict[str, Any]) -> Recipe:
    """Return a deep copy of `recipe` with `values`, by dotted key. The values are not validated."""
    recipe = recipe.model_copy(deep=True)
    for key, value in values.items():
        section, _, name = key.rpartition(".")
        setattr(getattr(recipe, section) if section else recipe, name, value)
    return recipe


def fill_automatic_keys(recipe: Recipe, values: Mapping[str, Any]) -> Recipe:
    """Return a copy of `recipe` whose `auto` keys have their entry in `values`. Without one, a key stays unset."""
    keys = [key for key in recipe.automatic_keys if get_value(recipe, key.partition(".")[0]) is not None]
    recipe = replace_values(recipe, {key: values[key] for key in keys if values.get(key) is not None})
    recipe.automatic_keys = ()
    return recipe
