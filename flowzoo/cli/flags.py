"""Translates the Python parameters that library messages name into the flags of the running command."""

import logging
import re
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from typer.core import TyperCommand

from flowzoo.utils.errors import FlowzooError
from flowzoo.utils.logs import logger

# `name` or `name=value` as a separate word, so not as part of a path.
PARAMETER_PATTERN = r"(?<![^\s(])`(?P<name>\w+)(?:=(?P<value>[^`\n]+))?`(?=[.,:;?)]*(?:\s|\Z)|=)"
# Quoted strings and indented lines (tables and commands) contain the user's text.
VERBATIM_PATTERNS = (r"(?<!\w)'[^\n]*?'(?!\w)", r'(?<!\w)"[^\n]*?"(?!\w)', r"^  .*")


def replace_parameters(message: str, flags: Mapping[str, str], arguments: Iterable[str] = ()) -> str:
    """Replace each backticked parameter in `message` by its entry in `flags`.

    `overwrite=True` becomes --overwrite, and `method="uniform"` becomes --method uniform. Text that repeats one of
    the command-line `arguments` is unchanged.
    """

    def format_flag(match: re.Match[str]) -> str:
        if match["name"] not in flags:
            return match[0]
        flag, value = flags[match["name"]], match["value"]
        return flag if value in (None, "True") else " ".join((flag, value.strip("'\"")))

    literals = [re.escape(text) for argument in arguments for text in (argument, argument.partition("=")[2])]
    patterns = [*(literal for literal in literals if "`" in literal), *VERBATIM_PATTERNS, PARAMETER_PATTERN]
    return re.sub("|".join(patterns), format_flag, message, flags=re.MULTILINE)


class FlagTranslatingCommand(TyperCommand):
    """A command whose errors and log records name its flags. Its parameters have the names of the Python call's."""

    def invoke(self, ctx: Any) -> Any:
        flags = {str(option.name): option.opts[0] for option in self.params if option.param_type_name == "option"}

        def translate_record(record: logging.LogRecord) -> bool:
            record.msg, record.args = replace_parameters(record.getMessage(), flags, sys.argv[1:]), None
            return True

        logger.addFilter(translate_record)
        try:
            return super().invoke(ctx)
        except FlowzooError as error:
            error.args = (replace_parameters(str(error), flags, sys.argv[1:]),)
            raise
        finally:
            logger.removeFilter(translate_record)
