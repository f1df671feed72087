"""The learning-rate scheduler of every built-in optimizer."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler


class ProgressLR(LRScheduler):
    """Sets the learning rate to `compute_learning_rate()`, a function of the training progress.

    It has no state and `step` is idempotent, so time budgets, phase changes and resuming need no bookkeeping.
    """

    def __init__(self, optimizer: Optimizer, compute_learning_rate: Callable[[], float]) -> None:
        self.compute_learning_rate = compute_learning_rate
        super().__init__(optimizer)
        # A `configure_optimizers` override may discard this scheduler, and must not keep the first warmup value.
        for group in optimizer.param_groups:
            group["lr"] = group["initial_lr"]

    def get_lr(self) -> list[Any]:
        """Return the learning rate of each parameter group for the next step."""
        return [self.compute_learning_rate()] * len(self.optimizer.param_groups)

    def step(self, epoch: int | None = None) -> None:
        """Write the learning rates into the optimizer."""
        self._last_lr = self.get_lr()
        for group, learning_rate in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            group["lr"] = learning_rate

    def state_dict(self) -> dict[str, Any]:
        """Return no state: the checkpoint stores the training progress."""
        return {}
