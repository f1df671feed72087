"""The device that networks are built for. It sets the dtype in which large frozen weights are loaded."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

_device: ContextVar[str | None] = ContextVar("target_device", default=None)


@contextmanager
def set_target_device(device: str) -> Iterator[None]:
    """Set the target `device`. The outermost call wins, since a run loads on the CPU and then trains on a GPU."""
    token = _device.set(_device.get() or device)
    try:
        yield
    finally:
        _device.reset(token)


def get_frozen_dtype() -> torch.dtype:
    """Return bfloat16 if the target is a GPU that supports it, else float32."""
    on_gpu = _device.get() != "cpu" and torch.cuda.is_available()
    return torch.bfloat16 if on_gpu and torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32
