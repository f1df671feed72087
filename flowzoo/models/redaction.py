"""Removal of local paths from a model before it is published."""

from pathlib import PurePosixPath, PureWindowsPath
from typing import Any


def redact_value(value: Any) -> Any:
    """Return a copy of the nested `value` in which absolute and home-relative paths are None."""
    if isinstance(value, dict):
        return {key: redact_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [*map(redact_value, value)]
    if not isinstance(value, str):
        return value
    text = value.removeprefix("local-dir:")  # timm's prefix for a directory
    is_local = text.startswith("~") or PurePosixPath(text).is_absolute() or PureWindowsPath(text).is_absolute()
    return None if is_local else value


def redact_local_paths(state: dict[str, Any]) -> dict[str, Any]:
    """Return a model state whose metadata names no local file or directory."""
    # Labels and categories may resemble paths, and the model requires them.
    redacted = {key: value if key in ("space", "weights") else redact_value(value) for key, value in state.items()}
    if data := state.get("data"):
        redacted["data"] = {
            key: value for key, value in redacted["data"].items() if key != "path" and value is not None
        }
        if isinstance(data.get("holdout"), str):
            redacted["data"]["holdout"] = 0  # The default would split training examples off as validation data.
    if soup := redacted.get("soup"):  # The run names of a sweep contain its values, which may be paths.
        redacted["soup"] = {key: value for key, value in soup.items() if key != "models"}
    if features := redacted.get("features"):
        redacted["features"] = features | {"weights": None} if features["name"] else None
    return redacted
