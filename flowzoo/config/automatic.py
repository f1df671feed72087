"""Keys whose value is `auto`. They are unset until a new run chooses their values, which the run then stores."""

from collections.abc import Mapping
from typing import Any, Final

AUTO: Final = "auto"
AUTOMATIC_KEYS = (
    *("data.size", "data.augment", "network.width", "network.depth", "network.blocks"),
    *("train.batch_size", "train.lr", "sample.steps", "eval.features"),
)
FALLBACK_VALUES = {"train.batch_size": 32, "sample.steps": 16}  # where the data's modality chooses none


def split_automatic_keys(tree: Mapping[str, Any]) -> tuple[dict[str, Any], tuple[str, ...]]:
    """Return `tree` without the `AUTOMATIC_KEYS` that are `auto`, and those keys."""
    remaining, keys = dict(tree), []
    for key in AUTOMATIC_KEYS:
        section, name = key.split(".")
        if isinstance(values := remaining.get(section), dict) and values.get(name) == AUTO:
            if section == "network" and values.get("name") != "conv":
                continue  # The option is the network's own.
            remaining[section] = {other: value for other, value in values.items() if other != name}
            keys.append(key)
    return remaining, tuple(keys)
