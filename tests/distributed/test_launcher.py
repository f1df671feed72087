"""Launcher detection, and communication through the rendezvous store."""

import inspect
import os
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loops.training_epoch_loop import _TrainingEpochLoop

import flowzoo
from flowzoo import FlowzooError
from flowzoo.runs.launcher import detect_launcher, launch_fabric
from flowzoo.runs.trainer import build_trainer
from tests.support.processes import make_srun_environment, run_job
from tests.support.runs import TINY, format_overrides

ALLOCATION = {"SLURM_JOB_ID": 7, "SLURM_NTASKS": 8, "SLURM_NNODES": 4, "SLURM_NODELIST": "node[1-4]"}
ALLOCATION |= {"SLURM_PROCID": 0, "SLURM_LOCALID": 0, "SLURM_NODEID": 0}
STEP = ALLOCATION | {"SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 4, "SLURM_STEP_NUM_NODES": 2}
STEP |= {"SLURM_STEP_TASKS_PER_NODE": "2(x2)", "SLURM_STEP_NODELIST": "node[3-4]"}


@pytest.fixture
def set_environment(monkeypatch):
    def update_environment(variables):
        monkeypatch.setattr(os, "environ", os.environ | {name: str(value) for name, value in variables.items()})

    return update_environment


@pytest.mark.parametrize(
    ("variables", "expected_world_size"),
    [
        (ALLOCATION, 1),
        (STEP, 4),
        (STEP | {"SLURM_JOB_NAME": "bash"}, 4),
        (STEP | {"SLURM_JOB_NAME": "interactive", "SLURM_PTY_PORT": 1}, 4),
        (STEP | {"SLURM_STEP_ID": 0xFFFFFFFA}, 1),
        (STEP | {"SLURM_STEP_NUM_TASKS": 1}, 1),
    ],
)
def test_world_size_follows_the_slurm_step(variables, expected_world_size, set_environment, monkeypatch):
    set_environment(variables)
    monkeypatch.setattr("flowzoo.runs.launcher.has_controlling_terminal", lambda: False)
    trainer = build_trainer({"accelerator": "cpu"}, [])
    assert trainer.world_size == expected_world_size
    if expected_world_size > 1:
        assert (trainer.num_devices, trainer.strategy.cluster_environment.main_address) == (2, "node3")


def test_pty_shell_counts_as_one_process(set_environment, monkeypatch):
    set_environment(STEP | {"SLURM_PTY_PORT": 1})
    monkeypatch.setattr("flowzoo.runs.launcher.has_controlling_terminal", lambda: True)
    monkeypatch.setattr(os, "isatty", lambda _: False)  # as under nohup
    assert build_trainer({"accelerator": "cpu"}, []).world_size == 1
    set_environment({"SLURM_TASK_PID": os.getpid()})  # srun --pty flowzoo train
    assert build_trainer({"accelerator": "cpu"}, []).world_size == 4


def test_slurm_misconfigurations_name_the_option(set_environment, monkeypatch):
    set_environment(STEP)
    with pytest.raises(FlowzooError, match=r"`devices=3` cannot be used.*4 tasks"):
        launch_fabric(3)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(FlowzooError, match="--gpus-per-node=2 instead of --gpus-per-task"):
        detect_launcher()
    set_environment({"SLURM_STEP_TASKS_PER_NODE": "3,1"})
    with pytest.raises(FlowzooError, match="--ntasks-per-node"):
        build_trainer({"accelerator": "cpu"}, [])


def test_eval_launches_processes_in_a_single_task_job(set_environment, monkeypatch):
    set_environment(ALLOCATION | {"SLURM_NTASKS": 1})
    monkeypatch.setattr("lightning.fabric.Fabric.launch", lambda self: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    fabric = launch_fabric(2)
    assert fabric.world_size == 2 and not fabric.strategy.cluster_environment.creates_processes_externally


STORE_ONLY_PLUGIN = """
import torch, flowzoo
from flowzoo.training.distributed import context as ranks

ranks.has_cpu_backend = lambda: False  # as under NCCL

def check_reducer(self):
    reducer = ranks.HostReducer(self.distributed_context)
    key_count = reducer.store.num_keys()
    for index in range(200):
        assert reducer.all_reduce_max(index + 0.1 * ((index + self.global_rank) % 2)) == index + 0.1
    assert reducer.store.num_keys() < key_count + 10
    assert len(torch.distributed.distributed_c10d._world.pg_map) == 1
    torch.save(self.progress.seconds, f"seconds-{self.global_rank}.pt")

flowzoo.Method.on_train_end = check_reducer
"""


@pytest.mark.distributed
def test_ranks_synchronize_through_the_store_without_another_process_group():
    Path("plugin.py").write_text(STORE_ONLY_PLUGIN)
    settings = TINY | {"train.steps": 5, "eval": None}
    run_job(
        "train",
        "moons",
        *format_overrides(settings),
        "--plugin",
        "plugin.py",
        "--out",
        "run",
        ranks=2,
        launcher=make_srun_environment,
    )
    assert torch.load("seconds-0.pt") == torch.load("seconds-1.pt") and flowzoo.load("run").metadata.step == 5


def test_lightning_still_calls_the_private_methods_that_are_overridden():
    trainer = Trainer(accelerator="cpu", logger=False)
    assert callable(trainer._signal_connector.register_signal_handlers)
    assert callable(trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor)
    assert "self._signal_connector.register_signal_handlers()" in inspect.getsource(Trainer)
    assert "self._broadcast_sigterm_tensor()" in inspect.getsource(_TrainingEpochLoop)
