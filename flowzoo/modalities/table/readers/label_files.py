"""CSV files with one row per dataset item, as written by `flowzoo data cluster` and `flowzoo data value`."""

import csv
import io
from collections.abc import Mapping, Sequence
from pathlib import Path

from flowzoo.data.datasets import ArrayDataset
from flowzoo.data.file_names import normalize_file_name
from flowzoo.utils.errors import FlowzooError, format_list
from flowzoo.utils.files import write_text

FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def require_new_csv(out: str | Path) -> Path:
    """Return `out` as a path. Raises `FlowzooError` if it exists or has another suffix than `.csv`."""
    path = Path(out).expanduser()
    if path.suffix.lower() != ".csv" or path.exists():
        raise FlowzooError(f"`out` must be a .csv file that does not exist yet, got {str(path)!r}.")
    return path


def write_column(path: Path, column: str, cells: Mapping[str, object]) -> None:
    """Write the columns `item` and `column`. File names that resemble formulas get the prefix `./`."""
    from flowzoo.codecs.table.csv_formulas import escape_formula  # This imports pandas.

    text = io.StringIO()
    items = (f"./{item}" if item.startswith(FORMULA_PREFIXES) else item for item in cells)
    rows = zip(items, (escape_formula(str(cell)) for cell in cells.values()), strict=True)
    csv.writer(text, lineterminator="\n").writerows([("item", column), *rows])
    write_text(path, text.getvalue())


def read_column(path: Path, column: str, dataset: ArrayDataset, rows: Sequence[int]) -> list[str]:
    """Return the value of `column` for each of the `rows` of `dataset`."""
    from flowzoo.modalities.table.readers.files import read_table
    from flowzoo.modalities.table.readers.region import TableReadOptions

    frame = read_table(path, TableReadOptions(header=True)).frame.rename(columns=lambda name: str(name).strip().lower())
    if not {"item", column} <= set(frame):
        raise FlowzooError(f"{path} needs the columns item and {column}. It has {format_list(frame)}.")
    cells: dict[str, str] = {}
    for item, cell in zip(frame["item"].astype(str), frame[column].astype(str).fillna(""), strict=True):
        item = item if dataset.names else item.removesuffix(".0")
        if not dataset.names and not (item.isdecimal() and int(item) < len(dataset.values)):
            raise FlowzooError(
                f"{path} lists {item}, but the items are 0 to {len(dataset.values) - 1}. "
                "Check that it matches the data."
            )
        if cells.setdefault(normalize_file_name(item), cell) != cell:
            raise FlowzooError(f"{path} lists {item} twice, with different values.")
    items = [normalize_file_name(dataset.get_item_name(row)) for row in rows]
    if missing_items := [item for item in items if not cells.get(item)]:
        raise FlowzooError(f"{path} has no {column} for {format_list(missing_items)}. Check that it matches the data.")
    return [cells[item] for item in items]
