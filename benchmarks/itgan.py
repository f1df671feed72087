"""IT-GAN's throughput beside the same model with an adjoint solver, and the effect of γ on 3,000 rows."""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from lightning import Trainer
from torch import Tensor
from torchdiffeq import odeint_adjoint

import flowzoo
from benchmarks.common import print_table
from flowzoo.flow.solvers import Velocity
from flowzoo.nets.gated import GatedMLP

TOLERANCE = 1e-3  # far looser than torchdiffeq's default, which favors the adjoint baseline
RECIPES, SCORES = ("itgan-privacy", "itgan", "itgan-quality"), ("utility", "distance", "membership")


class AdjointITGAN(flowzoo.ITGAN):
    """Adjoint dopri5, and a new solve for every loss."""

    def on_train_start(self) -> None:
        super().on_train_start()
        self.generator.integrate = self.integrate

    def integrate(self, velocity: Velocity, x: Tensor, start: float, end: float) -> Tensor:
        options = {"rtol": TOLERANCE, "atol": TOLERANCE, "adjoint_params": tuple(self.generator.net.parameters())}
        return odeint_adjoint(lambda t, y: velocity(y, float(t)), x, x.new_tensor([start, end]), **options)[-1]

    def train_on(self, batch, draws) -> None:
        self.settings.micro_batch = batch.total  # The generator's loss then solves the ODE again.
        super().train_on(batch, draws)

    def critic_loss(self, real: Tensor, fake: Tensor, mix: Tensor) -> Tensor:
        with torch.no_grad():
            fake = self.generator(torch.randn_like(fake))
        return super().critic_loss(real, fake, mix)


def measure_epoch_time(train: Path, run: Path) -> None:
    """Time an epoch from a trained run's weights, since an untrained field is unusually easy to solve."""
    data, seconds = flowzoo.TableData(train, numbers="modes"), []
    checkpoint = torch.load(run / "checkpoints/last.ckpt")
    for method_class in (flowzoo.ITGAN, AdjointITGAN):
        method = method_class(GatedMLP(), space=data.space)
        method.load_state_dict(checkpoint["state_dict"], strict=False)
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        start_time = time.monotonic()
        Trainer(max_epochs=1, accelerator="cpu", **quiet).fit(method, data)
        seconds.append(time.monotonic() - start_time)
    print_table(["flowzoo, s", "adjoint dopri5, s", "ratio"], [[*seconds, seconds[1] / seconds[0]]])


def compare_gammas(train: Path, test: Path, target: str, out: Path) -> None:
    rows, validation = (pd.read_csv(path).sample(3000, random_state=0) for path in (train, test))
    out.mkdir(parents=True, exist_ok=True)
    table = []
    for recipe in RECIPES:
        scores = []
        for seed in range(3):
            keys = {"seed": seed, "data.target": target, "train.steps": 1500, "train.batch_size": 256}
            run = flowzoo.train(recipe, keys, data=rows, out=out / f"{recipe}-{seed}")
            scored = flowzoo.evaluate(run, holdout=validation, n=3000)
            scores.append([scored[name] for name in SCORES])
        statistics = zip(np.mean(scores, 0), np.std(scores, 0, ddof=1), strict=True)
        table.append([recipe, *(f"{mean:.3f} ± {std:.3f}" for mean, std in statistics)])
    print_table(["recipe", *SCORES], [*table, ["real rows", *(scored["real"][name] for name in SCORES)]])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    jobs = parser.add_subparsers(required=True)
    for command, job, paths in (
        ("pace", measure_epoch_time, ("train", "run")),
        ("gamma", compare_gammas, ("train", "test")),
    ):
        subparser = jobs.add_parser(command)
        subparser.set_defaults(job=job)
        for name in paths:
            subparser.add_argument(name, type=Path)
    subparser.add_argument("--target", required=True)
    subparser.add_argument("--out", type=Path, required=True)
    arguments = vars(parser.parse_args())
    torch.set_num_threads(1)
    arguments.pop("job")(**arguments)
