"""flowzoo's scores beside torchmetrics' and torch-fidelity's, one after another on a GPU, or else all cores.

All tools load one seeded Inception file, since speed does not depend on the weights' values.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch_fidelity
from torch_fidelity import metric_fid, metric_isc, metric_kid, metric_prc
from torchmetrics.image import FrechetInceptionDistance, InceptionScore, KernelInceptionDistance
from torchmetrics.image.fid import NoTrainInceptionV3

import flowzoo
from benchmarks.common import print_table
from flowzoo.evaluation.features.base import FeatureExtractor
from flowzoo.evaluation.metrics.scores import ReferenceFeatures, compute_feature_metrics, compute_inception_score
from tests.support.oracles import ImageDataset, make_smooth_images, write_seeded_inception

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
PEER_BATCH_SIZE = 256 if DEVICE.type == "cuda" else 32
PEER_KEYS = {
    "fid": "frechet_inception_distance",
    "kid": "kernel_inception_distance_mean",
    "inception_score": "inception_score_mean",
    "precision": "precision",
    "recall": "recall",
}


def time_call(function: Callable[[], Any]) -> tuple[float, Any]:
    start_time = time.monotonic()
    result = function()
    return time.monotonic() - start_time, result


def compute_max_relative_error(actual: dict[str, float], expected: dict[str, float]) -> float:
    return max(abs(actual[key] - expected[name]) / max(abs(expected[name]), 1e-12) for key, name in PEER_KEYS.items())


def time_torchmetrics(weights: Path, real: np.ndarray, generated: np.ndarray) -> float:
    def build_network(layer: str) -> torch.nn.Module:
        return NoTrainInceptionV3("inception-v3-compat", [layer], str(weights))

    fid, inception = FrechetInceptionDistance(build_network("2048")), InceptionScore(build_network("logits_unbiased"))
    kid = KernelInceptionDistance(build_network("2048"), subset_size=min(len(real), len(generated), 1000))
    for metric in (fid, kid, inception):
        metric.to(DEVICE)
    for batch in torch.from_numpy(real).to(DEVICE).permute(0, 3, 1, 2).split(PEER_BATCH_SIZE):
        fid.update(batch, real=True)
        kid.update(batch, real=True)

    def score_samples() -> None:
        for batch in torch.from_numpy(generated).to(DEVICE).permute(0, 3, 1, 2).contiguous().split(PEER_BATCH_SIZE):
            fid.update(batch, real=False)
            kid.update(batch, real=False)
            inception.update(batch)
        for metric in (fid, kid, inception):
            metric.compute()
        torch.get_device_module(DEVICE).synchronize()

    return time_call(score_samples)[0]


def benchmark_end_to_end(n: int, real_count: int) -> None:
    """Score new samples, with the real images' features already cached by each tool."""
    real, generated = make_smooth_images(real_count, (32, 32), 0), make_smooth_images(n, (32, 32), 1, contrast=0.8)
    warmup_images = generated[:32]
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.environ["FLOWZOO_CACHE"] = temporary_directory
        weights = write_seeded_inception(Path(temporary_directory, "seeded.pth"))

        def run_torch_fidelity(images: np.ndarray) -> dict[str, float]:
            return torch_fidelity.calculate_metrics(
                **{"input1": ImageDataset(images), "input2": ImageDataset(real), "input2_cache_name": "real"},
                **dict.fromkeys(("fid", "kid", "isc", "prc"), True),
                **({"batch_size": PEER_BATCH_SIZE} if DEVICE.type == "cuda" else {"cuda": False, "save_cpu_ram": True}),
                feature_extractor="inception-v3-compat",
                feature_extractor_weights_path=str(weights),
                kid_subset_size=min(len(images), len(real), 1000),
                cache_root=temporary_directory,
                verbose=False,
            )

        flowzoo.evaluate(warmup_images, data=real, weights=weights)
        run_torch_fidelity(warmup_images)
        flowzoo_seconds, actual = time_call(lambda: flowzoo.evaluate(generated, data=real, weights=weights))
        peer_seconds, expected = time_call(lambda: run_torch_fidelity(generated))
        times = {"flowzoo": flowzoo_seconds, "torch-fidelity": peer_seconds}
        times["torchmetrics"] = time_torchmetrics(weights, real, generated)
    rows = [(name, seconds, seconds / flowzoo_seconds) for name, seconds in times.items()]
    print_table([f"{n:,} new images", "seconds", "times flowzoo's"], rows)
    print(f"Maximum relative error against torch-fidelity: {compute_max_relative_error(actual, expected):.1e}\n")


