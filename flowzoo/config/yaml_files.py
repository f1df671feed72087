"""Parses YAML 1.2 with size limits and without executing code."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.events import CollectionEndEvent, CollectionStartEvent
from ruamel.yaml.nodes import Node

from flowzoo.utils.errors import FlowzooError

MAX_BYTES, MAX_DEPTH, MAX_VALUES = 100_000, 20, 10_000


def parse_yaml(text: str | bytes, source: str, prepare: Callable[[Node], None] = lambda _: None) -> Any:
    """Parse YAML 1.2, in which `1e-4` is a number and `no` is text. No tag executes code.

    `source` names the input in error messages.
    `prepare` may edit the node tree, whose scalars still have their source text.
    """
    try:
        depth = 0
        for event in YAML(typ="safe", pure=True).parse(text):
            depth += isinstance(event, CollectionStartEvent) - isinstance(event, CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise FlowzooError(f"{source} is nested more than {MAX_DEPTH} levels deep.")
        reader, tree = YAML(typ="safe", pure=True), None
        if (root := reader.compose(text)) is not None:
            prepare(root)
            tree = reader.constructor.construct_document(root)
    except (YAMLError, ValueError, TypeError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        location = f", line {mark.line + 1}" if mark else ""
        content = text if isinstance(text, str) else text.decode(errors="replace")
        hint = " Replace its tabs and no-break spaces with plain spaces." if {"\t", "\xa0"} & set(content) else ""
        raise FlowzooError(f"{source}{location}: not valid YAML in UTF-8 ({problem}).{hint}") from None
    pending, value_count = [tree], 0
    while pending:  # Aliases can expand a small file to a huge or cyclic tree.
        value, value_count = pending.pop(), value_count + 1
        if value_count > MAX_VALUES:
            raise FlowzooError(f"{source} contains more than {MAX_VALUES:,} values.")
        pending.extend(value.values() if isinstance(value, dict) else value if type(value) is list else ())
    return tree


def read_yaml(path: Path, prepare: Callable[[Node], None] = lambda _: None) -> Any:
    """Parse a file of at most `MAX_BYTES` bytes with `parse_yaml`."""
    if path.stat().st_size > MAX_BYTES:
        raise FlowzooError(f"{path} is over {MAX_BYTES:,} bytes, too large for a recipe.")
    return parse_yaml(path.read_bytes(), str(path), prepare)
