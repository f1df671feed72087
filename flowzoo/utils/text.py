"""Plain-text tables."""

from collections.abc import Sequence


def format_table(table: Sequence[Sequence[str]], indent: str = "") -> list[str]:
    """Return one line for each row of `table`, with left-aligned columns."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return [indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
