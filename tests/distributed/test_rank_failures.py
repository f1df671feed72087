"""A signal, a hang or mismatched inputs on one rank stops all ranks."""

import signal
from pathlib import Path

import numpy as np
import pytest

import flowzoo
from tests.support.processes import Job, make_srun_environment
from tests.support.runs import format_overrides
from tests.support.short_runs import ENDLESS_RUN_ARGUMENTS, LAST_CHECKPOINT, SHORT_RUN

pytestmark = pytest.mark.distributed


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, pytest.param(signal.SIGUSR1, marks=pytest.mark.slow)])
def test_signal_to_one_slurm_task_saves_and_stops_all_ranks(signal_number):
    with Job(*ENDLESS_RUN_ARGUMENTS, ranks=2, launcher=make_srun_environment) as job:
        job.wait_until(LAST_CHECKPOINT.exists)
        job.send_signal(signal_number, rank=1)
        assert job.wait_for_exit_codes(60) == [128 + signal_number] * 2, job.read_stderr()
        assert f"Stopped at step {flowzoo.load(LAST_CHECKPOINT).metadata.step:,}." in job.read_stderr()


@pytest.mark.slow
def test_heartbeat_timeout_terminates_remaining_ranks():
    Path("short_timeout.py").write_text(
        "from flowzoo.callbacks import heartbeat\nheartbeat.HEARTBEAT_TIMEOUT_SECONDS = 2"
    )
    with Job(*ENDLESS_RUN_ARGUMENTS, "--plugin", "short_timeout.py", ranks=2) as job:
        job.wait_until(LAST_CHECKPOINT.exists)
        job.send_signal(signal.SIGSTOP, rank=1)  # Its connections stay open, as those of a node without power do.
        job.processes[0].join(30)
        assert job.processes[0].exitcode == 1 and "lost another process" in job.read_stderr()


def test_ranks_with_different_data_are_rejected():
    for index, node in enumerate("ab"):
        Path(node).mkdir()
        np.save(f"{node}/x.npy", np.arange(100.0) + index)
    with Job(
        "train",
        "tensors",
        "data.path=x.npy",
        *format_overrides(SHORT_RUN),
        ranks=2,
        working_directories=[Path("a").absolute(), Path("b").absolute()],
    ) as job:
        assert job.wait_for_exit_codes() == [1, 1] and "do not all see the same data" in job.read_stderr()
