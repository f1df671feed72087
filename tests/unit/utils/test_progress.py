"""Progress output and the configuration of the `flowzoo` logger."""

import io
import logging
import os
import pty
import subprocess
import sys
import threading
import time

import pytest

from flowzoo.utils import progress
from flowzoo.utils.logs import logger
from flowzoo.utils.progress import ProgressTask
from tests.support.runs import run_process


@pytest.fixture
def short_intervals(monkeypatch):
    monkeypatch.setattr(progress, "DISPLAY_DELAY_SECONDS", 0.1)
    monkeypatch.setattr(progress, "REFRESH_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(progress, "MIN_LOG_INTERVAL_SECONDS", 0.1)


def wait_for_text(stream, text, timeout_seconds=20):
    deadline = time.monotonic() + timeout_seconds
    while text not in stream.getvalue():
        assert time.monotonic() < deadline, stream.getvalue()
        time.sleep(0.01)


def run_on_terminal(code):
    """Return the standard output of `code`, and what it writes to a pseudo-terminal as standard error."""
    controller, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    process = subprocess.run(
        [sys.executable, "-c", code], stdout=subprocess.PIPE, stderr=terminal, env=environment, timeout=60, check=True
    )
    os.write(terminal, b"end")
    output = b""
    while not output.endswith(b"end"):
        output += os.read(controller, 2**16)
    os.close(controller)
    os.close(terminal)
    return process.stdout, output.removesuffix(b"end")


def test_only_long_tasks_are_logged_and_the_thread_exits(monkeypatch, short_intervals):
    monkeypatch.setattr(sys, "stderr", stream := io.StringIO())
    initial_threads = set(threading.enumerate())
    with ProgressTask("Outer"):
        with ProgressTask("Short"):
            pass
        wait_for_text(stream, "Outer  0:00:0")
        with ProgressTask("Inner") as task:
            task.update_progress(0)
            task.update_progress(0.5, "half")
            wait_for_text(stream, "Inner  50%  0:00:00 left  half")
    assert "Short" not in stream.getvalue()
    for thread in set(threading.enumerate()) - initial_threads:
        thread.join(5)
        assert not thread.is_alive()


def test_remaining_time_is_extrapolated_from_the_first_update():
    task = ProgressTask("Resumed")
    task.first_update, task.last_update = progress.ProgressUpdate(0.5, 100), progress.ProgressUpdate(0.6, 120)
    assert task.format_status() == "60%  0:01:20 left"


def test_terminal_bar_ignores_markup_and_restores_the_cursor():
    stdout, terminal_output = run_on_terminal("""
import time
from flowzoo.cli.output import print_result
from flowzoo.utils.progress import RENDERER, ProgressTask
with ProgressTask("[red]title {0} :smile:") as task:
    task.update_progress(0.5, "[/bold]")
    while not RENDERER.progress:
        time.sleep(0.05)
    print_result("result")
""")
    assert stdout == b"result\n" and b"[red]title {0} :smile:" in terminal_output and b"[/bold]" in terminal_output
    assert terminal_output.rfind(b"\x1b[?25h") > terminal_output.rfind(b"\x1b[?25l") >= 0


def test_warning_level_set_before_import_silences_messages_and_bars():
    _, terminal_output = run_on_terminal("""
import logging, sys, time
logging.getLogger("flowzoo").setLevel(logging.WARNING)
from flowzoo.utils import progress
progress.DISPLAY_DELAY_SECONDS, progress.REFRESH_INTERVAL_SECONDS = 0, 0.01
with progress.ProgressTask("title"):
    progress.logger.info("hidden")
    time.sleep(0.3)
    progress.logger.warning("visible")
assert "rich" not in sys.modules
""")
    assert terminal_output == b"visible\r\n"


def test_replacing_the_handler_redirects_messages_and_progress(monkeypatch, short_intervals, capsys):
    monkeypatch.setattr(logger, "handlers", [logging.StreamHandler(stream := io.StringIO())])
    with ProgressTask("Task"):
        logger.info("message")
        wait_for_text(stream, "Task  0:00:0")
    assert "message\n" in stream.getvalue() and capsys.readouterr().err == ""


def test_propagation_to_the_root_logger_survives_lazy_imports():
    code = """
import logging, sys, flowzoo
logging.basicConfig(stream=sys.stdout)
logging.getLogger("flowzoo").handlers.clear()
logging.getLogger("flowzoo").propagate = True
from flowzoo.utils.logs import logger
logger.info("message")
"""
    process = run_process("-c", code)
    assert (process.stdout, process.stderr) == ("INFO:flowzoo:message\n", "")


def test_nonzero_ranks_emit_no_records(monkeypatch):
    monkeypatch.setattr(logger, "handlers", [logging.StreamHandler(stream := io.StringIO())])
    monkeypatch.setenv("RANK", "1")
    logger.warning("message")
    assert stream.getvalue() == ""
