"""Weight standardization and batch-channel normalization (arXiv 1903.10520), which work on a batch of one."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

MOMENTUM = 0.05


class StandardizedConv(nn.Conv2d):
    """Standardizes each filter to mean 0 and norm 1 in `forward`, so that EMA weights are standardized too."""

    def forward(self, x: Tensor) -> Tensor:
        size = self.weight[0].numel()
        standardized = functional.layer_norm(self.weight, self.weight.shape[1:], eps=1e-8)
        return self._conv_forward(x, standardized.to(self.weight.dtype) / size**0.5, self.bias)


class BatchChannelNorm(nn.Module):
    """Normalizes each channel by running statistics, and then each group of an example's channels.

    The statistics are updated once per step from the global batch, so ranks and micro-batches do not affect them.
    """

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, groups: int, width: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))
        self.register_buffer("running_mean", torch.zeros(width))
        self.register_buffer("running_var", torch.ones(width))
        self.groups = nn.GroupNorm(groups, width)
        self.step_moments: list[Tensor] = []

    def forward(self, h: Tensor) -> Tensor:
        if self.training and torch.is_grad_enabled():
            offsets = h.detach().float() - self.running_mean[:, None, None]
            sums = [offsets.mean((2, 3)).sum(0), offsets.square().mean((2, 3)).sum(0)]
            self.step_moments.append(torch.stack([*sums, torch.full_like(sums[0], len(h))]))
        scale = self.weight * (self.running_var + 1e-5).rsqrt()
        return self.groups(
            torch.addcmul((self.bias - scale * self.running_mean)[:, None, None], h, scale[:, None, None])
        )

    def finish_step(self, all_reduce_sum: Callable[[Tensor], Tensor]) -> None:
        """Update the running statistics from the moments of this step."""
        if self.step_moments:
            offset, square, count = all_reduce_sum(torch.stack(self.step_moments).sum(0))
            self.running_mean.add_(MOMENTUM * offset / count)
            self.running_var.lerp_(square / count, MOMENTUM)
            self.step_moments.clear()
