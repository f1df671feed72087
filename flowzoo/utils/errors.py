"""Errors that the user can fix, and helpers that format their messages."""

import difflib
from collections.abc import Collection, Iterable
from importlib.util import find_spec


class FlowzooError(Exception):
    """An error that the user can fix. The command line prints its message without a traceback."""


class DivergenceError(FlowzooError):
    """A run's loss or weights became non-finite."""


class DamagedModelError(FlowzooError):
    """A model directory has a missing or corrupt file."""


def require_extra(extra: str, feature: str, *packages: str) -> None:
    """Raise FlowzooError with the install command of `extra` if one of `packages` is missing."""
    if not all(map(find_spec, packages)):
        raise FlowzooError(f"{feature} requires an extra: pip install 'flowzoo[{extra}]'")


def summarize_exception(error: BaseException) -> str:
    """Return the message of `error` on one line of at most 200 characters."""
    return " ".join(str(error).split())[:200]


def format_suggestion(name: str, valid_names: Iterable[str], max_count: int = 30) -> str:
    """Return a sentence with the closest match to `name`, or else with up to `max_count` of `valid_names`."""
    choices = sorted(valid_names)
    if matches := difflib.get_close_matches(name, choices, n=1):
        return f"Did you mean '{matches[0]}'?"
    return f"Choose from: {format_list(choices, max_count)}." if choices and max_count else ""


def require_choice(kind: str, name: str, valid_names: Collection[str]) -> None:
    """Raise FlowzooError with a suggestion unless `name` is in `valid_names`."""
    if name not in valid_names:
        raise FlowzooError(f"There is no {kind} named '{name}'. {format_suggestion(name, valid_names)}")


def format_list(values: Iterable[object], max_count: int = 5) -> str:
    """Join up to `max_count` values. One with a backtick is quoted, so that the CLI does not translate it to a flag."""
    texts = [repr(text) if "`" in text else text for text in map(str, values)]
    suffix = f" and {len(texts) - max_count:,} more" if len(texts) > max_count else ""
    return ", ".join(texts[:max_count]) + suffix
