"""Training on 500 images: augmentation, fine-tuning beside training from scratch, and soups of fine-tunes."""

import argparse
import sys
from pathlib import Path

import numpy as np
import torch

import flowzoo
from benchmarks.common import DINOV2, RESNET, get_or_compute, measure_process, print_table

INIT_MODEL, IMAGE_COUNT, TEST_COUNT = "fashion-mnist-flow", 500, 2000
HEADER = ["", "steps", "CPU time, s", "FD, ResNet-18", "FD, DINOv2", "novelty", "near copies"]
SWEEP = {"train.lr": [5e-4, 1e-3, 2e-3], "seed": [0, 1]}


def prepare_images(train: Path, test: Path, out: Path, **options: object) -> None:
    """Write 500 training images, 1,000 others for validation, and the test images. `options` are `ImageData`'s."""

    def read_images(path: Path) -> np.ndarray:
        images = flowzoo.ImageData(path, labels=False, holdout=0, **options).train_dataset.values
        return np.random.RandomState(0).permutation(images[:])

    if not (out / "test.npz").exists():
        shuffled = read_images(train)
        np.savez(out / "train.npz", shuffled[:IMAGE_COUNT])
        np.savez(out / "validation.npz", shuffled[IMAGE_COUNT:][:1000])
        np.savez(out / "test.npz", (shuffled[IMAGE_COUNT:] if test == train else read_images(test))[:TEST_COUNT])


def score_model(model: Path, out: Path) -> list[float]:
    samples = flowzoo.load(model).sample(1000)
    distances = [
        flowzoo.evaluate(samples, data=out / "test.npz", features=network)["fd"] for network in (RESNET, DINOV2)
    ]
    memorization = flowzoo.evaluate(samples, data=out / "train.npz", holdout=out / "test.npz", features="pixels")
    return [*distances, memorization["novelty"], memorization["near_copies"]]


def measure_run(out: Path, title: str, step_count: int, *arguments: str) -> list[object]:
    """Return the row of one run on the 500 images."""
    run = out / f"{title.replace(' ', '-')}-{step_count}"
    keys = [f"data.path={out / 'train.npz'}", "data.holdout=0", "eval=null", f"train.steps={step_count}"]

    def train_and_score() -> list[object]:
        process = measure_process(sys.executable, "-m", "flowzoo", "train", *arguments, *keys, "--out", run)
        return [title, step_count, process.cpu_seconds, *score_model(run, out)]

    return get_or_compute(Path(f"{run}.json"), train_and_score)


def benchmark_augmentation(out: Path) -> None:
    rows = [measure_run(out, "default", step_count, "images") for step_count in (1000, 3000, 9000)]
    rows += [measure_run(out, "no augmentation", count, "images", "data.augment=false") for count in (3000, 9000)]
    print_table(HEADER, rows)


def benchmark_transfer(out: Path) -> None:
    rows = [measure_run(out, "from scratch", 3000, "images")]
    rows += [measure_run(out, "fine-tuned", count, "finetune", "init=cifar10-flow") for count in (120, 150)]
    print_table(HEADER, rows)


def benchmark_soups(out: Path) -> None:
    keys = {"data.path": out / "train.npz", "data.holdout": out / "validation.npz", "train.steps": 300, "eval": None}
    keys["data.augment"] = False
    sweep, rows = flowzoo.train("finetune", keys, init=INIT_MODEL, sweep=SWEEP, out=out / "sweep"), []
    for method in ("uniform", "greedy", "learned"):
        result = get_or_compute(out / f"{method}.json", lambda m=method: flowzoo.soup(sweep, out=out / m, method=m))
        weights = " ".join(f"{ingredient['share']:.0%}" for ingredient in result["ingredients"])
        rows.append([f"{method} soup", weights, f"{result['score']:.4f}", *score_model(out / method, out)[:2]])
    best = min(result["ingredients"], key=lambda ingredient: ingredient["score"])
    rows.insert(0, ["the best run", "", f"{best['score']:.4f}", *score_model(Path(best["model"]), out)[:2]])
    print_table(["", "weights", f"validation: {result['criterion']}", "test FD, ResNet-18", "test FD, DINOv2"], rows)
    angles = np.array(result["angles"])[np.triu_indices(len(result["angles"]), 1)]
    print(f"Angles: {angles.min():.0f}° to {angles.max():.0f}°.")


SECTIONS = {
    "augmentation": (benchmark_augmentation, {}),
    "transfer": (benchmark_transfer, {"size": 32, "channels": 3}),
    "soups": (benchmark_soups, {"size": 28, "channels": 1}),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", choices=SECTIONS)
    parser.add_argument("train", type=Path, help="images, in any format that flowzoo reads")
    parser.add_argument("test", type=Path, help="the reference; if it is `train`, the images that are not trained on")
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    arguments.out.mkdir(parents=True, exist_ok=True)
    run_benchmark, data_options = SECTIONS[arguments.section]
    prepare_images(arguments.train, arguments.test, arguments.out, **data_options)
    run_benchmark(arguments.out)
