"""DDP with gloo. Each test compares two processes with one."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import flowzoo
from flowzoo.training.rng import BatchRNG
from tests.support.runs import TINY, format_overrides, load_weights, run_process

pytestmark = pytest.mark.distributed

# It registers an objective and a method, and saves each rank's last noise and final weights.
PLUGIN = f"""
import os, torch, flowzoo

@flowzoo.objectives.register("difference")
class Difference(flowzoo.Objective):
    def generator_loss(self, play):
        difference = play.teacher(play.x, play.t) - play.fake(play.x, play.t)
        return (difference * (play.fake(play.x, play.t) - play.v + difference)).flatten(1).mean(1)

@flowzoo.training_methods.register("extra-parameters")
class ExtraParameters(flowzoo.FlowMatching):
    def __init__(self, net, **options):
        super().__init__(net, **options)
        self.log_weight, self.unused = torch.nn.Parameter(torch.zeros(())), torch.nn.Linear(2, 2)

    def compute_loss(self, batch, rng):
        return super().compute_loss(batch, rng) * self.log_weight.exp() - self.log_weight

rng_class, state = flowzoo.{BatchRNG.__name__}, dict()
sample_normal, on_train_end = rng_class.sample_normal, flowzoo.Method.on_train_end

def record_noise(rng, shape):
    noise = sample_normal(rng, shape)
    if noise.numel() and len(noise) < rng.global_batch_size:
        state["noise"] = noise
    return noise

def save_state(method):
    on_train_end(method)
    torch.save(state | dict(weights=method.state_dict()), f"rank-{{method.global_rank}}.pt")

if "RECORD_STATE" in os.environ:
    rng_class.sample_normal, flowzoo.Method.on_train_end = record_noise, save_state
"""

VALIDATION_SCRIPT = """
import json, sys, lightning, numpy as np, torch, flowzoo

torch.manual_seed(0)
method = flowzoo.FlowMatching(flowzoo.networks.get("mlp")(flowzoo.Layout((2,)), width=8, depth=1))
data = flowzoo.TensorData(np.random.default_rng(0).normal(size=(100, 2)), holdout=0.21, batch_size=10)
trainer = lightning.Trainer(
    accelerator="cpu", devices=int(sys.argv[1]), max_epochs=1, accumulate_grad_batches=2, logger=False,
    enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
)
trainer.fit(method, data)
if trainer.is_global_zero:
    print(json.dumps(method.history))
"""


def assert_two_ranks_equal_one(recipe, settings, cli, monkeypatch):
    """Train with one rank in the directory "one", and with two. Return the directory of the latter."""
    Path("plugin.py").write_text(PLUGIN)
    arguments = ["train", recipe, *format_overrides(settings), "trainer.accelerator=cpu", "--plugin", "plugin.py"]
    assert cli(*arguments, "--out", "one")[0] == 0
    monkeypatch.setenv("RECORD_STATE", "1")
    process = run_process("-m", "flowzoo", *arguments, "trainer.devices=2")
    assert process.stderr.count("Finished") == 1 and "Warning" not in process.stderr
    (run_directory,) = Path("runs").iterdir()
    rank_0, rank_1 = (torch.load(f"rank-{rank}.pt") for rank in (0, 1))
    assert not torch.isin(rank_0["noise"], rank_1["noise"]).any()
    torch.testing.assert_close(rank_0["weights"], rank_1["weights"], atol=0, rtol=0)
    torch.testing.assert_close(load_weights(run_directory), load_weights("one"), atol=1e-4, rtol=0)
    return run_directory


def test_flow_matching_weights_and_scores_match_one_rank(cli, monkeypatch):
    settings = TINY | {"train.steps": 12, "train.batch_size": 15, "train.micro_batch": 4}
    run = assert_two_ranks_equal_one("quickstart", settings | {"eval.n": 101, "eval.every": 12}, cli, monkeypatch)
    assert flowzoo.load(run).metadata.scores == pytest.approx(flowzoo.load("one").metadata.scores, rel=1e-3)
    assert cli("train", run / "recipe.yaml", "trainer.devices=1", "train.steps=14", "--out", run)[0] == 0
    assert flowzoo.load(run / "checkpoints/last.ckpt").metadata.step == 14


@pytest.mark.slow
def test_extra_and_unused_parameters_match_one_rank(cli, monkeypatch):
    settings = TINY | {"method.name": "extra-parameters", "train.steps": 8, "eval": None}
    assert_two_ranks_equal_one("moons", settings, cli, monkeypatch)
    expected = torch.load("one/checkpoints/last.ckpt")["state_dict"]["log_weight"].item()
    actual = torch.load("rank-1.pt")["weights"]["log_weight"].item()
    assert expected != 0 and actual == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_distillation_with_plugin_objective_matches_one_rank(digits_run, cli, monkeypatch):
    settings = {"teacher": digits_run, "method.objective": "difference", "train.steps": 8, "train.batch_size": 16}
    assert_two_ranks_equal_one("distill", settings | {"eval.n": 32, "eval.every": 8}, cli, monkeypatch)


@pytest.mark.slow
def test_unconditional_distillation_matches_one_rank(cli, monkeypatch):
    teacher = flowzoo.train("quickstart", TINY | {"data.labels": False, "train.steps": 50, "eval": None}, out="flow")
    settings = {"teacher": teacher, "method.modes": 4, "train.steps": 8, "train.batch_size": 16, "eval": None}
    assert_two_ranks_equal_one("distill", settings, cli, monkeypatch)


@pytest.mark.slow
def test_combined_objectives_match_one_rank(digits_run, cli, monkeypatch):
    """The shards have 32 and 33 rows, in micro-batches."""
    settings = {
        "teacher": digits_run,
        "method.objective": "[{name: frechet, refresh_every: 2}, sinkhorn, sid, discriminator]",
    }
    settings |= {"method.warm_start": 0, "train.steps": 8, "train.batch_size": 65, "train.micro_batch": 24}
    assert_two_ranks_equal_one("distill", settings | {"eval": None}, cli, monkeypatch)


@pytest.mark.slow
def test_mean_flow_matches_one_rank(cli, monkeypatch):
    settings = TINY | {"data.name": "moons", "network.name": "mlp", "train.steps": 8, "eval": None}
    assert_two_ranks_equal_one("meanflow", settings, cli, monkeypatch)


@pytest.mark.slow
def test_accumulation_and_validation_loss_match_one_rank():
    """The last validation batch has one example, so one rank's shard is empty."""
    Path("script.py").write_text(VALIDATION_SCRIPT)
    expected, actual = (json.loads(run_process("script.py", count).stdout)[-1] for count in (1, 2))
    np.testing.assert_allclose(*([row["loss"], row["val_loss"]] for row in (actual, expected)), rtol=1e-5)


@pytest.mark.slow
def test_evaluation_matches_one_rank(digits_run):
    (line,) = run_process("-m", "flowzoo", "eval", digits_run, "-n", 101, "--devices", 2, "--json").stdout.splitlines()
    actual, expected = json.loads(line), flowzoo.evaluate(digits_run, n=101)
    assert (actual.pop("protocol"), actual.pop("source")) == (expected.pop("protocol"), expected.pop("source"))
    assert actual == pytest.approx(expected, rel=1e-4)
