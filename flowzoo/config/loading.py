"""Finds recipes, merges them with their bases and overrides, and validates the result."""

import io
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.representer import RoundTripRepresenter

from flowzoo.config.automatic import AUTO
from flowzoo.config.scalars import NULL_TAG, is_string_key, prepare_recipe_nodes
from flowzoo.config.schema import Recipe
from flowzoo.config.trees import Tree, apply_overrides, merge_trees, nest_keys
from flowzoo.config.validation import parse_recipe
from flowzoo.config.yaml_files import parse_yaml, read_yaml
from flowzoo.utils.errors import FlowzooError, format_suggestion


def list_shipped_recipes() -> dict[str, Path]:
    """Return the path of each shipped recipe, by name."""
    package = Path(__file__).parent.parent
    directories = (package / "recipes", package.parent / "recipes")  # in a wheel; in a checkout
    directory = next(directory for directory in directories if directory.is_dir())
    return {path.stem: path for path in sorted(directory.glob("*.yaml"), key=lambda path: path.stem)}


def find_recipe(name: str | Path, child_path: Path | None = None) -> Path:
    """Resolve a shipped name or a file. The path of a base is relative to `child_path`, the recipe that names it."""
    shipped = list_shipped_recipes()
    if str(name) in shipped:
        return shipped[str(name)]
    path = (child_path.parent if child_path else Path()) / Path(name).expanduser()
    if not path.is_file():
        raise FlowzooError(f"'{name}' is neither a shipped recipe nor a file. {format_suggestion(str(name), shipped)}")
    return path


class RecipeRepresenter(RoundTripRepresenter):
    """Writes None as `null`, since an empty section means "unchanged"."""


RecipeRepresenter.add_representer(type(None), lambda representer, _: representer.represent_scalar(NULL_TAG, "null"))


def dump_recipe(recipe: Recipe) -> str:
    """Return YAML that `load_recipe` parses to an equal recipe."""
    writer, text = YAML(pure=True), io.StringIO()
    writer.width, writer.Representer = 1_000_000, RecipeRepresenter
    data = recipe.data.model_dump(mode="json", exclude_none=True)
    automatic_values = nest_keys(dict.fromkeys(recipe.automatic_keys, AUTO))
    writer.dump(merge_trees(recipe.model_dump(mode="json") | {"data": data}, automatic_values), text)
    return text.getvalue()


def read_tree(
    path: Path,
    child_paths: tuple[Path, ...] = (),
    substitutions: Mapping[str, str] | None = None,
    inherit_options: bool = True,
) -> Tree:
    """Read one file on top of its bases. `substitutions` maps shipped recipes to their replacements."""
    if substitutions and path.stem in substitutions and path == find_recipe(path.stem):
        path = find_recipe(substitutions[path.stem])
    if path.resolve() in child_paths:
        raise FlowzooError(f"The recipe {path} has a cycle in its chain of bases.")
    content = read_yaml(path, prepare_recipe_nodes)
    if not isinstance(content, dict):
        raise FlowzooError(f"{path} must contain a mapping of keys to values, such as 'base: images'.")
    tree = nest_keys(content)
    if (base := tree.pop("base", None)) is None:
        return tree
    base_tree = read_tree(find_recipe(str(base), path), (*child_paths, path.resolve()), substitutions, inherit_options)
    return apply_overrides(base_tree, tree, inherit_options)


def parse_overrides(pairs: Iterable[str]) -> Tree:
    """Parse `KEY=VALUE` arguments. Values are YAML, except that paths and names are kept as typed."""
    overrides = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not key or not equals:
            raise FlowzooError(f"'{pair}' is not of the form KEY=VALUE, such as train.steps=1000.")
        is_list = key == "data.captions" and text.startswith("[") and text.rstrip().endswith("]")
        is_verbatim = is_string_key(key) and text not in ("null", "") and not is_list
        overrides[key] = text if is_verbatim else parse_yaml(text, f"The value of {key}")
    return overrides


def load_recipe(
    name: str | Path,
    overrides: Mapping[str, Any] | None = None,
    substitutions: Mapping[str, str] | None = None,
    inherit_options: bool = True,
) -> Recipe:
    """Return a shipped recipe or a YAML file, with `overrides` (dotted or nested keys) applied."""
    override_tree = nest_keys(overrides or {})
    if "base" in override_tree:
        raise FlowzooError(f"The key 'base' is only valid in a file. Pass {override_tree['base']!r} as the recipe.")
    file_tree = read_tree(find_recipe(name), substitutions=substitutions, inherit_options=inherit_options)
    tree = apply_overrides({"method": {"name": "flow-matching"}}, file_tree)
    return parse_recipe(apply_overrides(tree, override_tree, inherit_options))
