"""Cluster labels, data valuation, the mixture of experts, and training at batch size 1 or 2. One core each."""

import argparse
from pathlib import Path

import numpy as np
import torch

import flowzoo
from benchmarks.common import DINOV2, RESNET, get_or_compute, print_table, time_module
from flowzoo.nets.experts import MixtureOfExperts

HEADER = ["steps", "FD, ResNet-18", "FD, DINOv2"]


def train_and_score(out: Path, train: Path, test: Path, minutes: float, *keys: str) -> list[object]:
    def compute_scores() -> list[object]:
        time_module(
            "flowzoo",
            "train",
            "images",
            f"data.path={train}",
            f"train.minutes={minutes}",
            "eval=null",
            *keys,
            "--out",
            out,
        )
        samples = (model := flowzoo.load(out)).sample(1000)
        return [
            model.metadata.step,
            *(flowzoo.evaluate(samples, data=test, features=network)["fd"] for network in (RESNET, DINOV2)),
        ]

    return get_or_compute(Path(f"{out}.json"), compute_scores)


def benchmark_clustering(train: Path, test: Path, out: Path) -> None:
    scores = get_or_compute(out / "clusters.json", lambda: flowzoo.cluster(train, 10, out=out / "labels.csv")["scores"])
    print_table(list(scores), [list(scores.values())])
    labels = {"no labels": "false", "ten clusters": out / "labels.csv"}
    print_table(
        ["", *HEADER],
        [
            [name, *train_and_score(out / name, train, test, 2, f"data.labels={source}")]
            for name, source in labels.items()
        ],
    )


def benchmark_valuation(table: Path, target: str, out: Path) -> None:
    digits, rows = flowzoo.datasets.get("digits")(holdout=0).train_dataset, []
    for method in ("knn", "leave-one-out", "tmc", "gradient"):
        recalls = []
        for seed in range(3):
            random, labels = np.random.default_rng(100 + seed), digits.labels.copy()
            flipped = random.choice(len(labels), len(labels) // 10, replace=False)
            labels[flipped] = (labels[flipped] + random.integers(1, 10, len(flipped))) % 10
            lowest_indices = [*map(int, flowzoo.value((digits.values, labels), method=method))][: len(flipped)]
            recalls.append(float(np.isin(flipped, lowest_indices).mean()))
        rows.append([method, float(np.mean(recalls)), min(recalls)])
    print_table(["method", "recall in the lowest 10%", "minimum of three"], rows)
    (out / "values.csv").unlink(missing_ok=True)
    seconds = time_module("flowzoo", "data", "value", table, "--target", target, "--out", out / "values.csv")
    print(f"{table.name}: {seconds:.0f} s.")


def benchmark_experts(train: Path, test: Path, out: Path) -> None:
    variants = {"dense": [], "8 experts": ["network.experts=8"]}
    rows = [
        [name, *train_and_score(out / name, train, test, 2, "network.name=transformer", *keys)]
        for name, keys in variants.items()
    ]
    print_table(["", *HEADER], rows)
    model, loads = flowzoo.load(out / "8 experts"), {}

    def count_tokens(gate: torch.nn.Module, _: object, logits: torch.Tensor) -> None:
        loads[gate] = loads.get(gate, 0) + logits.topk(2).indices.flatten().bincount(minlength=8)

    for layer in model.generator.modules():
        if isinstance(layer, MixtureOfExperts):
            layer.gate.register_forward_hook(count_tokens)
    model.sample(100)
    print_table(
        ["layer", *map(str, range(1, 9))],
        [[n, *(f"{fraction:.0%}" for fraction in load / load.sum())] for n, load in enumerate(loads.values(), 1)],
    )


def benchmark_small_batches(train: Path, test: Path, out: Path) -> None:
    variants = {"group": [], "standardized, batch-channel": ["network.standardise=true", "network.norm=batch-channel"]}
    rows = [
        [
            size,
            name,
            *train_and_score(
                out / f"{name} {size}", train, test, 1.25, f"train.batch_size={size}", "train.lr=1e-3", *keys
            ),
        ]
        for size in (1, 2)
        for name, keys in variants.items()
    ]
    print_table(["batch", "normalization", *HEADER], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["clusters", "values", "experts", "small-batches"])
    parser.add_argument("train", type=Path, help="training images, or for values a table")
    parser.add_argument("test", help="test images, or for values the table's target")
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    torch.set_num_threads(1)
    options.out.mkdir(parents=True, exist_ok=True)
    benchmarks = {
        "clusters": benchmark_clustering,
        "values": benchmark_valuation,
        "experts": benchmark_experts,
        "small-batches": benchmark_small_batches,
    }
    benchmarks[options.part](options.train, options.test, options.out)
