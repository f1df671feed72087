"""The `table` recipe and its distillation beside TabularARGN, each on one core and with its defaults.

mostlyai-engine 2.7.3, and ctgan 0.12.1 for `--peers ctgan tvae`, go in a separate environment.
"""

import argparse
import json
import os
import subprocess
import time
from pathlib import Path

import pandas as pd
import torch

import flowzoo
from benchmarks.common import print_table, time_module

SCORES = ("shape_error", "detection", "utility", "closer_to_train", "near_copies")


def measure_throughput(run: Path) -> float:
    model, start_time = flowzoo.load(run), time.monotonic()
    model.sample(100_000)
    return 100_000 / (time.monotonic() - start_time)


def main(train: Path, test: Path, target: str, python: Path, peers: list[str], recipes: list[str], out: Path) -> None:
    out.mkdir(parents=True)
    torch.set_num_threads(1)
    timings: dict[str, tuple[float, float]] = {}

    for peer in peers:
        command = [python, Path(__file__).with_name("table_peers.py"), peer, train, out / f"{peer}.csv"]
        stdout = subprocess.check_output(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, text=True)
        timings[peer] = tuple(json.loads(stdout.splitlines()[-1]).values())
    for recipe in recipes:
        keys = [f"teacher={out / 'table'}"] if recipe == "distill" else [f"data.path={train}", f"data.target={target}"]
        seconds = time_module("flowzoo", "train", recipe, *keys, "--out", out / recipe)
        time_module("flowzoo", "sample", out / recipe, "-n", len(pd.read_csv(train)), "--out", out / f"{recipe}.csv")
        timings[recipe] = seconds, measure_throughput(out / recipe)
    names = [*peers, *recipes]
    scored = flowzoo.evaluate(*(out / f"{name}.csv" for name in names), data=train, holdout=test, target=target)
    scored = scored if isinstance(scored, list) else [scored]
    rows = [[name, *timings[name], *map(scores.get, SCORES)] for name, scores in zip(names, scored, strict=True)]
    real = ["real rows", None, None, *map(scored[0]["real"].get, SCORES)]
    print_table(["model", "fit, s", "rows per second", *(name.replace("_", " ") for name in SCORES)], [*rows, real])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, help="a CSV file")
    parser.add_argument("test", type=Path)
    parser.add_argument("--target", required=True)
    parser.add_argument("--python", type=Path, help="the Python of the peers' environment")
    parser.add_argument("--peers", nargs="*", default=["argn"], choices=["argn", "ctgan", "tvae"])
    parser.add_argument("--recipes", nargs="*", default=["table", "distill"])
    parser.add_argument("--out", type=Path, required=True, help="a new directory for the models and samples")
    main(**vars(parser.parse_args()))
