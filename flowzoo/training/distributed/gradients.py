"""Gradient reduction in the cases that `DistributedDataParallel` does not handle by default."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, distributed, nn

BUCKET_BYTES = 25 * 2**20  # DDP's default


class GradientReducer:
    """Averages gradients over ranks, in buckets that are sent while the backward pass still runs.

    It serves methods that update several optimizers in a step, which DDP's reducer does not support. Buckets are sent
    in one order on all ranks, so an unused parameter only delays its bucket and the later ones.
    """

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        self.buckets: list[list[nn.Parameter]] = []
        byte_count = BUCKET_BYTES
        for parameter in reversed(parameters):  # approximately the order of the backward pass
            if byte_count >= BUCKET_BYTES:
                self.buckets.append([])
                byte_count = 0
            self.buckets[-1].append(parameter)
            byte_count += parameter.nbytes
        self.ready_parameters: set[Tensor] = set()
        self.collectives: list[tuple[Any, Tensor]] = []

    @contextmanager
    def reduce_during_backward(self) -> Iterator[None]:
        """Enclose the last backward pass of an update. On exit, every parameter has its averaged gradient."""
        with ExitStack() as hooks:
            for parameter in (parameter for bucket in self.buckets for parameter in bucket):
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(self.send_ready_buckets))
            yield
        for bucket in self.buckets[len(self.collectives) :]:
            self.send_bucket(bucket)
        for bucket, (collective, flat_gradient) in zip(self.buckets, self.collectives, strict=True):
            collective.wait()
            chunks = flat_gradient.div_(distributed.get_world_size()).split([p.numel() for p in bucket])
            for parameter, chunk in zip(bucket, chunks, strict=True):
                parameter.grad = torch.empty_like(parameter).copy_(chunk.view(parameter.shape))

    def send_ready_buckets(self, parameter: Tensor) -> None:
        """Record that `parameter` has its gradient, and start the reductions that no longer wait for one."""
        self.ready_parameters.add(parameter)
        for bucket in self.buckets[len(self.collectives) :]:
            if not self.ready_parameters.issuperset(bucket):
                break
            self.send_bucket(bucket)

    def send_bucket(self, bucket: list[nn.Parameter]) -> None:
        """Start the sum of the bucket's gradients. A missing gradient counts as zero."""
        flat_gradient = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).reshape(-1) for p in bucket])
        self.collectives.append((distributed.all_reduce(flat_gradient, async_op=True), flat_gradient))


class AttachParameters(torch.autograd.Function):
    """Returns the loss unchanged, with every parameter in its autograd graph.

    DDP's reducer then treats the gradient of an unused parameter as zero. `find_unused_parameters` would traverse the
    graph and run an extra collective in every step.
    """

    @staticmethod
    def forward(context: Any, loss: Tensor, *parameters: Tensor) -> Tensor:
        """Return a copy of `loss`."""
        context.parameter_count = len(parameters)
        return loss.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        """Pass `gradient` to the loss only."""
        return gradient, *[None] * context.parameter_count
