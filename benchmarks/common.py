"""Helpers of the benchmarks. Importing torch here would add to a child process's peak memory."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from flowzoo.reporting.metric_tables import format_number

RESNET, DINOV2 = "resnet18.a1_in1k@64", "vit_small_patch14_dinov2.lvd142m@56"


class ProcessMeasurement(NamedTuple):
    seconds: float
    gigabytes: float
    stdout: str
    cpu_seconds: float


def measure_process(*command: object, **variables: object) -> ProcessMeasurement:
    """Run a command on one core, with `variables` added to its environment."""
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | {name: str(value) for name, value in variables.items()}
    start_time = time.monotonic()
    process = subprocess.Popen([*map(str, command)], env=environment, stdout=subprocess.PIPE, text=True)
    stdout, (_, status, usage) = process.stdout.read(), os.wait4(process.pid, 0)
    if status:
        raise subprocess.CalledProcessError(status, process.args)
    gigabytes = usage.ru_maxrss * 1024 / 1e9  # Linux counts in KiB.
    return ProcessMeasurement(time.monotonic() - start_time, gigabytes, stdout, usage.ru_utime + usage.ru_stime)


def time_module(*arguments: object) -> float:
    """Run `python -m ARGUMENTS` and return the process's duration in seconds."""
    return measure_process(sys.executable, "-m", *arguments).seconds


def get_or_compute(cache_file: Path, job: Callable[[], Any], wait: bool = True) -> Any:
    """Return the result of `job`, cached in `cache_file`. Without `wait`, return None if it is locked."""
    try:
        with FileLock(f"{cache_file}.lock", timeout=-1 if wait else 0):
            if not cache_file.exists():
                cache_file.write_text(json.dumps(job()))
    except Timeout:
        return None
    return json.loads(cache_file.read_text())


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print(
            "|",
            " | ".join(format_number(float(f"{cell:.3g}") if isinstance(cell, float) else cell) for cell in row),
            "|",
        )
    print(flush=True)
