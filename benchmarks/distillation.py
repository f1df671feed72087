"""One-step generators beside their teacher at 100 Euler steps. Two runs execute at a time, on one core each."""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import flowzoo
from benchmarks.common import DINOV2, RESNET, print_table, time_module

TEACHER = "teacher, 100 Euler steps"
MINUTES = 2  # the default budget of `distill` for the quickstart's model
DIGIT_RUNS = {
    "UID as published, four times as long": ["distill-cifar10", "method.objective=uid", f"train.clip={1 / 64}"],
    "the default: SiD": ["distill"],
    "DMD": ["distill", "method.objective=dmd"],
    "UID": ["distill", "method.objective=uid"],
    "RealUID": ["distill", "method.objective=realuid"],
    "the warm start alone": ["distill", "method.warm_start=1"],
    "SiD without the warm start": ["distill", "method.warm_start=0"],
    "reflow, one step": ["reflow", "sample.steps=1"],
    "MeanFlow, no teacher": ["meanflow", "data.name=digits", "network.name=mlp", "network.width=128"],
}


def run_training(out: Path, *arguments: str) -> Path:
    time_module("flowzoo", "train", *arguments, "--out", out)
    return out


def measure_throughput(model: flowzoo.Sampler, n: int) -> float:
    model.sample(64)
    start_time = time.monotonic()
    model.sample(n)
    return n / (time.monotonic() - start_time)


def print_speedup(teacher: flowzoo.Sampler, generator: flowzoo.Sampler, n: int) -> None:
    teacher_throughput, generator_throughput = measure_throughput(teacher, n), measure_throughput(generator, 20 * n)
    speedup = generator_throughput / teacher_throughput
    print(f"Samples/s: teacher {teacher_throughput:,.0f}, generator {generator_throughput:,.0f} ({speedup:.0f}×).\n")


def benchmark_digits(out: Path) -> None:
    teacher = run_training(out / "teacher", "quickstart")

    def train_student(index: int, arguments: list[str]) -> Path:
        teacher_override = [] if arguments[0] == "meanflow" else [f"teacher={teacher}"]
        minutes = MINUTES * (4 if arguments[0] == "distill-cifar10" else 1)
        return run_training(out / str(index), *arguments, *teacher_override, f"train.minutes={minutes}", "eval=null")

    with ThreadPoolExecutor(2) as pool:
        runs = dict(zip(DIGIT_RUNS, pool.map(train_student, range(len(DIGIT_RUNS)), DIGIT_RUNS.values()), strict=True))
    models = {TEACHER: flowzoo.load(teacher).with_sampling_config("euler", 100)} | {
        k: flowzoo.load(run) for k, run in runs.items()
    }
    real, rows = flowzoo.datasets.get("digits")(holdout=0).train_dataset.values, []
    for name, model in models.items():
        scores = [flowzoo.evaluate(model.sample(4000, seed=seed), data=real, features="pixels") for seed in range(5)]
        means = [float(np.mean([result[key] for result in scores])) for key in ("fd", "precision", "recall")]
        rows.append([name, model.metadata.step, *means])
    print_table(["", "steps", "FD", "precision", "recall"], rows)
    print_speedup(models[TEACHER], models["the default: SiD"], 4000)


def benchmark_images(out: Path, data: Path, test: Path, minutes: float) -> None:
    """Train a teacher with labels and one without, and distill each with the defaults."""

    def train_pair(labels: str) -> dict[str, flowzoo.Sampler]:
        settings = [f"data.path={data}", f"data.labels={labels}", f"train.minutes={minutes}", "eval=null"]
        teacher = run_training(out / f"teacher-{labels}", "images", *settings)
        generator = run_training(out / f"generator-{labels}", "distill", f"teacher={teacher}", "eval=null")
        return {TEACHER: flowzoo.load(teacher).with_sampling_config("euler", 100), "generator": flowzoo.load(generator)}

    with ThreadPoolExecutor(2) as pool:
        pairs = dict(zip(("with labels", "without labels"), pool.map(train_pair, ("true", "false")), strict=True))
    for title, models in pairs.items():
        rows: list[list[Any]] = []
        for name, model in models.items():
            np.savez(samples := out / f"{name.split(',')[0]} {title}.npz", model.sample(1000))
            resnet, dinov2 = (flowzoo.evaluate(samples, data=test, features=network) for network in (RESNET, DINOV2))
            rows.append([name, resnet["fd"], dinov2["fd"], dinov2["precision"], dinov2["recall"]])
        print_table([title, "FD, ResNet-18", "FD, DINOv2", "precision, DINOv2", "recall, DINOv2"], rows)
        print_speedup(models[TEACHER], models["generator"], 256)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", type=Path, nargs="*", help="training and test images; by default the digits")
    parser.add_argument("--minutes", type=float, default=4, help="for the teachers on your images")
    parser.add_argument("--out", type=Path, required=True, help="a directory for the models and samples")
    options = parser.parse_args()
    if len(options.sets) not in (0, 2):
        parser.error("give both the training and the test images, or neither")
    benchmark_images(options.out, *options.sets, options.minutes) if options.sets else benchmark_digits(options.out)
