"""Time to quality, throughput and the GPU tests, beside torchcfm's CIFAR-10 recipe. It needs no network.

Each result is printed when it is ready. `--tiny` checks the script on a CPU; those figures mean nothing.
"""

import argparse
import itertools
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from lightning import Callback, Trainer
from torch.utils.flop_counter import FlopCounterMode

import flowzoo
from benchmarks import gpu_peer
from benchmarks.common import DINOV2, RESNET
from benchmarks.gpu_peer import DEVICE
from flowzoo.config.loading import parse_overrides
from flowzoo.evaluation.features.timm import TimmFeatureExtractor
from flowzoo.evaluation.metrics.frechet import compute_frechet_distance, fit_gaussian
from flowzoo.runs.trainer import build_trainer

TEST_DIRECTORY = Path(__file__).parents[1] / "tests"
GPU_TESTS = [str(TEST_DIRECTORY / name) for name in ("gpu", "unit/methods/test_step_graph.py")]
SECTIONS = ("quality", "throughput", "peer", "tests")


def read_clock() -> float:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.monotonic()


def measure_seconds(function: Callable[[], object], warmup_count: int, count: int) -> float:
    """Return the mean duration of `count` calls."""
    for _ in range(warmup_count):
        function()
    start = read_clock()
    for _ in range(count):
        function()
    return (read_clock() - start) / count


def print_result(text: str) -> None:
    print(text, flush=True)


class StepTimer(Callback):
    def __init__(self, *steps: int) -> None:
        self.steps, self.times = steps, list[float]()

    def on_train_batch_end(self, trainer: Trainer, *_: object) -> None:
        if trainer.global_step in self.steps:
            self.times.append(read_clock())


