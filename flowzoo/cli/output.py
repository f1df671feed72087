"""Prints results. They go to standard output; log messages and progress go to standard error."""

import sys

from flowzoo.utils.console import write_line


def print_result(*lines: str) -> None:
    """Print `lines` to standard output on rank zero."""
    write_line("\n".join(lines), sys.stdout)
