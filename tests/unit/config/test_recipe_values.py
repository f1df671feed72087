"""Parsing of the recipe values for which the YAML type is not the intended one."""

from pathlib import Path

import pytest

from flowzoo.config.loading import dump_recipe, load_recipe, parse_overrides
from flowzoo.config.trees import flatten_tree


def load_recipe_text(text):
    Path("recipe.yaml").write_text(text, encoding="utf-8")
    return load_recipe("recipe.yaml")


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("data.labels", "no", False),
        ("data.labels", "Off", False),
        ("data.labels", "YES", True),
        ("data.labels", "./no", "./no"),
        ("data.holdout", "1e-1", 0.1),
        ("data.holdout", "10%", 0.1),
        ("data.holdout", "0,25", 0.25),
        ("data.holdout", "no", 0),
        ("data.holdout", "./1e-1", "./1e-1"),
        ("data.path", "2024-01-05", "2024-01-05"),
        ("data.target", "007", "007"),
        ("data.target", "true", "true"),
        ("data.sheet", "2024.10", "2024.10"),
        ("data.entity_column", "no", "no"),
        ("data.entity_column", "false", False),
        ("trainer.deterministic", "no", False),
        ("eval", "off", None),
        ("eval", "null", None),
    ],
)
def test_value_parses_identically_in_file_override_and_stored_recipe(key, text, expected):
    recipe = load_recipe("images", parse_overrides([f"{key}={text}"]))
    assert dict(flatten_tree(recipe.model_dump()))[key] == expected
    nested = key.replace(".", ":\n  ")
    for line in (f"{key}: {text}", f"{nested}: {text}"):
        assert load_recipe_text(f"base: images\n{line}") == recipe
    assert load_recipe_text(dump_recipe(recipe)) == recipe


def test_column_names_are_kept_as_typed():
    assert list(load_recipe_text("data:\n  columns: {007: code, 1.10: drop}").data.columns) == ["007", "1.10"]


@pytest.mark.parametrize("section", ["eval", "train", "data", "network", "method", "sample", "trainer"])
def test_empty_section_is_ignored(section):
    assert load_recipe_text(f"base: quickstart\n{section}:\n  # n: 64\n") == load_recipe("quickstart")


def test_stored_recipe_with_empty_values_keeps_evaluation_off():
    recipe = load_recipe("moons", {"eval": None})
    assert load_recipe_text(dump_recipe(recipe).replace(" null\n", "\n")) == recipe
