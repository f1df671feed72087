"""The compute that a run can expect. It uses nominal rates, not timings, so every rank gets the same result."""

import math
from dataclasses import dataclass

import torch

# Sustained training FLOP/s of small networks: of a CPU, and of one multiprocessor by major compute capability.
CPU_FLOP_RATE = 5e10
MULTIPROCESSOR_FLOP_RATES, DEFAULT_MULTIPROCESSOR_FLOP_RATE = {8: 3e11, 9: 8e11, 10: 12e11, 12: 4e11}, 1.5e11
CPU_STEP_SECONDS, GPU_STEP_SECONDS = 0.06, 0.02  # convert a budget in steps


@dataclass(frozen=True)
class ComputeBudget:
    """The resources of a run.

    Attributes:
        flop_count: The floating-point operations of the whole run, on all devices.
        gpu_count: The number of CUDA devices, or 0.
        gpu_memory_bytes: The memory of each.
    """

    flop_count: float
    gpu_count: int = 0
    gpu_memory_bytes: int = 0


def estimate_compute_budget(steps: int | None, minutes: float | None, gpu_count: int) -> ComputeBudget:
    """Return the resources of a budget of `steps` or `minutes` on `gpu_count` CUDA devices, or with 0 on a CPU."""
    step_seconds = GPU_STEP_SECONDS if gpu_count else CPU_STEP_SECONDS
    seconds = min(60 * (minutes or math.inf), step_seconds * (steps or math.inf))
    seconds = seconds if math.isfinite(seconds) else 0
    if not gpu_count:
        return ComputeBudget(seconds * CPU_FLOP_RATE)
    gpu = torch.cuda.get_device_properties(0)
    rate = gpu.multi_processor_count * MULTIPROCESSOR_FLOP_RATES.get(gpu.major, DEFAULT_MULTIPROCESSOR_FLOP_RATE)
    return ComputeBudget(seconds * rate * gpu_count, gpu_count, gpu.total_memory)
