"""The overhead of a training step over a bare PyTorch loop with the same network, optimizer, clipping and EMA."""

import argparse
import copy
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from lightning import Callback

from benchmarks.common import print_table
from flowzoo.callbacks.signals import StopOnSignal
from flowzoo.config.loading import load_recipe
from flowzoo.runs.build import TrainingRun, build_training_run
from flowzoo.runs.run_callbacks import RunDirectorySetup, build_callbacks
from flowzoo.runs.trainer import build_trainer
from flowzoo.training.optimizer import MuonAdamW


class BareStep(Callback):
    """Takes a bare step after each of flowzoo's, so that both see the same machine load."""

    def __init__(self, run: TrainingRun) -> None:
        self.net, self.settings = copy.deepcopy(run.method.generator.net), run.recipe.train
        self.optimizer, self.images = MuonAdamW(self.net, self.settings), run.datamodule.encoded_examples
        self.weights = [parameter.detach() for parameter in self.net.parameters()]
        self.ema_weights, self.spans = [weight.clone() for weight in self.weights], []

    def on_train_batch_end(self, *_) -> None:
        start_time = time.perf_counter()
        x1 = self.images[torch.randint(len(self.images), (self.settings.batch_size,))]
        x0, t = torch.randn_like(x1), torch.rand(len(x1))
        loss = (self.net(torch.lerp(x0, x1, t.view(-1, 1, 1, 1)), t) - (x1 - x0)).square().mean()
        self.optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.net.parameters(), 1.0, foreach=True)
        self.optimizer.step()
        torch._foreach_lerp_(self.ema_weights, self.weights, 0.001)
        self.spans.append((start_time, time.perf_counter()))


def measure_overhead(shape: tuple[int, ...], steps: int, directory: Path) -> list[object]:
    np.savez(path := directory / f"{shape[0]}.npz", np.random.default_rng(0).integers(0, 256, (2000, *shape), np.uint8))
    run = build_training_run(load_recipe("images", {"data.path": str(path), "train.steps": steps, "eval": None}))
    bare, setup = BareStep(run), RunDirectorySetup(run, directory / str(shape[0]), "")
    callbacks = [*build_callbacks(setup, StopOnSignal(run.method)), bare]
    build_trainer({"accelerator": "cpu"}, callbacks).fit(run.method, datamodule=run.train_datamodule)
    bare_seconds = statistics.median(end - start for start, end in bare.spans)
    flowzoo_seconds = statistics.median(following[0] - earlier[1] for earlier, following in pairwise(bare.spans))
    return [
        "×".join(map(str, shape)),
        1000 * bare_seconds,
        1000 * flowzoo_seconds,
        f"{flowzoo_seconds / bare_seconds - 1:+.1%}",
    ]


def main(steps: int) -> None:
    with tempfile.TemporaryDirectory() as directory:
        rows = [measure_overhead(shape, steps, Path(directory)) for shape in ((28, 28, 1), (32, 32, 3), (64, 64, 3))]
    print_table(["images", "bare loop, ms", "flowzoo, ms", "overhead"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    main(**vars(parser.parse_args()))
