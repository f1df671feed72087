"""A step that is replayed as a CUDA graph must train like an eager one."""

import numpy as np
import pytest
import torch
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler

import flowzoo
from flowzoo.methods.step_graph import should_capture
from flowzoo.nets.layers import Layout
from flowzoo.training.cuda_graph import WARMUP_CALL_COUNT
from flowzoo.training.ema import EMA, create_frozen_copy
from flowzoo.training.optimizer import MuonAdamW
from tests.support.lightning_trainer import ManualRegression, PointNet, Regression, build_loader
from tests.support.oracles import make_smooth_images
from tests.support.recorded_graph import RecordedGraph, simulate_cuda_graphs
from tests.support.runs import load_weights
from tests.support.tables import make_people_table

STEP_COUNT = 24
SETTINGS = {"train.steps": STEP_COUNT, "train.batch_size": 32, "train.lr": 1e-3, "trainer.precision": 32, "eval": None}
SETTINGS["train.cuda_graph"] = "auto"
IMAGES = {"data.path": "images.npz", "network.width": 16, "network.dropout": 0.1}
CASES = {
    "conv": ("images", IMAGES | {"network.name": "conv", "data.flip": True}),
    "uvit": ("images", IMAGES | {"network.name": "uvit", "network.levels": 2, "train.weight_decay": 0.1}),
    "transformer": ("images", IMAGES | {"network.name": "transformer", "train.micro_batch": 16}),
    "batch-channel": ("images", IMAGES | {"network.name": "conv", "network.norm": "batch-channel"}),
    "mean-flow": ("meanflow", IMAGES | {"network.name": "uvit"}),
    "table": ("table", {"data.path": "table.csv"}),
    "optimal-transport": ("moons", {"method.coupling": "optimal-transport"}),
    "compiled": ("moons", {"train.compile": True}),
}
CPU_CASES = ("conv", "mean-flow", "optimal-transport")  # The others take too long with simulated graphs.


@pytest.fixture(autouse=True)
def write_inputs(temporary_working_directory):
    np.savez("images.npz", make_smooth_images(96, (16, 16), 0), np.arange(96) % 3)
    np.savez("unlabeled.npz", make_smooth_images(96, (16, 16), 0))
    make_people_table(300).to_csv("table.csv", index=False)


@pytest.fixture
def replays(monkeypatch):
    """Record each replay. Without a GPU, graphs are simulated."""
    graph_class = torch.cuda.CUDAGraph if torch.cuda.is_available() else RecordedGraph
    if graph_class is RecordedGraph:
        simulate_cuda_graphs(monkeypatch)
    calls, replay = [], graph_class.replay
    monkeypatch.setattr(graph_class, "replay", lambda graph: (calls.append(1), replay(graph)))
    return calls


def train_weights(recipe, settings):
    weights = load_weights(flowzoo.train(recipe, SETTINGS | settings))
    return torch.cat([value.flatten().float() for value in weights.values()])


def assert_graph_matches_eager(recipe, settings):
    """The difference must be small relative to the effect of a 50% larger learning rate."""
    eager = settings | {"train.cuda_graph": False, "train.compile": False}
    actual, expected = train_weights(recipe, settings), train_weights(recipe, eager)
    control = train_weights(recipe, eager | {"train.lr": 1.5e-3})
    assert (actual - expected).norm() < 0.1 * (control - expected).norm()


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=pytest.mark.slow if case in CPU_CASES else pytest.mark.gpu) for case in CASES]
)
def test_graph_matches_eager_training(case, replays):
    assert_graph_matches_eager(*CASES[case])
    assert len(replays) == STEP_COUNT - WARMUP_CALL_COUNT


@pytest.mark.parametrize(
    ("recipe", "path", "phase_count"),
    [
        pytest.param("distill", "images.npz", 2, marks=pytest.mark.slow),
        pytest.param("distill", "unlabeled.npz", 2, marks=pytest.mark.gpu),
        pytest.param("reflow", "images.npz", 1, marks=pytest.mark.gpu),
        pytest.param("distill", "table.csv", 1, marks=pytest.mark.gpu),
    ],
)
def test_graph_matches_eager_distillation(recipe, path, phase_count, replays):
    settings = {"method.reuse": 2, "method.teacher_steps": 3}
    if path == "table.csv":
        teacher = flowzoo.train("table", SETTINGS | {"data.path": path})
    else:
        teacher = flowzoo.train("images", SETTINGS | IMAGES | {"data.path": path, "network.name": "conv"})
    if phase_count == 2:
        settings |= {"method.warm_start": 0.5, "method.warm_start_lr": 1e-3, "method.modes": 8}
    replays.clear()
    assert_graph_matches_eager(recipe, settings | {"teacher": teacher})
    teacher_replay_count = STEP_COUNT // phase_count // 2 - WARMUP_CALL_COUNT
    assert len(replays) == STEP_COUNT - phase_count * WARMUP_CALL_COUNT + teacher_replay_count


