"""Arguments and options that several commands accept."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def load_plugins(paths: list[Path] | None) -> list[Path]:
    """Import the plugin files before the command runs, and return their paths."""
    from flowzoo.utils.registry import load_plugin

    for path in paths or []:
        load_plugin(path)
    return paths or []


ModelArgument = Annotated[
    str, Argument(help="A run or model directory, a checkpoint, a pipeline, a zoo name or hf:OWNER/NAME.")
]
PluginsOption = Annotated[
    list[Path] | None, Option("--plugin", callback=load_plugins, help="A Python file that registers components.")
]
SeedOption = Annotated[int, Option(min=0, help="Random seed. A sample depends only on the seed and its index.")]
StepsOption = Annotated[int | None, Option(min=1, help="Number of solver steps. Default: the model's.")]
SolverOption = Annotated[
    str | None,
    Option(help="euler, multistep, predictor-corrector, midpoint, heun, dopri5 or a plugin's. Default: the model's."),
]
GuidanceOption = Annotated[float | None, Option(help="Guidance scale; 1 disables guidance. Default: the model's.")]
ScorerOption = Annotated[str | None, Option(help="A contrastive model, or a CLIP directory or hf:OWNER/NAME.")]
OverwriteOption = Annotated[
    bool, Option("--overwrite", help="Replace a file that flowzoo did not write, unless it is an input.")
]
