"""The `data` section of tables."""

from typing import Annotated, Literal

from pydantic import Field

from flowzoo.config.fields import Inheritance, StringFormat
from flowzoo.config.schema import MIN_COUNT, ColumnKind, DataConfig, PositiveInt

Name = Annotated[str, Field(coerce_numbers_to_str=True)]


class TableDataConfig(DataConfig):
    """The `data` keys of tables."""

    target: Annotated[Name | None, StringFormat.TEXT, Inheritance.ALWAYS] = None
    """The column to predict, for the utility metric."""
    columns: Annotated[dict[str, ColumnKind], Inheritance.FIXED] = Field(default={})
    """`data.columns.NAME` is the type of the column NAME, or `drop`."""
    entity_column: Annotated[Literal[False] | Name | None, StringFormat.TEXT, Inheritance.TEACHER] = None
    """The column that identifies the rows of one person, account or device. By default it is inferred;
    `false` makes every row a separate entity."""
    min_count: Annotated[PositiveInt, Inheritance.FIXED] = MIN_COUNT
    """A value is kept only if at least this many entities have it."""
    numbers: Literal["bins", "modes"] | None = None
    """The encoding of numbers: quantile `bins` for a flow (the default), or `modes` for IT-GAN."""
    header: bool | None = None
    """Whether the file has a header row. By default it is inferred."""
    sheet: Annotated[Name | None, StringFormat.TEXT] = None
    """The sheet of a workbook. By default the largest."""
    decimal: Annotated[Literal[".", ","] | None, StringFormat.TEXT] = None
    """The file's decimal mark, if its numbers are ambiguous."""
    encoding: str | None = None
    """A text file's encoding, if it is not UTF-8, UTF-16 or Windows-1252."""
