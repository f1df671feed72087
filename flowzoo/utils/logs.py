"""The `flowzoo` logger. It passes records on rank zero only, and by default writes them to standard error."""

import logging
import sys

from flowzoo.utils.console import CONSOLE_LOCK, escape_surrogates, is_rank_zero, write_line


class ConsoleHandler(logging.Handler):
    """Writes records to the current `sys.stderr` without corrupting a progress bar."""

    def createLock(self) -> None:
        # The progress thread logs while it holds CONSOLE_LOCK, so a second lock could deadlock.
        self.lock = CONSOLE_LOCK

    def emit(self, record: logging.LogRecord) -> None:
        write_line(self.format(record), sys.stderr)


def prepare_record(record: logging.LogRecord) -> bool:
    """Escape file names that no handler could encode, and return whether this rank logs."""
    record.msg, record.args = escape_surrogates(record.getMessage()), ()
    return is_rank_zero()


logger, console_handler = logging.getLogger("flowzoo"), ConsoleHandler()
logger.addFilter(prepare_record)
# The application may have configured the logger before it imported flowzoo.
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
if not logger.handlers:
    logger.addHandler(console_handler)
    logger.propagate = False
