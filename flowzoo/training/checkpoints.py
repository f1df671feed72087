"""Checkpoint IO: atomic writes, reads that execute no code, and rotation of numbered checkpoints."""

import io
import shutil
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins import CheckpointIO
from torch import nn

from flowzoo.models.checkpoint import read_checkpoint
from flowzoo.models.run_layout import LAST_CHECKPOINT, list_step_checkpoints
from flowzoo.nets.lora import has_lora
from flowzoo.utils.files import write_atomically


class AtomicCheckpointIO(CheckpointIO):
    """Replaces Lightning's writer, which uses the system's temporary directory and suppresses permission errors."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        # Unlike `torch.save` to a path, a Python file reports a full disk as an OSError.
        buffer = io.BytesIO()
        torch.save(checkpoint, buffer)
        with write_atomically(Path(path)) as temporary_path:
            temporary_path.write_bytes(buffer.getbuffer())

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: Any = None) -> dict[str, Any]:
        return read_checkpoint(Path(path), mmap=False)

    def remove_checkpoint(self, path: Any) -> None:
        Path(path).unlink(missing_ok=True)


def rotate_checkpoints(run_directory: Path, step: int, keep: int) -> None:
    """Copy `last.ckpt` to `step-N.ckpt`, and delete all but the newest `keep` numbered checkpoints."""
    last = run_directory / LAST_CHECKPOINT
    if keep:
        with write_atomically(last.with_name(f"step-{step}.ckpt")) as temporary_path:
            shutil.copyfile(last, temporary_path)  # With a hard link, corruption would affect both files.
    checkpoint_paths = [path for path in list_step_checkpoints(run_directory) if int(path.stem[5:]) <= step]
    for path in checkpoint_paths[: max(len(checkpoint_paths) - keep, 0)]:
        path.unlink()


def get_omitted_keys(generator: nn.Module, ema: nn.Module) -> set[str]:
    """Return the state-dict keys that checkpoints omit.

    The checkpoint's model has the EMA weights and the frozen weights. With LoRA, the init model has the frozen ones.
    """
    state, has_adapters, ema_parameters = generator.state_dict(), has_lora(ema), set(ema.parameters())
    frozen = [
        name
        for name, parameter in generator.named_parameters()
        # A parameter that was frozen after the EMA was created is not shared with it, and may differ from it.
        if not parameter.requires_grad and name in state and (has_adapters or parameter in ema_parameters)
    ]
    ema_keys = frozen if has_adapters else ema.state_dict()  # The stored model has its adapters merged.
    return {f"generator.{name}" for name in frozen} | {f"ema.{name}" for name in ema_keys}
