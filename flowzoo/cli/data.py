"""`flowzoo data cluster`, `flowzoo data value` and `flowzoo data inspect`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from flowzoo.cli.options import PluginsOption
from flowzoo.cli.output import print_result
from flowzoo.utils.errors import FlowzooError
from flowzoo.utils.imports import suspend_garbage_collection
from flowzoo.utils.logs import logger
from flowzoo.utils.text import format_table

DataOverridesArgument = Annotated[
    list[str] | None, Argument(metavar="[data.KEY=VALUE]...", help="Keys of a recipe's data section.")
]


def cluster_data(
    path: Annotated[str, Argument(help="A directory, a zip file or an .npz file of images.")],
    clusters: Annotated[int, Option(min=2, help="Number of clusters.")],
    out: Annotated[Path, Option(help="A new .csv file of item and label. Image grids go to NAME-sheets/.")],
    features: Annotated[str | None, Option(help="pixels, or a timm name [@SIZE]. Default: DINOv2-small.")] = None,
    seed: Annotated[int, Option(min=0, help="Random seed of the k-means initialization.")] = 0,
) -> None:
    """Label images by clustering their self-supervised features."""
    logger.info("Preparing the clustering.")
    from flowzoo.tools.cluster import cluster

    result = cluster(path, clusters, out=out, features=features, seed=seed)
    print_result(
        *format_table([["label", "images"], *([label, f"{count:,}"] for label, count in result["counts"].items())])
    )
    if scores := ", ".join(f"{name} {score:.3f}" for name, score in result["scores"].items()):
        print_result(f"Agreement with the existing labels: {scores}")


def value_data(
    path: Annotated[str, Argument(help="A table, or labeled images or arrays.")],
    out: Annotated[Path, Option(help="A new .csv file of item and value, lowest value first.")],
    overrides: DataOverridesArgument = None,
    target: Annotated[str | None, Option(help="Tables: the label column.")] = None,
    holdout: Annotated[str | None, Option(help="Validation data with trusted labels. Default: the data.")] = None,
    method: Annotated[str, Option(help="knn, tmc, gradient or leave-one-out.")] = "knn",
    features: Annotated[str | None, Option(help="Images: pixels, or a timm name [@SIZE].")] = None,
    seed: Annotated[int, Option(min=0, help="Random seed of the permutations of tmc and gradient.")] = 0,
    plugins: PluginsOption = None,
) -> None:
    """Rank labeled examples by their Data Shapley value."""
    from flowzoo.config.loading import parse_overrides

    if invalid_overrides := [pair for pair in overrides or [] if not pair.startswith("data.")]:
        raise FlowzooError(f"Expected data.KEY=VALUE, got '{invalid_overrides[0]}'. See `flowzoo data value --help`.")
    data_keys = {key.removeprefix("data."): setting for key, setting in parse_overrides(overrides or []).items()}
    data_keys |= {key: setting for key, setting in (("target", target), ("holdout", holdout)) if setting}
    logger.info("Preparing the valuation.")
    from flowzoo.tools.value import value

    value(path, out=out, method=method, features=features, seed=seed, **data_keys)


def inspect_data(
    path: Annotated[str, Argument(help="A table, a directory or zip file of images, or an array.")],
    overrides: DataOverridesArgument = None,
    plugins: PluginsOption = None,
) -> None:
    """Show how data is read: a table's columns and their types, or the examples and labels."""
    from flowzoo.config.loading import parse_overrides
    from flowzoo.config.trees import nest_keys
    from flowzoo.config.validation import parse_recipe

    data_config = parse_recipe(nest_keys(parse_overrides([*(overrides or []), f"data.path={path}"]))).data
    with suspend_garbage_collection():
        from flowzoo.modalities.factory import build_splits

        splits = build_splits(data_config)  # This imports the readers. The data is read on first use.
    print_result(f"{splits.format_summary()}.", *format_table(splits.format_details()))
