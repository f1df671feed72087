"""The devices of an evaluation without a Trainer. A single process does not import Lightning."""

import torch

from flowzoo.models.sampling.sampler import get_default_device
from flowzoo.training.distributed.context import DistributedContext


def start_devices(device_count: int) -> tuple[torch.device, DistributedContext]:
    """Return this process's device and rank. With `device_count=1`, every process evaluates independently."""
    if device_count == 1:
        return get_default_device(), DistributedContext()
    from flowzoo.runs.launcher import launch_fabric

    fabric = launch_fabric(device_count)
    return fabric.device, DistributedContext(fabric.global_rank, fabric.world_size)
