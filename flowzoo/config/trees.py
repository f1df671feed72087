"""Nested mappings of recipe keys: conversion to and from dotted keys, and the rules for merging them."""

from collections.abc import Iterator, Mapping
from functools import reduce
from pathlib import Path
from typing import Any

from flowzoo.config.automatic import split_automatic_keys
from flowzoo.utils import registry

Tree = dict[str, Any]
COLUMNS_PREFIX = "data.columns."
BUDGET_KEYS = {"steps", "minutes", "plateau"}
COMPONENT_REGISTRIES = {
    "network": registry.networks,
    "method": registry.training_methods,
    "objective": registry.objectives,
}


def nest_keys(flat: Mapping[Any, Any], prefix: str = "") -> Tree:
    """Convert dotted keys to nested mappings. A column name is not split at its dots."""
    tree: Tree = {}
    for key, value in flat.items():
        is_column = f"{prefix}{key}".startswith(COLUMNS_PREFIX)
        max_splits = COLUMNS_PREFIX.count(".") - prefix.count(".") if is_column else -1
        *parents, leaf = str(key).split(".", max_splits)
        value = nest_keys(value, f"{prefix}{key}.") if isinstance(value, Mapping) else value
        # `objective=NAME` is short for `objective.name=NAME`, so that it merges with `objective.OPTION`.
        value = {"name": value} if leaf == "objective" and isinstance(value, str) and max_splits < 0 else value
        branch = {leaf: str(value) if isinstance(value, Path) else value}
        tree = merge_trees(tree, reduce(lambda child, name: {name: child}, reversed(parents), branch))
    return tree


def flatten_tree(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of each leaf."""
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from flatten_tree(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def merge_trees(base: Tree, overrides: Tree) -> Tree:
    """Merge recursively. `overrides` takes precedence."""
    merged = dict(base)
    for key, value in overrides.items():
        are_mappings = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = merge_trees(base[key], value) if are_mappings else value
    return merged


def select_inherited_options(entries: registry.Registry, parent: Tree, name: Any) -> Tree:
    """Return the options in `parent` that the entry `name` accepts, if it is a subclass of `parent`'s entry."""
    # No built-in entry is a subclass of another, and importing one would import torch.
    if not isinstance(name, str) or name in entries.built_in:
        return {}
    registry.load_entry_points()
    if name not in entries.list_names() or parent.get("name") not in entries.list_names():
        return {}
    if entries.get(parent["name"]) not in getattr(entries.get(name), "__mro__", ()):
        return {}
    return {option: value for option, value in parent.items() if option in entries.get_parameters(name)}


def apply_overrides(base: Tree, overrides: Tree, inherit_options: bool = True) -> Tree:
    """Merge like `merge_trees`, after removing a budget or component options that `overrides` supersedes.

    With `inherit_options`, a component that is replaced by its subclass keeps the options that the subclass accepts.
    """
    base = dict(base)
    for key, new in overrides.items():
        old = base.get(key)
        if not (isinstance(old, dict) and isinstance(new, dict)):
            continue
        if key in COMPONENT_REGISTRIES and new.get("name", old.get("name")) != old.get("name"):
            old = split_automatic_keys({key: old})[0][key]  # Only the built-in entry is sized automatically.
            old = select_inherited_options(COMPONENT_REGISTRIES[key], old, new["name"]) if inherit_options else {}
            base[key] = old
        if key == "method":  # It can contain an objective.
            base[key] = apply_overrides(old, new, inherit_options)
        elif key == "train" and any(new.get(name) is not None for name in BUDGET_KEYS):
            base[key] = {name: value for name, value in old.items() if name not in BUDGET_KEYS}
    return merge_trees(base, overrides)
