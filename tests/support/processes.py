"""CLI processes that tests can signal. They fork from a server that has already imported the libraries."""

import multiprocessing
import os
import random
import signal
import socket
import sys
import time
from pathlib import Path

import torch

FORK_CONTEXT = multiprocessing.get_context("forkserver")
FORK_CONTEXT.set_forkserver_preload(
    [
        "flowzoo.cli.main",
        "flowzoo.runs.run_callbacks",
        "flowzoo.methods.distillation.method",
        "flowzoo.modalities.table.datamodule",
        "flowzoo.modalities.table.reporter",
        "sklearn.datasets",
        "torch._dynamo",
    ]
)


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_cli(arguments, environment, working_directory, log_path):
    from flowzoo.cli.main import main

    os.chdir(working_directory)
    os.environ.update(environment)
    os.dup2(os.open(log_path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    sys.argv = ["flowzoo", *map(str, arguments)]
    main()


def make_torchrun_environment(rank, world_size):
    """Return torchrun's variables for one node."""
    ranks = {"RANK": rank, "LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": world_size, "WORLD_SIZE": world_size}
    return {"TORCHELASTIC_RUN_ID": 0, **ranks}


def make_srun_environment(rank, world_size):
    """Return srun's variables for one task per node."""
    return {
        "SLURM_NTASKS": world_size,
        "SLURM_NNODES": world_size,
        "SLURM_STEP_ID": 0,
        "SLURM_STEP_NUM_TASKS": world_size,
        "SLURM_STEP_NUM_NODES": world_size,
        "SLURM_STEP_TASKS_PER_NODE": f"1(x{world_size})",
        "SLURM_STEP_NODELIST": "127.0.0.1",
        "SLURM_PROCID": rank,
        "SLURM_NODEID": rank,
        "SLURM_LOCALID": 0,
    }


class Job:
    """One process for each rank, with the environment variables that `launcher` returns."""

    def __init__(self, *arguments, ranks=1, launcher=make_torchrun_environment, working_directories=None):
        rendezvous = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": find_free_port()}
        self.log_paths, self.processes = [Path(f"rank-{rank}.log").absolute() for rank in range(ranks)], []
        for rank, log_path in enumerate(self.log_paths):
            variables = rendezvous | launcher(rank, ranks) if ranks > 1 else {}
            environment = os.environ | {name: str(value) for name, value in variables.items()}
            directory = working_directories[rank] if working_directories else Path.cwd()
            process_arguments = arguments, environment, directory, log_path
            self.processes.append(FORK_CONTEXT.Process(target=run_cli, args=process_arguments, daemon=True))
            self.processes[-1].start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()

    def wait_until(self, condition, timeout_seconds=120, poll_interval_seconds=0.002):
        """Wait for `condition`. Returns False if rank 0 exits first."""
        deadline = time.monotonic() + timeout_seconds
        while not condition():
            assert time.monotonic() < deadline, self.read_stderr()
            if not self.processes[0].is_alive():
                return False
            time.sleep(poll_interval_seconds)
        return True

    def send_signal(self, signal_number, rank=0):
        if self.processes[rank].is_alive():
            os.kill(self.processes[rank].pid, signal_number)

    def wait_for_exit_codes(self, timeout_seconds=120):
        for process in self.processes:
            process.join(timeout_seconds)
        return [process.exitcode for process in self.processes]

    def read_stderr(self):
        return "".join(path.read_text() for path in self.log_paths if path.exists())


def run_job(*arguments, **options):
    """Run a job, assert that all ranks exit with status 0, and return their standard error."""
    with Job(*arguments, **options) as job:
        assert set(job.wait_for_exit_codes()) == {0}, job.read_stderr()
        return job.read_stderr()


def load_run_state(run_directory):
    """Return the weights, EMA weights, optimizer states and selected model of a finished run."""
    checkpoint = torch.load(Path(run_directory, "checkpoints/last.ckpt"), weights_only=True)
    optimizer_states = [optimizer["state"] for optimizer in checkpoint["optimizer_states"]]
    model_bytes = torch.tensor(list(Path(run_directory, "model/model.safetensors").read_bytes()))
    return [checkpoint["state_dict"], checkpoint["flowzoo"]["model"]["weights"], optimizer_states, model_bytes]


def kill_repeatedly(arguments, run_directory, ranks, kills, seed=0):
    """Send SIGKILL to a random rank `kills` times, every second time during a save, then finish the run.

    Returns:
        The number of kills, how many left a partial file, and the longest time in seconds until all ranks had exited.
    """
    rng, checkpoint = random.Random(seed), Path(run_directory, "checkpoints/last.ckpt")
    kill_count, interrupted_save_count, max_exit_seconds = 0, 0, 0.0

    def get_checkpoint_mtime():
        return checkpoint.stat().st_mtime_ns if checkpoint.exists() else 0

    def list_partial_files():
        return [*checkpoint.parent.glob(".partial-*-*"), *Path(run_directory).glob("model/.partial-*-*")]

    for index in range(kills):
        previous_mtime = get_checkpoint_mtime()
        with Job(*arguments, "--out", run_directory, ranks=ranks) as job:
            job.wait_until(lambda previous_mtime=previous_mtime: get_checkpoint_mtime() != previous_mtime)
            time.sleep(rng.uniform(0, 0.15))
            if index % 2:
                job.wait_until(list_partial_files, poll_interval_seconds=1e-4)
            job.send_signal(signal.SIGKILL, 0 if index % 2 else rng.randrange(ranks))
            kill_time = time.monotonic()
            exit_codes = job.wait_for_exit_codes()
            assert None not in exit_codes and "Traceback" not in job.read_stderr(), job.read_stderr()
            kill_count += -signal.SIGKILL in exit_codes
            interrupted_save_count += bool(list_partial_files())
            max_exit_seconds = max(max_exit_seconds, time.monotonic() - kill_time)
    run_job(*arguments, "--out", run_directory, ranks=ranks)
    return kill_count, interrupted_save_count, max_exit_seconds
