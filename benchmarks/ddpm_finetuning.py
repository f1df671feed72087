"""A short fine-tune of `cifar10-ddpm` beside a bare diffusers loop: the whole process's time, and FD at equal time.

It takes about ten minutes on one core. Finished measurements in `--out` are reused.
"""

import argparse
import json
import math
import sys
from pathlib import Path

import numpy as np

from benchmarks.common import DINOV2, RESNET, get_or_compute, measure_process, print_table
from benchmarks.interfaces import FLOWZOO
from benchmarks.tools import PEERS

DEFAULT_BATCH_SIZE = 32  # of the recipe `finetune`
SOLVER_STEPS = 10


def train_with_flowzoo(train: Path, step_count: int, batch_size: int, directory: Path) -> dict[str, float]:
    keys = ["init=cifar10-ddpm", f"data.path={train}", f"train.steps={step_count}", f"train.batch_size={batch_size}"]
    process = measure_process(*FLOWZOO, "train", "finetune", *keys, "--out", directory)
    return {"steps": step_count, "seconds": process.seconds, "cpu_seconds": process.cpu_seconds}


def train_with_peer(train: Path, step_count: int, batch_size: int, directory: Path) -> dict[str, float]:
    process = measure_process(sys.executable, PEERS, "finetune", train, step_count, directory, batch_size)
    loop_fraction = json.loads(process.stdout.splitlines()[-1])["seconds"] / process.seconds
    times = {"seconds": process.seconds, "cpu_seconds": process.cpu_seconds}
    return {"steps": step_count, **times, "step_cpu_seconds": loop_fraction * process.cpu_seconds / step_count}


def compute_distances(model: Path, reference: Path, sample_count: int, samples_path: Path) -> list[float]:
    """Return the FD on each network. All models get the same solver and noise."""
    import flowzoo

    if not samples_path.exists():
        np.savez(samples_path, flowzoo.load(model).sample(sample_count, steps=SOLVER_STEPS, precision="bf16"))
    return [flowzoo.evaluate(samples_path, data=reference, features=name)["fd"] for name in (RESNET, DINOV2)]


def compare_trainers(train: Path, reference: Path, steps: int, batch_size: int, n: int, out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)

    def measure_training(name, train_function, step_count):
        return get_or_compute(out / f"{name}.json", lambda: train_function(train, step_count, batch_size, out / name))

    results = {"flowzoo": measure_training("flowzoo", train_with_flowzoo, steps)}
    results["diffusers"] = peer = measure_training("diffusers", train_with_peer, steps)
    if (extra_seconds := results["flowzoo"]["cpu_seconds"] - peer["cpu_seconds"]) > 0:
        step_count = steps + math.ceil(extra_seconds / peer["step_cpu_seconds"])
        results["diffusers-equal-time"] = measure_training("diffusers-equal-time", train_with_peer, step_count)
    rows = []
    for name, result in results.items():
        model = out / name if name == "flowzoo" else out / name / "pipeline"
        distances = compute_distances(model, reference, n, out / f"{name}-{n}.npz") if n else [None, None]
        rows.append([name, result["steps"], result["seconds"], result["cpu_seconds"], *distances])
    print_table(["trainer", "steps", "process, s", "CPU, s", "FD, ResNet-18", "FD, DINOv2"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, help="an .npz of a few hundred unlabeled 32×32 color images of one kind")
    parser.add_argument("reference", type=Path, help="other images of that kind")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=DEFAULT_BATCH_SIZE)
    parser.add_argument("-n", type=int, default=160, help="the number of samples of each model; 0 skips the FD")
    parser.add_argument("--out", type=Path, required=True)
    compare_trainers(**vars(parser.parse_args()))
