"""Kill runs at random times and compare them with uninterrupted ones; then track a long run's memory."""

import argparse
import contextlib
import os
import tempfile
from pathlib import Path

import torch

from benchmarks.common import print_table
from tests.support.processes import Job, kill_repeatedly, load_run_state, run_job
from tests.support.runs import TINY, format_overrides
from tests.support.tables import make_people_table

RUNS = {
    "quickstart": TINY | {"network.dropout": 0.1, "eval.n": 32, "eval.every": 150, "train.steps": 1000},
    "distill": {"teacher": "teacher", "method.warm_start": 0.3, "eval.n": 32, "eval.every": 150, "train.steps": 700},
    "itgan": {"data.path": "people.csv", "train.steps": 360, "train.batch_size": 16, "eval.n": 64, "eval.every": 120},
}


def benchmark_kills(count: int) -> None:
    make_people_table(400).to_csv("people.csv", index=False)
    run_job("train", "quickstart", *format_overrides(TINY), "train.steps=200", "sample.steps=4", "--out", "teacher")
    rows = []
    for recipe, settings in RUNS.items():
        arguments = ["train", recipe, *format_overrides(settings), "train.save_every=7", "trainer.accelerator=cpu"]
        for ranks in (1, 2):
            run_job(*arguments, "--out", uninterrupted := f"{recipe}-{ranks}", ranks=ranks)
            kill_count, write_kill_count, max_exit_seconds = kill_repeatedly(
                arguments, f"{uninterrupted}-resumed", ranks, count
            )
            torch.testing.assert_close(
                load_run_state(f"{uninterrupted}-resumed"), load_run_state(uninterrupted), atol=0, rtol=0
            )
            rows.append([recipe, ranks, kill_count, write_kill_count, max_exit_seconds if ranks > 1 else None, "yes"])
    print_table(["recipe", "processes", "kills", "during a write", "peer exit, s", "bit-identical"], rows)


def benchmark_memory(steps: int) -> None:
    settings = TINY | {"train.steps": steps, "train.save_every": steps // 10, "eval.n": 256, "eval.every": steps // 20}
    rows = []
    with Job("train", "quickstart", *format_overrides(settings), "--out", "long") as job:
        for step in range(steps // 10, steps, steps // 5):
            job.wait_until(
                Path(f"long/checkpoints/step-{step}.ckpt").exists, timeout_seconds=3600, poll_interval_seconds=0.2
            )
            pages = int(Path(f"/proc/{job.processes[0].pid}/statm").read_text().split()[1])
            rows.append([step, round(pages * os.sysconf("SC_PAGE_SIZE") / 1e6)])
        assert job.wait_for_exit_codes(3600) == [0]
    print_table(["step", "resident MB"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--steps", type=int, default=20_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory, contextlib.chdir(temporary_directory):
        benchmark_kills(options.kills)
        benchmark_memory(options.steps)