def make_synthetic_features(n: int, seed: int) -> torch.Tensor:
    """Non-negative, like Inception's, and near a subspace, so that precision and recall are not 0."""
    generator, features = torch.Generator().manual_seed(seed), torch.empty(n, 2048)
    basis = torch.randn(24, 2048, generator=torch.Generator().manual_seed(0)) / 12
    for part in features.split(1000):
        part.copy_((torch.randn(len(part), 24, generator=generator) + 0.1 * seed) @ basis)
        part.add_(0.1 * torch.randn(part.shape, generator=generator)).relu_()
    return features


def compute_flowzoo_metrics(generated: torch.Tensor, real: torch.Tensor) -> dict[str, float]:
    scores = compute_feature_metrics(generated, ReferenceFeatures(real), FeatureExtractor())
    return scores | {"fid": scores["fd"]} | compute_inception_score(generated[:, :1008])


def benchmark_metrics(n: int) -> None:
    """Time the stage after feature extraction, with nothing cached."""
    generated, real = make_synthetic_features(n, 1), make_synthetic_features(n, 2)

    def compute_peer_metrics() -> dict[str, float]:
        statistics = map(metric_fid.fid_features_to_statistics, (generated, real))
        return {
            **metric_fid.fid_statistics_to_metric(*statistics, verbose=False),
            **metric_kid.kid_features_to_metric(generated, real, verbose=False),
            **metric_prc.prc_features_to_metric(generated, real, verbose=False),
            **metric_isc.isc_features_to_metric(generated[:, :1008]),
        }

    (flowzoo_seconds, actual), (peer_seconds, expected) = (
        time_call(lambda: compute_flowzoo_metrics(generated, real)),
        time_call(compute_peer_metrics),
    )
    rows = [("flowzoo", flowzoo_seconds, 1.0), ("torch-fidelity", peer_seconds, peer_seconds / flowzoo_seconds)]
    print_table([f"{n:,} × 2,048 features", "seconds", "times flowzoo's"], rows)
    print(f"Maximum relative error against torch-fidelity: {compute_max_relative_error(actual, expected):.1e}\n")


def benchmark_memory(n: int) -> None:
    seconds, _ = time_call(
        lambda: compute_flowzoo_metrics(make_synthetic_features(n, 1), make_synthetic_features(n, 2))
    )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9  # Linux counts in KiB.
    print(f"{n:,} against {n:,}: {seconds:.0f} s, and {peak:.2f} GB peak memory of the process.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["whole", "after-features", "memory"], help="by default all three")
    parser.add_argument("--images", type=int, default=500)
    parser.add_argument("--real-images", type=int, default=100)
    parser.add_argument("--features", type=int, default=20_000)
    parser.add_argument("--memory-features", type=int, default=50_000)
    arguments = parser.parse_args()
    if arguments.part == "whole":
        benchmark_end_to_end(arguments.images, arguments.real_images)
    elif arguments.part == "after-features":
        benchmark_metrics(arguments.features)
    elif arguments.part == "memory":
        benchmark_memory(arguments.memory_features)
    else:
        for part in ("whole", "after-features", "memory"):  # one process each, to measure peak memory separately
            subprocess.run([sys.executable, "-m", "benchmarks.evaluation", part, *sys.argv[1:]], check=True)
