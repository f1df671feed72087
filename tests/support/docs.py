"""Code examples of the manual."""

import re

import typer

from flowzoo.cli.main import app
from flowzoo.config.loading import load_recipe, parse_overrides
from tests.support.paths import ROOT


def read_python_examples(page):
    """Return the Python code blocks of `docs/<page>` as one program."""
    return "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.S))


def validate_command(arguments):
    """Raise unless `arguments` name an existing command, its options and valid recipe keys."""
    command = typer.main.get_command(app)
    while hasattr(command, "commands"):
        command, arguments = command.commands[arguments[0]], arguments[1:]
    parameters = command.make_context("flowzoo", arguments).params
    if parameters.get("recipe"):
        assert load_recipe(parameters["recipe"], parse_overrides(parameters["overrides"] or [])).description
