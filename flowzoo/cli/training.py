"""`flowzoo train`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from flowzoo.cli.options import PluginsOption


def train_model(
    recipe: Annotated[str, Argument(help="The name of a shipped recipe, or a YAML file.")],
    overrides: Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Recipe overrides.")] = None,
    out: Annotated[Path | None, Option(help="The run directory; an existing run resumes. Default: in runs/.")] = None,
    plugins: PluginsOption = None,
) -> None:
    """Train a model from a recipe."""
    from flowzoo.config.loading import parse_overrides
    from flowzoo.tools.train import train

    train(recipe, parse_overrides(overrides or []), out=out)
