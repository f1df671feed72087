"""Synchronized writes to standard output and standard error, from rank zero only."""

import os
import threading
from collections.abc import Callable
from typing import TextIO

# Held during every write. A progress bar is drawn from another thread.
CONSOLE_LOCK = threading.RLock()
BEFORE_WRITE_HOOKS: list[Callable[[], None]] = []


def is_rank_zero() -> bool:
    """Return whether this process has global rank zero, according to the launcher's environment variables."""
    names = ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID")
    return all(os.environ.get(name, "0") == "0" for name in names)


def escape_surrogates(text: str) -> str:
    """Return `text` with backslash escapes for the bytes of a file name that are not UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def write_line(text: str, stream: TextIO) -> None:
    """Write `text` and a newline to `stream` on rank zero, after any progress bar is erased."""
    if is_rank_zero():
        with CONSOLE_LOCK:
            for hook in BEFORE_WRITE_HOOKS:
                hook()
            print(escape_surrogates(text), file=stream, flush=True)
