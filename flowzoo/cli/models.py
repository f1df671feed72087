"""`flowzoo soup` and `flowzoo export`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from flowzoo.cli.options import GuidanceOption, ModelArgument, PluginsOption, StepsOption
from flowzoo.cli.output import print_result
from flowzoo.utils.logs import logger
from flowzoo.utils.text import format_table


def make_soup(
    models: Annotated[list[str], Argument(help="Models fine-tuned from one base model, or a sweep directory.")],
    out: Annotated[Path, Option(help="A new model directory.")],
    method: Annotated[str, Option(help="uniform, greedy or learned.")] = "greedy",
    data: Annotated[str | None, Option(help="Validation data. Default: the models' validation split.")] = None,
    n: Annotated[int | None, Option("-n", min=32, help="Score each model on this many samples.")] = None,
    plugins: PluginsOption = None,
) -> None:
    """Average fine-tuned models into one."""
    logger.info("Preparing the soup.")
    from flowzoo.tools.soup import soup

    result = soup(*models, out=out, method=method, data=data, n=n)
    print_result(*format_table(build_soup_table(result)), "", result["note"])
    logger.info(f"Wrote {out}")


def build_soup_table(result: Mapping[str, Any]) -> list[list[str]]:
    """Return the result of `flowzoo.soup` as a table, with one column of angles per ingredient."""
    from flowzoo.reporting.metric_tables import format_number

    ingredients = result["ingredients"]
    angles = result["angles"] or [[]] * len(ingredients)
    table = [["", "model", result["criterion"], "weight", *(f"∠{index + 1}" for index in range(len(angles[0])))]]
    for index, (row, degrees) in enumerate(zip(ingredients, angles, strict=True)):
        angle_cells = ["" if column == index else f"{angle:.0f}°" for column, angle in enumerate(degrees)]
        table.append([str(index + 1), row["model"], format_number(row["score"]), f"{row['share']:.0%}", *angle_cells])
    return [*table, ["", "the soup", format_number(result["score"]), "", *[""] * len(angles[0])]]


def export_model(
    model: ModelArgument,
    format: Annotated[str, Option(help="diffusers, onnx or hub.")],
    out: Annotated[str, Option(help="A new directory, a new .onnx file, or OWNER/NAME on the Hub.")],
    steps: StepsOption = None,
    guidance: GuidanceOption = None,
    label: Annotated[str | None, Option(help="diffusers: the class that the pipeline generates.")] = None,
    public: Annotated[bool, Option("--public", help="hub: create a public repository.")] = False,
    update: Annotated[bool, Option("--update", help="hub: commit to a repository that is not empty.")] = False,
    plugins: PluginsOption = None,
) -> None:
    """Export a model to diffusers or ONNX, or upload it to the Hugging Face Hub."""
    from flowzoo.zoo.export import export

    destination = export(
        model, out, format=format, steps=steps, guidance=guidance, label=label, public=public, update=update
    )
    logger.info(f"Exported to {destination}")