@pytest.mark.gpu
def test_synchronizing_step_is_not_captured(replays, monkeypatch):
    draw_times = flowzoo.FlowMatching.draw_times
    monkeypatch.setattr(flowzoo.FlowMatching, "draw_times", lambda method, rng: draw_times(method, rng).cpu().cuda())
    assert_graph_matches_eager("moons", {})
    assert not replays


def test_captured_run_evaluates_saves_and_resumes_identically(monkeypatch, replays):
    settings = SETTINGS | {"network.dropout": 0.1, "train.save_every": 10, "trainer.precision": "bf16-mixed"}
    settings |= {"eval": {"n": 64, "every": 8}}
    expected = load_weights(flowzoo.train("moons", settings))
    assert len(replays) == STEP_COUNT - WARMUP_CALL_COUNT

    def raise_at_step_14(method, batch, rng):
        if method.progress.step == 14:
            raise InterruptedError
        return batch

    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(flowzoo.FlowMatching, "prepare_batch", raise_at_step_14)
        flowzoo.train("moons", settings, out="resumed")
    torch.testing.assert_close(load_weights(flowzoo.train("moons", settings, out="resumed")), expected, atol=0, rtol=0)


def test_short_last_batch_runs_eagerly_and_keeps_the_graph(replays):
    def fit_method(cuda_graph):
        torch.manual_seed(0)
        train = flowzoo.Train(cuda_graph=cuda_graph, optimizer="adamw")
        method = flowzoo.FlowMatching(flowzoo.networks.get("mlp")(Layout((2,))), train=train)
        trainer = Trainer(max_epochs=3, devices=1, logger=False, enable_checkpointing=False)
        trainer.fit(method, torch.utils.data.DataLoader(torch.randn(44, 2), batch_size=8))
        assert trainer.global_step == 18
        return method.ema.state_dict()

    torch.testing.assert_close(fit_method("auto"), fit_method(False), atol=1e-4, rtol=0)
    assert len(replays) == 15 - WARMUP_CALL_COUNT


@pytest.mark.parametrize("base", [Regression, ManualRegression], ids=["automatic", "manual"])
def test_replays_update_logged_values_and_global_step(base, replays):
    class Logging(base):
        has_static_step = True

        def on_before_backward(self, loss):
            self.log("objective", loss)

    def fit_method(cuda_graph):
        method = Logging(PointNet(), train=flowzoo.Train(cuda_graph=cuda_graph))
        trainer = Trainer(max_steps=8, devices=1, logger=False, enable_checkpointing=False, log_every_n_steps=1)
        trainer.fit(method, build_loader())
        assert trainer.global_step == 8
        return method.history

    actual, expected = fit_method(True), fit_method(False)
    assert [row["objective"] for row in actual] == pytest.approx([row["loss"] for row in expected], rel=1e-3)
    assert len(replays) == 8 - WARMUP_CALL_COUNT


def test_tensor_learning_rate_and_ema_weight_match_floats():
    def run_updates(convert):
        torch.manual_seed(0)
        net = torch.nn.Linear(16, 12)
        optimizer = MuonAdamW(net, flowzoo.Train(lr=0.05 if convert is float else 9.0, weight_decay=0.5))
        optimizer.device_lr = None if convert is float else convert(0.05)
        ema = EMA(ema_module := create_frozen_copy(net), net, 0.9)
        for step in range(3):
            net(torch.randn(32, 16)).square().mean().backward()
            optimizer.step()
            ema.update_weights(convert(ema.compute_weight(step)))
        return ema_module.state_dict()

    torch.testing.assert_close(run_updates(torch.tensor), run_updates(float))


class CustomMethod(flowzoo.FlowMatching):
    pass


class CustomLayer(torch.nn.Linear):
    pass


class GradientMonitor(Callback):
    def on_after_backward(self, trainer, module):
        pass


@pytest.mark.parametrize(
    ("method_class", "layer_class", "callbacks", "cuda_graph", "expected"),
    [
        (flowzoo.FlowMatching, torch.nn.Linear, [], "auto", True),
        (flowzoo.FlowMatching, torch.nn.Linear, [], False, False),
        (CustomMethod, torch.nn.Linear, [], "auto", False),
        (flowzoo.FlowMatching, CustomLayer, [], "auto", False),
        (CustomMethod, CustomLayer, [], True, True),
        (flowzoo.FlowMatching, torch.nn.Linear, [GradientMonitor()], True, False),
        (flowzoo.FlowMatching, torch.nn.Linear, [GradientAccumulationScheduler({1: 2})], "auto", False),
    ],
)
def test_user_code_is_captured_only_on_request(method_class, layer_class, callbacks, cuda_graph, expected, monkeypatch):
    monkeypatch.setattr("flowzoo.methods.step_graph.GRAPH_DEVICE_TYPE", "cpu")
    method = method_class(layer_class(2, 2), train=flowzoo.Train(cuda_graph=cuda_graph))
    method.trainer = Trainer(accelerator="cpu", callbacks=callbacks, logger=False)
    assert should_capture(method) == expected
