"""Field types and annotations that the recipe sections share."""

from enum import Enum, auto
from typing import Annotated

from pydantic import BeforeValidator, Field


class Inheritance(Enum):
    """Annotates a `data` field that a run with its own `data.path` or `data.name` takes from its parent model.

    A run that names no data inherits every field except those with `NEVER`.

    Attributes:
        ALWAYS: Preprocessing, inherited from a teacher or an init model.
        FIXED: Like `ALWAYS`, and a different value is an error.
        TEACHER: A property of one data set, inherited only from a teacher, whose data may have moved.
        NEVER: A setting of one run's training.
    """

    ALWAYS = auto()
    FIXED = auto()
    TEACHER = auto()
    NEVER = auto()


class StringFormat(Enum):
    """Annotates a field whose string value is kept as typed instead of being parsed as YAML.

    Attributes:
        TEXT: Any text, such as a column name.
        PATH: An input path. It is stored as an absolute path, and may move between the sessions of a run.
        MODEL: A `PATH`, or the name of a model in the zoo or on the Hub.
    """

    TEXT = auto()
    PATH = auto()
    MODEL = auto()


def reject_boolean(value: object) -> object:
    """Raise on a bool, which pydantic would convert to 0 or 1."""
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def wrap_string(value: object) -> object:
    """Convert a single string to a list of one string."""
    return [value] if isinstance(value, str) else value


NOT_BOOLEAN = BeforeValidator(reject_boolean)
StringList = Annotated[list[str], BeforeValidator(wrap_string), Field(min_length=1)]
