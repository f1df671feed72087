"""A table as it was read, before column types are inferred."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

REDACTION_ATTRIBUTE = "flowzoo_redaction"  # The key in `DataFrame.attrs` that describes redacted columns.


@dataclass(frozen=True)
class RawTable:
    """The cells of a table.

    Attributes:
        frame: The cells, with a default index.
        text_columns: The names of the columns that contain a file's unparsed text instead of typed values.
    """

    frame: pd.DataFrame
    text_columns: frozenset[Any] = frozenset()
