"""Selection of the default training precision."""

import torch

MIN_CPU_BFLOAT16_PARAMETER_COUNT = 5_000_000  # In smaller networks, casts cost as much as bfloat16 matmuls save.


def has_fast_bfloat16(device: str) -> bool:
    """Return whether the device type `device` has native bfloat16 instructions."""
    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device == "cpu" and any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))


def is_fast_bfloat16_run(precision: str, device: torch.device) -> bool:
    """Return whether a Trainer with `precision` computes in native bfloat16 on `device`."""
    return precision == "bf16-mixed" and has_fast_bfloat16(device.type)


def select_precision(accelerator: str, parameter_count: int) -> str:
    """Return the Lightning precision for training a network of `parameter_count` parameters on `accelerator`."""
    default_device = torch.accelerator.current_accelerator(check_available=True)
    device = (default_device.type if default_device else "cpu") if accelerator in ("auto", "gpu") else accelerator
    if device == "cuda" and torch.cuda.is_available():
        return "bf16-mixed" if has_fast_bfloat16(device) else "16-mixed"
    is_large = parameter_count >= MIN_CPU_BFLOAT16_PARAMETER_COUNT
    return "bf16-mixed" if device == "cpu" and is_large and has_fast_bfloat16(device) else "32-true"
