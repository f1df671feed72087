"""Time to quality: the `images` recipe with a fifth of torchcfm's training time, at 16 NFE.

Each run has one core, and no labels. Finished runs in `--out` are reused, so the benchmark can be resumed, and a second
process with the same arguments shares its work. The peer comes with the `dev` extra.
"""

import argparse
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch

import flowzoo
from benchmarks.common import DINOV2, RESNET, get_or_compute, print_table, time_module

PEER, PEER_SECONDS, TIME_DIVISOR = "benchmarks.torchcfm_peer", 480, 5
LEARNING_RATES, SEARCH_SECONDS = (5e-4, 1e-3, 3e-3), 100
STARTUP_SECONDS = 9  # subtracted from flowzoo's budget, since it also imports Lightning and writes a report


def select_peer_lr(data: Path, out: Path) -> float:
    """Choose the peer's learning rate by short runs, scored against the training images."""
    distances = {}
    for lr in LEARNING_RATES:
        stem = out / f"search-{lr}"
        if not Path(f"{stem}.npz").exists():
            time_module(PEER, "train", data, stem, "--seconds", SEARCH_SECONDS, "--lr", lr)
            time_module(PEER, "sample", f"{stem}-{SEARCH_SECONDS}.pt", f"{stem}.npz", "-n", 320)
        distances[lr] = flowzoo.evaluate(f"{stem}.npz", data=np.load(data)["arr_0"][:1000], features=RESNET)["fd"]
    print(f"The peer's FD by learning rate: {distances}", file=sys.stderr)
    return min(distances, key=distances.__getitem__)


def run_peer(data: Path, out: Path, lr: float, seed: int, lengths: list[int]) -> dict[str, list[float]]:
    stem, checkpoint_times = out / f"torchcfm-{seed}", [PEER_SECONDS * length for length in lengths]
    time_module(PEER, "train", data, stem, "--lr", lr, "--seed", seed, "--seconds", *checkpoint_times)
    sample = partial(time_module, PEER, "sample")
    return {
        f"{stem.name}-{seconds}": [seconds, sample(f"{stem}-{seconds}.pt", f"{stem}-{seconds}.npz")]
        for seconds in checkpoint_times
    }


def run_flowzoo(data: Path, out: Path, seed: int, length: int) -> dict[str, list[float]]:
    seconds = length * PEER_SECONDS // TIME_DIVISOR
    run, budget = out / f"flowzoo-{seed}-{seconds}", f"train.minutes={(seconds - STARTUP_SECONDS) / 60}"
    training = time_module(
        "flowzoo", "train", "images", f"data.path={data}", budget, f"seed={seed}", "eval=null", "--out", run
    )
    return {
        run.name: [training, time_module("flowzoo", "sample", run, "-n", 1000, "--steps", 16, "--out", f"{run}.npz")]
    }


def sample_at_lower_nfe(out: Path) -> dict[str, list[float | None]]:
    """Sample the first seed's two models at lower NFE, to compare their speed at equal FD."""
    times: dict[str, list[float | None]] = {}
    for nfe in (2, 4, 8):
        flowzoo_run, peer_run = f"flowzoo-0-{PEER_SECONDS // TIME_DIVISOR}", f"torchcfm-0-{PEER_SECONDS}"
        command = [
            "flowzoo",
            "sample",
            out / flowzoo_run,
            "-n",
            1000,
            "--steps",
            nfe,
            "--out",
            out / f"{flowzoo_run}-{nfe}.npz",
        ]
        times[f"{flowzoo_run}-{nfe}"] = [None, time_module(*command)]
        command = [PEER, "sample", out / f"{peer_run}.pt", out / f"{peer_run}-{nfe}.npz", "--steps", nfe]
        times[f"{peer_run}-{nfe}"] = [None, time_module(*command)]
    return times


def main(train: Path, test: Path, seeds: int, longer: bool, calls: bool, lr: float | None, out: Path) -> None:
    torch.set_num_threads(1)
    out.mkdir(parents=True, exist_ok=True)
    if not (data := out / "train.npz").exists():
        np.savez(data, flowzoo.ImageData(train, holdout=0).train_dataset.values)
    lr, jobs = lr or get_or_compute(out / "peer-lr.json", partial(select_peer_lr, data, out)), {}
    for seed in range(seeds):
        lengths = [1, 3] if longer and seed == 0 else [1]
        jobs[f"peer-{seed}"] = partial(run_peer, data, out, lr, seed, lengths)
        jobs |= {f"flowzoo-{seed}-{length}": partial(run_flowzoo, data, out, seed, length) for length in lengths}
    for wait in (False, True):
        results = [get_or_compute(out / f"{name}.json", job, wait) for name, job in jobs.items()]
    results += [get_or_compute(out / "calls.json", partial(sample_at_lower_nfe, out))] if calls else []

    def build_row(run: str, seconds: list[float]) -> list[object]:
        def compute_distances() -> list[float]:
            return [
                flowzoo.evaluate(out / f"{run}.npz", data=test, features=network)["fd"] for network in (RESNET, DINOV2)
            ]

        model, seed, _, *nfe = run.split("-")
        return [model, seed, *(nfe or ["16"]), *seconds, *get_or_compute(out / f"{run}.scores.json", compute_distances)]

    rows = [build_row(run, seconds) for result in results for run, seconds in result.items()]
    header = ["model", "seed", "NFE", "training, s", "sampling, s", "FD, ResNet-18", "FD, DINOv2"]
    print_table(header, sorted(rows, key=lambda row: row[0]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, help="images in any form that flowzoo reads")
    parser.add_argument("test", type=Path)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--longer", action="store_true", help="also train both three times as long, once")
    parser.add_argument("--calls", action="store_true", help="also sample at 2, 4 and 8 NFE")
    parser.add_argument("--lr", type=float, help="the peer's learning rate; by default the best of three")
    parser.add_argument("--out", type=Path, required=True, help="a directory for the models and samples")
    main(**vars(parser.parse_args()))
