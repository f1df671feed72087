"""Buffers a method's losses and `self.log` values on the device, and records their means once per logging interval."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from flowzoo.utils.errors import DivergenceError

if TYPE_CHECKING:
    from flowzoo.methods.base import Method

DEFAULT_INTERVAL_STEPS = 50  # for a Trainer that does not log


class MetricBuffer(NamedTuple):
    """Lists of scalar tensors by name. It is a tuple so that a CUDA graph can return it."""

    losses: dict[str, list[Tensor]]  # this rank's contribution to each update's loss
    logged: dict[str, list[Tensor]]  # the values passed to `self.log`

    @classmethod
    def create_empty(cls) -> Self:
        """Return a buffer without values."""
        return cls({}, {})

    def extend_values(self, other: "MetricBuffer") -> None:
        """Append the values of `other`."""
        for destination, source in zip(self, other, strict=True):
            for name, values in source.items():
                destination.setdefault(name, []).extend(values)


class MetricRecorder:
    """Implements `Method.log` and the method's `history`."""

    def __init__(self, method: "Method") -> None:
        self.method = method
        self.interval_metrics = MetricBuffer.create_empty()
        self.captured_metrics: MetricBuffer | None = None
        self.log_arguments: dict[str, tuple[tuple[Any, ...], dict[str, Any]]] = {}
        self.micro_batch_weight = 1.0  # the current micro-batch's size, relative to the mean size
        self.aggregated_names: set[str] = set()  # of metrics that Lightning aggregates, such as `val_loss`
        self.learning_rate = 0.0  # of the last step

    @property
    def interval_steps(self) -> int:
        """The number of steps between reads from the device."""
        return getattr(self.method.trainer, "log_every_n_steps", 0) or DEFAULT_INTERVAL_STEPS

    @contextmanager
    def capture_metrics(self) -> Iterator[MetricBuffer]:
        """Collect losses and `log` calls as tensors, so that a CUDA graph can replay them."""
        self.captured_metrics = MetricBuffer.create_empty()
        try:
            yield self.captured_metrics
        finally:
            self.captured_metrics = None

    def capture_loss(self, name: str, contributions: list[Tensor]) -> None:
        """Capture one update's loss, the sum of its micro-batches' `contributions`."""
        assert self.captured_metrics is not None
        self.captured_metrics.losses.setdefault(name, []).append(sum(contributions[1:], contributions[0]).float())

    def log_value(self, name: str, value: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Capture `value` inside a step. Elsewhere, pass it to Lightning at once."""
        method = self.method
        scalar = convert_to_scalar(value, method.device)
        if self.captured_metrics is not None and scalar is not None:
            self.captured_metrics.logged.setdefault(name, []).append(self.micro_batch_weight * scalar)
            self.log_arguments[name] = args, kwargs
        elif not method.is_validating:  # An evaluation callback's loss computations are not logged.
            LightningModule.log(method, name, value, *args, **kwargs)
            if method._trainer is None or method.trainer.sanity_checking:
                return
            if method.trainer.training and scalar is not None:
                self.interval_metrics.logged.setdefault(name, []).append(scalar.clone())
            else:
                self.aggregated_names.add(name)

    def commit_metrics(self, metrics: MetricBuffer, row_count: int) -> None:
        """Buffer the captured `metrics` of a training batch, and pass its `log` calls to Lightning."""
        self.interval_metrics.extend_values(metrics)
        self.learning_rate = self.method.trainer.optimizers[0].param_groups[0]["lr"]
        for name, values in metrics.logged.items():
            args, kwargs = self.log_arguments[name]
            kwargs = kwargs | {"batch_size": kwargs.get("batch_size") or row_count}
            LightningModule.log(self.method, name, torch.stack(values).mean(), *args, **kwargs)

    def flush_metrics(self) -> None:
        """Read the buffered metrics from the device and record their means. Raise if a loss is not finite."""
        (losses, logged), self.interval_metrics = self.interval_metrics, MetricBuffer.create_empty()
        if losses:
            means = self.method.all_reduce_sum(compute_means(losses))
            self.require_finite([means], "loss")
            self.method.log_metrics(dict(zip(losses, means.tolist(), strict=True)) | {"lr": float(self.learning_rate)})
        values = dict(zip(logged, compute_means(logged).tolist(), strict=True)) if logged else {}
        if self.aggregated_names:
            for key, value in self.method.trainer.callback_metrics.items():
                if key.partition("/dataloader_idx_")[0] in self.aggregated_names:
                    values[key] = float(value)
            self.aggregated_names.clear()
        if values:
            self.update_history(values)

    def update_history(self, values: dict[str, float]) -> None:
        """Add `values` to the current step's row of the history."""
        history, step = self.method.history, self.method.progress.step
        if not history or history[-1]["step"] != step:
            history.append({"step": step, "seconds": round(self.method.progress.seconds, 2)})
        history[-1].update(values, step=step)

    def require_finite(self, tensors: list[Tensor], description: str) -> None:
        """Raise a divergence error that names `description`, unless all values of `tensors` are finite."""
        if not torch.stack([tensor.isfinite().all() for tensor in tensors]).all():
            raise DivergenceError(
                f"Training stopped at step {self.method.progress.step}: the {description} became non-finite (NaN or "
                f"infinity). Earlier checkpoints are intact. {self.method.explain_divergence()}"
            )


def compute_means(metrics: dict[str, list[Tensor]]) -> Tensor:
    """Return the mean of each list, shape (len(metrics),)."""
    return torch.stack([torch.stack(values).mean() for values in metrics.values()])


def convert_to_scalar(value: object, device: torch.device) -> Tensor | None:
    """Return a number or a one-element tensor as a float32 scalar on `device`, and None for any other value."""
    if isinstance(value, Tensor):
        return value.detach().reshape(()).to(device, torch.float32) if value.numel() == 1 else None
    return torch.full((), float(value), device=device) if isinstance(value, int | float) else None
