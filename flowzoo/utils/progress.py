"""Progress reporting: a `rich.progress` bar on a terminal, and periodic INFO records of the logger elsewhere."""

import logging
import sys
import threading
import time
from collections.abc import Generator, Iterable, Sequence
from contextlib import ContextDecorator
from datetime import timedelta
from typing import TYPE_CHECKING, NamedTuple, Self, TypeVar

from flowzoo.utils.console import BEFORE_WRITE_HOOKS, CONSOLE_LOCK, escape_surrogates, is_rank_zero
from flowzoo.utils.logs import console_handler, logger

if TYPE_CHECKING:
    from rich.progress import Progress

Item = TypeVar("Item")
DISPLAY_DELAY_SECONDS = 1  # Shorter tasks are not displayed.
REFRESH_INTERVAL_SECONDS = 0.2
MIN_LOG_INTERVAL_SECONDS, MAX_LOG_INTERVAL_SECONDS = 4, 60  # The interval is 1% of the elapsed time, within these.


class ProgressUpdate(NamedTuple):
    """The completed fraction of a task at a `time.monotonic` timestamp."""

    fraction: float
    timestamp: float


def format_duration(seconds: float) -> str:
    """Return `seconds` as H:MM:SS."""
    return str(timedelta(seconds=round(seconds)))


class ProgressTask(ContextDecorator):
    """Displays a block or a function as a task: its elapsed time, or its progress once that is reported."""

    def __init__(self, title: str) -> None:
        self.title, self.status, self.start_time = title, "", 0.0
        self.first_update: ProgressUpdate | None = None
        self.last_update: ProgressUpdate | None = None

    def __enter__(self) -> Self:
        self.start_time = time.monotonic()
        RENDERER.add_task(self)
        return self

    def __exit__(self, *_: object) -> None:
        RENDERER.remove_task(self)

    def update_progress(self, fraction: float | None, status: str = "") -> None:
        """Report the completed `fraction` in [0, 1], or None if the total is unknown. This performs no I/O."""
        self.status = status
        self.last_update = None if fraction is None else ProgressUpdate(fraction, time.monotonic())
        self.first_update = self.first_update or self.last_update

    def format_status(self) -> str:
        """Return the percentage and the remaining time, or the elapsed time if there is no estimate."""
        first, last = self.first_update, self.last_update
        if first and last and last.fraction > first.fraction:
            remaining = (last.timestamp - first.timestamp) * (1 - last.fraction) / (last.fraction - first.fraction)
            return f"{last.fraction:.0%}  {format_duration(remaining)} left  {self.status}".rstrip()
        return f"{format_duration(time.monotonic() - self.start_time)}  {self.status}".rstrip()


class ProgressRenderer:
    """Displays the active tasks from a background thread, so that a long blocking call still produces output."""

    def __init__(self) -> None:
        self.tasks: list[ProgressTask] = []
        self.stop_event = threading.Event()
        self.progress: Progress | None = None
        self.last_output_time = 0.0

    def add_task(self, task: ProgressTask) -> None:
        with CONSOLE_LOCK:
            self.tasks.append(task)
            if len(self.tasks) == 1 and is_rank_zero():
                self.stop_event, self.last_output_time = threading.Event(), time.monotonic()
                threading.Thread(target=self.run_refresh_loop, args=[self.stop_event], daemon=True).start()

    def remove_task(self, task: ProgressTask) -> None:
        with CONSOLE_LOCK:
            if task in self.tasks:
                self.tasks.remove(task)
            if not self.tasks:
                self.stop_event.set()
                self.clear_bar()

    def clear_bar(self) -> None:
        """Erase the bar before other output, and restart the log interval."""
        self.last_output_time = time.monotonic()
        if self.progress:
            self.progress.stop()
            self.progress = None

    def run_refresh_loop(self, stop_event: threading.Event) -> None:
        while not stop_event.wait(REFRESH_INTERVAL_SECONDS):
            with CONSOLE_LOCK:
                tasks = [task for task in self.tasks if time.monotonic() - task.start_time >= DISPLAY_DELAY_SECONDS]
                if not (tasks and logger.isEnabledFor(logging.INFO)):
                    continue
                if console_handler in logger.handlers and sys.stderr.isatty():
                    self.render_bar(tasks)
                else:
                    self.log_status_if_due(tasks)

    def log_status_if_due(self, tasks: Sequence[ProgressTask]) -> None:
        now = time.monotonic()
        interval = min(max((now - tasks[0].start_time) / 100, MIN_LOG_INTERVAL_SECONDS), MAX_LOG_INTERVAL_SECONDS)
        if now - self.last_output_time >= interval:
            logger.info("%s  %s", tasks[-1].title, tasks[-1].format_status())
            self.last_output_time = now

    def render_bar(self, tasks: Sequence[ProgressTask]) -> None:
        """Render all tasks on one line. Redrawing several lines would erase the output of other libraries."""
        *parents, task = tasks
        prefix = "".join(
            f"{parent.title} {update.fraction:.0%}: " for parent in parents if (update := parent.last_update)
        )
        self.progress = self.progress or create_rich_progress()
        for task_id in self.progress.task_ids:  # `update` cannot reset the total to None.
            self.progress.remove_task(task_id)
        last = task.last_update
        self.progress.add_task(
            escape_surrogates(prefix + task.title),
            total=100 if last else None,
            completed=round(100 * last.fraction) if last else 0,
            status=task.format_status(),
        )


def create_rich_progress() -> "Progress":
    """Return a started, transient display on standard error that interprets no markup."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    progress = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=12),
        TextColumn("{task.fields[status]}", markup=False),
        console=Console(stderr=True),
        transient=True,
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    progress.start()
    return progress


RENDERER = ProgressRenderer()
BEFORE_WRITE_HOOKS.append(RENDERER.clear_bar)


def track_progress(items: Iterable[Item], total: int, title: str) -> Generator[Item, None, None]:
    """Yield `total` items as a progress task. Close a generator that a variable holds: a traceback keeps it alive."""
    with ProgressTask(title) as task:
        for index, item in enumerate(items):
            task.update_progress(index / total)
            yield item
