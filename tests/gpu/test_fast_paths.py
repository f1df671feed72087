"""Resident data, steps without host synchronization, and compilation. Most cases also run on a CPU."""

import numpy as np
import pytest
import torch
from lightning import Callback, Trainer
from torch.utils._python_dispatch import TorchDispatchMode

import flowzoo
from flowzoo.config.loading import load_recipe
from flowzoo.data import base
from flowzoo.runs.build import build_training_run
from tests.support.lightning_trainer import POINTS, PointNet
from tests.support.runs import TINY, load_weights
from tests.support.tables import make_people_table

IMAGES = np.random.default_rng(0).integers(0, 256, (40, 8, 12, 3), dtype=np.uint8)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def test_resident_and_streamed_batches_are_equal(monkeypatch):
    def load_batch():
        data = flowzoo.ImageData((IMAGES, np.arange(40) % 3), flip=True, batch_size=16)
        return data.resident_examples is not None, data.get_train_batch(5)

    resident, expected = load_batch()
    monkeypatch.setattr(base, "MAX_HOST_RESIDENT_BYTES", 0)
    streamed, actual = load_batch()
    assert resident and not streamed
    torch.testing.assert_close(actual[:2], expected[:2], atol=0, rtol=0)


class HostReadRecorder(TorchDispatchMode, Callback):
    """Records the operators of the third step that read a value on the host."""

    def __init__(self):
        super().__init__()
        self.host_reads, self.operator_count = [], 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        self.operator_count += 1
        if any(name in str(operation) for name in ("_local_scalar", "nonzero", "unique", "masked_select")):
            self.host_reads.append(str(operation))
        return operation(*arguments, **options or {})

    def on_train_batch_start(self, trainer, module, *_):
        if trainer.global_step == 2:
            self.__enter__()
            if module.device.type == "cuda":
                torch.cuda.set_sync_debug_mode("error")

    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step == 3:
            self.__exit__(None, None, None)
            if module.device.type == "cuda":
                torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("recipe", ["images", "table"])
def test_step_reads_nothing_back_from_the_device(recipe, device):
    np.savez("images.npz", IMAGES, np.arange(40) % 3)
    make_people_table(200).to_csv("table.csv", index=False)
    settings = {"data.path": "images.npz" if recipe == "images" else "table.csv", "train.steps": 5, "eval": None}
    run, recorder = build_training_run(load_recipe(recipe, settings)), HostReadRecorder()
    disabled_features = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    Trainer(accelerator=device, devices=1, max_epochs=-1, callbacks=[recorder], **disabled_features).fit(
        run.method, run.train_datamodule
    )
    assert recorder.operator_count > 100 and recorder.host_reads == []


@pytest.mark.parametrize("device", DEVICES)
def test_log_reads_nothing_back_from_the_device(device):
    class Logging(flowzoo.FlowMatching):
        def compute_loss(self, batch, rng):
            self.log("x_mean", batch.x.mean())
            return super().compute_loss(batch, rng)

    method, recorder = Logging(PointNet()), HostReadRecorder()
    trainer = Trainer(accelerator=device, devices=1, max_steps=5, callbacks=[recorder], enable_checkpointing=False)
    trainer.fit(method, flowzoo.TensorData(POINTS))
    assert "x_mean" in method.history[-1] and recorder.operator_count > 50 and recorder.host_reads == []


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_compiled_run_matches_eager_run(device, monkeypatch):
    graphs, compile_in_place = [], torch.nn.Module.compile

    def record_graph(graph, inputs):
        graphs.append(graph)
        return torch._inductor.compile(graph, inputs) if device == "cuda" else graph  # A CPU takes a minute.

    monkeypatch.setattr(torch.nn.Module, "compile", lambda net, options: compile_in_place(net, backend=record_graph))
    settings = TINY | {"train.steps": 4, "eval": None, "trainer.precision": 32, "trainer.accelerator": device}
    eager, compiled = (
        load_weights(flowzoo.train("moons", settings | {"train.compile": enabled})) for enabled in (None, True)
    )
    assert len(graphs) == 1
    torch.testing.assert_close(compiled, eager, atol=1e-3, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("micro_batch", [None, 16])
def test_inductor_run_matches_eager_run_on_gpu(micro_batch):
    settings = TINY | {"train.steps": 20, "train.micro_batch": micro_batch, "train.optimizer": "adamw", "eval": None}
    settings |= {"trainer.accelerator": "cuda", "trainer.precision": 32}
    eager, compiled = (
        load_weights(flowzoo.train("moons", settings | {"train.compile": enabled})) for enabled in (False, True)
    )
    torch.testing.assert_close(compiled, eager, atol=1e-3, rtol=0)
