"""Graceful shutdown on SIGINT, SIGTERM and SIGUSR1."""

import signal
import threading
from typing import Any

from lightning.pytorch import Callback, Trainer

from flowzoo.methods.base import Method
from flowzoo.utils.logs import logger

STOP_SIGNAL_NAMES = ("SIGINT", "SIGTERM", "SIGUSR1")


class StopOnSignal(Callback):
    """Stops all ranks after the current step when any rank receives a stop signal.

    Attributes:
        stop_signal: The highest signal number that any rank received, or 0.
    """

    def __init__(self, method: Method) -> None:
        self.method, self.local_signal, self.stop_signal = method, 0, 0
        self.previous_handlers: dict[int, Any] = {}

    def on_fit_start(self, trainer: Any, *_: Any) -> None:
        # Lightning's handler has no option to disable it. It saves no checkpoint, can deadlock the ranks, and
        # synchronizes with the GPU at each step.
        trainer._signal_connector.register_signal_handlers = lambda: None
        trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None
        if threading.current_thread() is threading.main_thread():
            stop_signals = (member for member in signal.Signals if member.name in STOP_SIGNAL_NAMES)
            self.previous_handlers = {member: signal.signal(member, self.handle_signal) for member in stop_signals}

    def restore_handlers(self) -> None:
        """Reinstall the signal handlers from before `Trainer.fit`."""
        for signal_number, handler in self.previous_handlers.items():
            signal.signal(signal_number, handler)

    def handle_signal(self, signal_number: int, _frame: object) -> None:
        """Record the signal for the end of the step."""
        self.local_signal = signal_number
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # A second SIGINT terminates the process immediately.

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self.stop_signal = int(self.method.all_reduce_max(self.local_signal))
        if self.stop_signal:
            logger.info("Stopping: saving a checkpoint.")
            trainer.should_stop = True

    def on_train_end(self, *_: Any) -> None:
        self.stop_signal = int(
            self.method.all_reduce_max(self.local_signal)
        )  # A signal may arrive during the last evaluation.
