"""Terminates a process whose peers have died. A collective would block for its 30-minute timeout."""

import os
import sys
import threading
import time
from typing import Any

from lightning.pytorch import Callback, Trainer
from torch.distributed import Store

from flowzoo.training.distributed.context import DistributedContext, open_rendezvous_store

HEARTBEAT_INTERVAL_SECONDS, HEARTBEAT_TIMEOUT_SECONDS = 0.5, 40
TIMEOUT_AFTER_ERROR_SECONDS = 2.5


class Heartbeat(Callback):
    """Each rank increments a counter in the rendezvous store, and monitors the counters of all ranks.

    The monitor has its own thread, because a store request blocks while the store's host is unresponsive.
    """

    def __init__(self) -> None:
        self.threads: list[threading.Thread] = []
        self.stopped = threading.Event()
        self.counters: list[bytes] = []
        self.rank, self.timeout_seconds = 0, float(HEARTBEAT_TIMEOUT_SECONDS)

    def on_fit_start(self, trainer: Trainer, *_: Any) -> None:
        if trainer.world_size == 1:
            return
        self.rank, self.counters = trainer.global_rank, [b""] * trainer.world_size
        store = open_rendezvous_store(DistributedContext(self.rank, trainer.world_size))
        self.threads = [
            threading.Thread(target=self.exchange_counters, args=(store,), daemon=True),
            threading.Thread(target=self.monitor_counters, daemon=True),
        ]
        for thread in self.threads:
            thread.start()

    def exchange_counters(self, store: Store) -> None:
        """Increment this rank's counter and read all counters, until stopped."""
        keys = [str(rank) for rank in range(len(self.counters))]
        try:
            while not self.stopped.is_set():
                store.add(keys[self.rank], 1)
                self.counters = store.multi_get(keys)
                self.stopped.wait(HEARTBEAT_INTERVAL_SECONDS)
        except RuntimeError:  # The store's host has closed the connection.
            self.terminate_process()

    def monitor_counters(self) -> None:
        """Terminate the process if any rank's counter is unchanged for `timeout_seconds`."""
        # Polls are counted, not timed, so suspending all ranks together causes no timeout.
        previous, missed_polls = self.counters, [0] * len(self.counters)
        while not self.stopped.wait(HEARTBEAT_INTERVAL_SECONDS):
            current = self.counters
            missed_polls = [
                count + 1 if old == new else 0 for count, old, new in zip(missed_polls, previous, current, strict=True)
            ]
            previous = current
            if max(missed_polls) * HEARTBEAT_INTERVAL_SECONDS >= self.timeout_seconds:
                self.terminate_process()

    def terminate_process(self) -> None:
        """Exit with status 1 and a message, unless the heartbeat was stopped."""
        if not self.stopped.is_set():
            advice = "The same command with the same --out resumes from the last checkpoint."
            print(f"Error: rank {self.rank} has lost another process of the run. {advice}", file=sys.stderr, flush=True)
            os._exit(1)  # The main thread may be blocked in a collective.

    def stop_threads(self) -> None:
        """Stop and join the heartbeat threads."""
        self.stopped.set()
        for thread in self.threads:
            thread.join(TIMEOUT_AFTER_ERROR_SECONDS)

    def on_fit_end(self, trainer: Trainer, *_: Any) -> None:
        trainer.strategy.barrier()  # Rank 0 may still be writing, and is monitored until it has finished.
        self.stop_threads()
        trainer.strategy.barrier()  # The store's host must outlive the other ranks' last requests.

    def on_exception(self, trainer: Trainer, module: Any, exception: BaseException) -> None:
        if self.threads and isinstance(exception, RuntimeError):
            # If a lost peer caused the error, the monitor's message replaces the traceback.
            self.timeout_seconds = TIMEOUT_AFTER_ERROR_SECONDS
            time.sleep(TIMEOUT_AFTER_ERROR_SECONDS + 3 * HEARTBEAT_INTERVAL_SECONDS)
        self.stop_threads()
