"""The `data` section of arrays."""

from typing import Annotated

from flowzoo.config.fields import Inheritance
from flowzoo.config.schema import DataConfig


class ArrayDataConfig(DataConfig):
    """The `data` keys of arrays."""

    labels: Annotated[bool | None, Inheritance.TEACHER] = None
    """Whether to condition on labels. By default labels are used if present."""
