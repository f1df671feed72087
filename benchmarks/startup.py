"""The time of `data inspect`, and of `train` until it starts training, beside that of importing torch and Lightning."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.common import measure_process, print_table
from benchmarks.interfaces import FLOWZOO


def measure_command(*command: object) -> tuple[float, float]:
    """Return the wall-clock and CPU seconds of `command`."""
    process = measure_process(*command)
    return process.seconds, process.cpu_seconds


def measure_preparation(images: Path, source: Path) -> tuple[float, float]:
    """Return the same for the `train` command of the checkout `source`, up to the message before its first step."""
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(source.resolve())}
    command = [*FLOWZOO, "train", "images", f"data.path={images.resolve()}"]
    with tempfile.TemporaryDirectory() as directory:
        start_time = time.monotonic()
        process = subprocess.Popen(command, cwd=directory, env=environment, stderr=subprocess.PIPE, text=True)
        if not any(line.startswith("Training ") for line in process.stderr):
            raise subprocess.CalledProcessError(process.wait(), command)
        seconds = time.monotonic() - start_time
        process.kill()
        usage = os.wait4(process.pid, 0)[2]
    return seconds, usage.ru_utime + usage.ru_stime


def compare_startup_times(images: Path, others: list[Path], baseline: Path | None, repeats: int) -> None:
    jobs = {
        f"`import {name}`": partial(measure_command, sys.executable, "-c", f"import {name}")
        for name in ("torch", "lightning")
    }
    for path in (images, *others):
        jobs[f"`data inspect {path.name}`"] = partial(measure_command, *FLOWZOO, "data", "inspect", path)
    jobs["`train images`, before the first step"] = partial(measure_preparation, images, Path(__file__).parent.parent)
    if baseline:
        jobs["the same in the baseline"] = partial(measure_preparation, images, baseline)
    rounds = [[job() for job in jobs.values()] for _ in range(repeats)]
    medians = [list(map(statistics.median, zip(*runs, strict=True))) for runs in zip(*rounds, strict=True)]
    rows = [[name, *times, times[1] / medians[0][1]] for name, times in zip(jobs, medians, strict=True)]
    print_table(["command", "s", "CPU, s", "CPU, times torch's"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="images in any form that flowzoo reads")
    parser.add_argument("others", type=Path, nargs="*", help="more data to inspect, such as an array and a table")
    parser.add_argument("--baseline", type=Path, help="the checkout of another version of flowzoo")
    parser.add_argument("--repeats", type=int, default=3)
    compare_startup_times(**vars(parser.parse_args()))