class Benchmark:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.tiny = options, options.tiny
        self.images, self.test_images = (
            np.load(path)["arr_0"][: 64 if self.tiny else None] for path in (options.train, options.test)
        )
        self.width, self.batch_size, self.sample_count = (32, 4, 8) if self.tiny else (128, 128, 5000)
        self.warmup_steps, self.timed_steps = (1, 1) if self.tiny else (10, 100)

    @cached_property
    def references(self) -> dict[str, tuple[TimmFeatureExtractor, tuple[torch.Tensor, torch.Tensor]]]:
        networks = TimmFeatureExtractor(RESNET, self.options.resnet), TimmFeatureExtractor(DINOV2, self.options.dinov2)
        return {net.name: (net, fit_gaussian(net(self.test_images, torch.device(DEVICE)))) for net in networks}

    def report_distance(self, title: str, samples: np.ndarray, file_name: str) -> None:
        np.savez(self.options.out / file_name, samples)
        distances = [
            f"{compute_frechet_distance(fit_gaussian(net(samples, torch.device(DEVICE))), real):.2f} on {name}"
            for name, (net, real) in self.references.items()
        ]
        print_result(f"{title}: FD {', '.join(distances)}")

    @cached_property
    def peer_step_seconds(self) -> float:
        torch.backends.cudnn.benchmark = False  # as published; a Trainer leaves it on
        steps = gpu_peer.iterate_training(self.images, self.width, self.batch_size, self.options.peer_lr, False)
        return measure_seconds(steps.__next__, self.warmup_steps, self.timed_steps)

    @cached_property
    def peak_step_seconds(self) -> float:
        """The duration of the peer network's step at the FLOP/s of a large bfloat16 matrix product."""
        size = 64 if self.tiny else 8192
        matrix = torch.randn(size, size, dtype=torch.bfloat16, device=DEVICE)
        peak = 2 * size**3 / measure_seconds(lambda: matrix @ matrix, 3, 10)
        net, x = gpu_peer.build_network(self.width).to(DEVICE), torch.randn(1, 3, 32, 32, device=DEVICE)
        with FlopCounterMode(display=False) as counter:
            net(torch.rand(1, device=DEVICE), x).sum().backward()
        print_result(
            f"Matrix product: {peak / 1e12:.0f} TFLOP/s. One image: {counter.get_total_flops() / 1e9:.1f} GFLOP."
        )
        return self.batch_size * counter.get_total_flops() / peak

    def report_throughput(self, title: str, seconds: float) -> None:
        ratio, utilization = self.peer_step_seconds / seconds, self.peak_step_seconds / seconds
        print_result(
            f"{title}: {self.batch_size / seconds:,.0f} images/s, {ratio:.2f}× torchcfm, {utilization:.0%} of peak"
        )

    def measure_quality(self) -> None:
        """Train the `images` recipe for one minute, without labels and with no other key but the feature weights."""
        settings = ({"train.steps": 2} if self.tiny else {"train.minutes": 1}) | parse_overrides(self.options.set)
        with tempfile.TemporaryDirectory() as run_directory:
            start = read_clock()
            flowzoo.train(
                "images", settings | {"eval.weights": self.options.resnet}, data=self.images, out=run_directory
            )
            seconds, samples = read_clock() - start, flowzoo.load(run_directory).sample(self.sample_count)
        self.report_distance(f"flowzoo, one minute ({seconds:.0f} s for the whole call)", samples, "flowzoo.npz")

    def measure_throughput(self) -> None:
        self.report_throughput("torchcfm", self.peer_step_seconds)
        for title, compiled in (("flowzoo", False), ("flowzoo, compiled", DEVICE == "cuda")):
            timer = StepTimer(self.warmup_steps, steps := self.warmup_steps + self.timed_steps)
            train = flowzoo.Train(steps=steps, optimizer="adamw", lr=2e-4, compile=compiled, cuda_graph=True)
            method = flowzoo.FlowMatching(gpu_peer.build_network(self.width), train=train)
            data = flowzoo.ImageData(self.images, holdout=0, flip=True, batch_size=self.batch_size)
            build_trainer({}, [timer]).fit(method, datamodule=data)
            self.report_throughput(title, (timer.times[1] - timer.times[0]) / self.timed_steps)

    def measure_peer(self) -> None:
        """Take as many steps as the published loop does in ten minutes, in the optimized loop to save time."""
        step_count = 3 if self.tiny else round(600 / self.peer_step_seconds)
        torch.backends.cudnn.benchmark = True
        steps = gpu_peer.iterate_training(self.images, self.width, self.batch_size, self.options.peer_lr, True)
        seconds = measure_seconds(steps.__next__, self.warmup_steps, self.timed_steps)
        self.report_throughput("torchcfm, bfloat16 and compiled", seconds)
        ema = next(itertools.islice(steps, step_count - self.warmup_steps - self.timed_steps - 1, None))
        samples = gpu_peer.sample_images(ema, self.sample_count, 1 if self.tiny else 100)
        self.report_distance(f"torchcfm, {step_count:,} steps (ten minutes of its loop)", samples, "torchcfm.npz")

    def measure_tests(self) -> None:
        workers = ["--numprocesses=0"] if self.tiny else ["--numprocesses=6", "--dist=load"]
        subprocess.run([sys.executable, "-m", "pytest", "-q", "-m", "", *workers, *GPU_TESTS], check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("train", "test"):
        parser.add_argument(name, type=Path, help=f"an .npz whose arr_0 holds CIFAR-10's {name} images")
    for name, model in (("resnet", RESNET), ("dinov2", DINOV2)):
        parser.add_argument(f"--{name}", type=Path, required=True, help=f"the weights of {model.partition('@')[0]}")
    parser.add_argument("--out", type=Path, required=True, help="a directory for the samples")
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="recipe keys for `quality`")
    parser.add_argument("--peer-lr", type=float, default=5e-4)
    parser.add_argument("--tiny", action="store_true")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    print_result(f"{torch.cuda.get_device_name() if DEVICE == 'cuda' else 'CPU'}, torch {torch.__version__}")
    benchmark = Benchmark(arguments)
    for section in arguments.sections:
        getattr(benchmark, f"measure_{section}")()
