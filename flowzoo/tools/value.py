"""`flowzoo data value`."""

from pathlib import Path
from typing import Any

from flowzoo.config.trees import nest_keys
from flowzoo.config.validation import parse_recipe
from flowzoo.modalities.factory import build_datamodule
from flowzoo.modalities.in_memory import resolve_data_path
from flowzoo.modalities.table.readers.label_files import require_new_csv, write_column
from flowzoo.runs.valuation import compute_example_values
from flowzoo.utils.errors import FlowzooError, format_list, require_choice
from flowzoo.utils.logs import logger
from flowzoo.utils.memory import DATA_REMEDY, translate_memory_errors
from flowzoo.utils.outputs import require_new_path
from flowzoo.utils.progress import ProgressTask

METHODS = ("knn", "tmc", "gradient", "leave-one-out")


@ProgressTask("Valuing")
@translate_memory_errors("valuing examples", DATA_REMEDY)
def value(
    data: Any,
    *,
    out: str | Path | None = None,
    holdout: Any = None,
    method: str = "knn",
    features: str | None = None,
    seed: int = 0,
    **data_keys: Any,
) -> dict[str, float]:
    """Compute the Data Shapley value of each labeled example.

    Args:
        data: A path, a DataFrame, a tuple (examples, labels) or a Dataset.
        out: A new `.csv` file for the result.
        holdout: Validation data with trusted labels. By default the examples validate each other.
        method: "knn", "tmc", "gradient" or "leave-one-out".
        features: For images, "pixels" or a timm name.
        seed: The random seed of the permutations of "tmc" and "gradient".
        **data_keys: Keys of a recipe's `data` section, such as a table's `target`.

    Returns:
        The values by file name or index, in increasing order.
    """
    require_choice("method", method, METHODS)
    path = require_new_csv(out) if out else None
    if path:
        require_new_path(path)
    if unsupported_keys := sorted({"path", "drop_worst", "values"} & set(data_keys)):
        raise FlowzooError(f"data.{unsupported_keys[0]} does not apply here: all examples are valued.")
    if isinstance(holdout, int | float):
        raise FlowzooError(f"`holdout` must be a path or data, got {holdout}: all examples are valued.")
    data_keys |= {
        "path": str(resolve_data_path(data)),
        "holdout": 0 if holdout is None else str(resolve_data_path(holdout)),
    }
    datamodule = build_datamodule(parse_recipe(nest_keys({"data": data_keys})).data)
    dataset = datamodule.train_dataset
    values = compute_example_values(datamodule, datamodule.validation_dataset, method, features, seed)
    ranking = {
        dataset.get_item_name(dataset.rows[index]): float(values[index]) for index in values.argsort(kind="stable")
    }
    if path:
        require_new_path(path)
        write_column(path, "value", {item: f"{item_value:.6e}" for item, item_value in ranking.items()})
        logger.info(f"Wrote {len(ranking):,} values to {path}. The lowest: {format_list(list(ranking)[:5])}.")
    return ranking
