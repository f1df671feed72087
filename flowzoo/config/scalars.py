"""Parses the recipe scalars for which the YAML type is not the intended one."""

import re
from typing import Any

from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from flowzoo.config.fields import StringFormat
from flowzoo.config.keys import list_string_keys
from flowzoo.config.trees import Tree

SECTIONS = ("data", "network", "method", "train", "sample", "eval", "trainer")
BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
NUMBER_PATTERN = r"[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?"
STRING_TAG, NULL_TAG, MERGE_TAG = (f"tag:yaml.org,2002:{name}" for name in ("str", "null", "merge"))


def is_string_key(key: str) -> bool:
    """Return whether the value of `key` is kept as typed instead of being parsed as YAML."""
    return key == "base" or key in list_string_keys(*StringFormat)


def parse_text_value(key: str, text: str) -> Any:
    """Return the value of a key that takes a path or a name. A file named `no` is written `./no`."""
    word = text.strip().lower()
    if key == "data.labels":
        return (BOOLEANS | {"1": True, "0": False}).get(word, text)
    if key == "data.holdout" and (match := re.fullmatch(f"({NUMBER_PATTERN}) ?(%?)", word)):
        return float(match[1].replace(",", ".")) / (100 if word.endswith("%") else 1)
    if key == "data.holdout" and BOOLEANS.get(word) is False:
        return 0.0
    return False if key == "data.entity_column" and word == "false" else text


def is_empty_node(node: Node) -> bool:
    """Return whether `node` is an omitted value, as opposed to an explicit `null`."""
    return node.tag == NULL_TAG and node.value == ""


def keep_source_text(node: Node, key: str = "") -> None:
    """Tag names as strings, so that the column `007` is not `7` and the sheet `2024.10` is not `2024.1`."""
    if isinstance(node, MappingNode) and (key in ("", "data", "data.columns", "eval") or key.startswith("sweep")):
        for key_node, value_node in node.value:
            if isinstance(key_node, ScalarNode) and key_node.tag != MERGE_TAG and key.count(".") < 2:
                key_node.tag = STRING_TAG
                keep_source_text(value_node, f"{key}.{key_node.value}".removeprefix("."))
    elif is_string_key(key.removeprefix("sweep.")):
        for item in node.value if isinstance(node, SequenceNode) else [node]:
            if isinstance(item, ScalarNode) and str(item.tag).endswith((":int", ":float", ":bool", ":timestamp")):
                item.tag = STRING_TAG


def prepare_recipe_nodes(root: Node) -> None:
    """Apply `keep_source_text`, and drop empty sections: a bare `eval:` whose keys are commented out is a no-op."""
    if not isinstance(root, MappingNode):
        return
    values = {key.value: value for key, value in root.value if isinstance(key, ScalarNode)}
    # Earlier versions wrote every key into a run's recipe.yaml, with null as an empty value.
    is_stored = list(values) == ["description", "seed", "init", "teacher", *SECTIONS, "sweep"]
    if not (is_stored and is_empty_node(values["sweep"])):
        optional_keys = (*SECTIONS, "description")
        root.value = [
            (key, value) for key, value in root.value if not (key.value in optional_keys and is_empty_node(value))
        ]
    keep_source_text(root)


def parse_boolean(value: Any) -> Any:
    """Convert a YAML 1.1 boolean such as `no` or `on`. Any other value is returned unchanged."""
    return BOOLEANS.get(value.lower(), value) if isinstance(value, str) else value


def normalize_values(tree: Tree) -> Tree:
    """Parse the strings that the schema would accept as a path, or that Lightning would treat as truthy."""
    tree = dict(tree)
    if isinstance(data := tree.get("data"), dict):
        tree["data"] = {
            key: parse_text_value(f"data.{key}", value) if isinstance(value, str) else value
            for key, value in data.items()
        }
    if isinstance(trainer := tree.get("trainer"), dict):
        tree["trainer"] = {key: parse_boolean(value) for key, value in trainer.items()}
    if parse_boolean(tree.get("eval")) is False:
        tree["eval"] = None
    return tree
