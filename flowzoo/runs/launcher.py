"""Detects the launcher of a run's processes: torchrun, SLURM's srun, or flowzoo itself."""

import logging
import os
import warnings
from typing import Any

import torch
from lightning.fabric import Fabric
from lightning.fabric.accelerators import CUDAAccelerator
from lightning.fabric.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Trainer

from flowzoo.utils.errors import FlowzooError

MAX_SLURM_STEP_ID = 0xFFFFFFF0  # Larger IDs are reserved, for example for the shell that salloc starts.


def has_controlling_terminal() -> bool:
    """Return whether the process can open its controlling terminal."""
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True


def is_in_pty_shell() -> bool:
    """Return whether a shell of `srun --pty` started this command, which the other tasks then never receive.

    Only task 0 gets the terminal. A nested srun inherits SLURM_PTY_PORT, but its tasks have no terminal.
    """
    is_task_process = os.environ.get("SLURM_TASK_PID") == str(os.getpid())
    return "SLURM_PTY_PORT" in os.environ and not is_task_process and has_controlling_terminal()


class SlurmStepEnvironment(SLURMEnvironment):
    """The tasks of one `srun`. Lightning reads the allocation's variables, and an allocation can be larger."""

    @staticmethod
    def detect() -> bool:
        """Return whether srun started this command in several tasks. A batch script has no SLURM_STEP_ID."""
        is_step = int(os.environ.get("SLURM_STEP_ID", MAX_SLURM_STEP_ID + 1)) <= MAX_SLURM_STEP_ID
        return is_step and int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and not is_in_pty_shell()

    def __init__(self) -> None:  # Lightning's constructor rejects --ntasks, and warns about some job names.
        self.auto_requeue, self.requeue_signal = False, None
        self.node_count = int(os.environ["SLURM_STEP_NUM_NODES"])
        if "," in (tasks_per_node := os.environ["SLURM_STEP_TASKS_PER_NODE"]):
            raise FlowzooError(
                f"srun placed unequal task counts on the nodes: {tasks_per_node}. Set --ntasks-per-node."
            )
        os.environ.setdefault("MASTER_ADDR", self.resolve_root_node_address(os.environ["SLURM_STEP_NODELIST"]))

    def world_size(self) -> int:
        return int(os.environ["SLURM_STEP_NUM_TASKS"])

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        if (num_devices * num_nodes, num_nodes) != (self.world_size(), self.node_count):
            raise ValueError(
                f"devices={num_devices} and num_nodes={num_nodes} do not match the {self.world_size()} tasks that "
                f"srun started on {self.node_count} nodes."
            )


def silence_lightning() -> None:
    """Suppress Lightning's INFO messages, and its warnings about unused GPUs and srun."""
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", ".*(GPU available but not used|The `srun` command).*")


def detect_launcher(accelerator: Any = "auto") -> tuple[ClusterEnvironment, dict[str, int]]:
    """Return the launcher's cluster environment, and its topology as the Trainer's `devices` and `num_nodes`."""
    environment: ClusterEnvironment
    if TorchElasticEnvironment.detect():
        environment, local_world_size = TorchElasticEnvironment(), int(os.environ["LOCAL_WORLD_SIZE"])
    elif SlurmStepEnvironment.detect():
        environment = step = SlurmStepEnvironment()
        local_world_size = step.world_size() // step.node_count
        # Lightning indexes GPUs by local rank, and NCCL's peer-to-peer transport needs to see the other tasks' GPUs.
        if accelerator != "cpu" and 0 < (gpu_count := torch.cuda.device_count()) < local_world_size:
            raise FlowzooError(
                f"srun started {local_world_size} tasks on this node, but this task sees only {gpu_count} GPUs. Use "
                f"--gpus-per-node={local_world_size} instead of --gpus-per-task, or add --gpu-bind=none."
            )
    else:  # This includes a SLURM job without srun or with one task, where Lightning would start no processes.
        return LightningEnvironment(), {"devices": 1}
    return environment, {"devices": local_world_size, "num_nodes": environment.world_size() // local_world_size}


def count_gpus(trainer_options: dict[str, Any]) -> int:
    """Return the number of CUDA devices on all nodes that a recipe's `trainer` section selects."""
    accelerator = trainer_options.get("accelerator", "auto")
    if accelerator not in ("auto", "gpu", "cuda") or not torch.cuda.is_available():
        return 0
    options = detect_launcher(accelerator)[1] | trainer_options
    try:
        indices = CUDAAccelerator.parse_devices(-1 if options["devices"] == "auto" else options["devices"])
        return len(indices or ()) * int(options.get("num_nodes", 1))
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise FlowzooError(f"The trainer section is not valid: {error}") from error


def launch_fabric(device_count: int) -> Fabric:
    """Join the launcher's processes or, without a launcher, start `device_count` processes."""
    silence_lightning()
    environment, topology = detect_launcher()
    options: dict[str, Any] = topology | {"devices": device_count}
    try:
        fabric = Fabric(**options, strategy="ddp", plugins=environment)
        environment.validate_settings(device_count, options.get("num_nodes", 1))
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise FlowzooError(f"`devices={device_count}` cannot be used: {error}") from error
    fabric.launch()
    return fabric


def is_child_process(trainer: Trainer) -> bool:
    """Return whether Lightning's subprocess launcher in local rank 0 started this process."""
    return trainer.local_rank > 0 and isinstance(
        getattr(trainer.strategy, "cluster_environment", None), LightningEnvironment
    )
