"""Write the tables of docs/recipes.md from the schema and the registries: python -m tools.recipe_reference"""

import inspect
import json
from collections.abc import Container
from pathlib import Path

from flowzoo.config.fields import Inheritance
from flowzoo.config.loading import list_shipped_recipes, load_recipe
from flowzoo.config.schema import ConfigSection, DataConfig, EvalConfig, Recipe, SampleConfig, Train
from flowzoo.utils import registry

PAGE = Path(__file__).parent.parent / "docs" / "recipes.md"
MARKER = "<!-- The rest is written by tools/recipe_reference.py. -->\n"
INHERITANCE_LABELS = {Inheritance.ALWAYS: "yes", Inheritance.FIXED: "fixed", Inheritance.TEACHER: "teacher"}


def format_default(value: object) -> str:
    return "" if value in (None, "", {}) else f"`{value if isinstance(value, str) else json.dumps(value)}`"


def format_table(header: list[str], rows: list[list[str]]) -> list[str]:
    return [*(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)), ""]


def list_key_rows(
    section: type[ConfigSection], prefix: str = "", excluded_names: Container[str] = ()
) -> list[list[str]]:
    """Return the key, the default and the description of each documented field."""
    return [
        [f"`{prefix}{name}`", format_default(field.default), " ".join(field.description.split())]
        for name, field in section.model_fields.items()
        if field.description and name not in excluded_names
    ]


def format_data_keys(title: str, section: type[DataConfig], excluded_names: Container[str] = ()) -> list[str]:
    labels = {
        f"`data.{name}`": label
        for inheritance, label in INHERITANCE_LABELS.items()
        for name in section.list_annotated_keys(inheritance)
    }
    rows = [[*row, labels.get(row[0], "")] for row in list_key_rows(section, "data.", excluded_names)]
    return [f"### {title}", "", *format_table(["key", "default", "meaning", "inherited"], rows)]


def format_entries(entries: registry.Registry, key: str) -> list[str]:
    lines = [f"## {entries.kind.capitalize()}s", ""]
    for name in sorted(entries.built_in):
        options = [
            f"`{option}`" + (f" ({format_default(default)})" if format_default(default) else "")
            for option, default in entries.validate_options(name, {}, key).items()
        ]
        description = inspect.cleandoc(entries.get(name).__doc__ or "").partition("\n\nArgs:")[0]
        lines += [f"### `{key}={name}`", "", *([description, ""] if description else [])]
        lines += [f"Options: {', '.join(options) or 'none'}.", ""]
    return lines


def list_recipe_rows() -> list[list[str]]:
    rows = []
    for name in list_shipped_recipes():
        recipe = load_recipe(name)
        limits = [f"{limit:,} {unit}" for unit in ("steps", "minutes") if (limit := getattr(recipe.train, unit))]
        budget = " or ".join(limits) or ("until the loss plateaus" if recipe.train.plateau else "from the teacher's")
        rows.append([f"`{name}`", budget.replace(".0 ", " "), recipe.description])
    return rows


def render_page() -> str:
    lines = ["", "## Shipped recipes", "", *format_table(["recipe", "budget", "trains"], list_recipe_rows())]
    sections = {"": Recipe, "train.": Train, "sample.": SampleConfig, "eval.": EvalConfig}
    rows = [row for prefix, section in sections.items() for row in list_key_rows(section, prefix)]
    lines += ["## Keys", "", *format_table(["key", "default", "meaning"], rows)]
    lines += ["## Data keys", "", *format_data_keys("All data", DataConfig)]
    for name in sorted(registry.data_modalities.built_in):
        section = registry.data_modalities.get(name)().get_config_class()
        lines += format_data_keys(f"{name.capitalize()}s", section, DataConfig.model_fields)
    lines += format_entries(registry.networks, "network.name")
    lines += format_entries(registry.training_methods, "method.name")
    lines += format_entries(registry.objectives, "method.objective")
    return PAGE.read_text(encoding="utf-8").partition(MARKER)[0] + MARKER + "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(render_page(), encoding="utf-8")
