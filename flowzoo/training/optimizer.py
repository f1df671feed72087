"""One optimizer that applies Muon to weight matrices and torch's fused AdamW to all other parameters.

`torch.optim.Muon` accepts only 2-D weights and always computes in bfloat16, which most CPUs emulate slowly.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from flowzoo.config.schema import Train
from flowzoo.training.precision import has_fast_bfloat16

MIN_MUON_DIMENSION = 10  # Muon does not improve narrower weights, such as depthwise filters.
MIN_LARGE_PRODUCT_SIZE = 2**25  # On a CPU, products with fewer multiplications use the plain float32 iteration.
A, B, C = 3.4445, -4.775, 2.0315  # An iteration maps X to (A + B·G + C·G²)·X, where G = X·Xᵀ.
ITERATION_COUNT = 5


def run_newton_schulz(x: Tensor) -> Tensor:
    """Apply the Newton–Schulz iteration to matrices of shape (batch, rows, columns), with rows <= columns."""
    for _ in range(ITERATION_COUNT):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=B, alpha=C), x, beta=A)
    return x


def run_newton_schulz_on_gram(x: Tensor) -> Tensor:
    """Compute the same result with two wide products instead of ten. G squares the condition number: use float32."""

    def compute_factor(gram: Tensor) -> Tensor:
        factor = torch.baddbmm(gram, gram, gram, beta=B, alpha=C)
        factor.diagonal(dim1=1, dim2=2).add_(A)
        return factor

    gram = x @ x.mT
    product = factor = compute_factor(gram)
    for _ in range(ITERATION_COUNT - 1):
        gram = factor @ gram @ factor
        factor = compute_factor(gram)
        product = factor @ product
    return product @ x


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Map the singular values of `matrices`, shape (batch, rows, columns), to approximately 1."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp_min(1e-12)
    _, rows, columns = x.shape
    is_large = x.is_cuda or rows**2 * columns >= MIN_LARGE_PRODUCT_SIZE
    if is_large and has_fast_bfloat16(x.device.type):
        x = run_newton_schulz(x.bfloat16())
    else:
        x = run_newton_schulz_on_gram(x) if is_large and columns >= 2 * rows else run_newton_schulz(x)
    return (x.mT if is_tall else x).to(matrices.dtype, memory_format=torch.contiguous_format)


def find_muon_parameters(module: nn.Module) -> set[nn.Parameter]:
    """Return the weights of the linear layers and convolutions in `module` that Muon updates."""
    return {
        parameter
        for layer in module.modules()
        if isinstance(layer, nn.Linear | nn.modules.conv._ConvNd)
        for parameter in layer.parameters(recurse=False)
        if parameter.ndim > 1 and min(len(parameter), parameter[0].numel()) >= MIN_MUON_DIMENSION
    }


class MuonAdamW(torch.optim.Optimizer):
    """Muon's updates are scaled to AdamW's magnitude, so both use one learning rate (arXiv 2502.16982)."""

    device_lr: Tensor | None = None  # a device copy of `lr` for a CUDA graph, which would capture a float as a constant

    def __init__(self, module: nn.Module, train: Train) -> None:
        matrices = find_muon_parameters(module) if train.optimizer == "muon" else set()
        trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
        groups = [{"params": [p for p in trainable if (p in matrices) == muon], "muon": muon} for muon in (False, True)]
        super().__init__(groups, {"lr": train.lr, "betas": train.betas, "weight_decay": train.weight_decay})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters that have a gradient, and return the result of `closure`."""
        loss = closure() if closure else None
        for group in self.param_groups:
            if parameters := [parameter for parameter in group["params"] if parameter.grad is not None]:
                with torch.no_grad(), torch.autocast(parameters[0].device.type, enabled=False):
                    lr = group["lr"] if self.device_lr is None else self.device_lr
                    (self.apply_muon if group["muon"] else self.apply_adamw)(parameters, group, lr)
        return loss

    def apply_adamw(self, parameters: list[Any], group: dict[str, Any], lr: float | Tensor) -> None:
        """Apply torch's functional AdamW. The state keys "mean" and "square" are part of the checkpoint format."""
        for parameter in parameters:
            if not self.state[parameter]:
                self.state[parameter] = {name: torch.zeros_like(parameter) for name in ("mean", "square")}
            # The fused kernel requires the step count on the device, and loading a checkpoint leaves it on the CPU.
            count = self.state[parameter].get("step")
            if count is None or count.device != parameter.device:
                self.state[parameter]["step"] = torch.tensor(float(count or 0), device=parameter.device)
        means, squares, step_counts = ([self.state[p][name] for p in parameters] for name in ("mean", "square", "step"))
        adamw(
            *(parameters, [parameter.grad for parameter in parameters], means, squares, [], step_counts),
            fused=True,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=lr,
            weight_decay=group["weight_decay"],
            eps=1e-8,
            maximize=False,
        )

    def apply_muon(self, parameters: list[Any], group: dict[str, Any], lr: float | Tensor) -> None:
        """Apply Muon with Nesterov momentum. Matrices of equal shape are orthogonalized in one batch."""
        momentum, parameters_by_shape = group["betas"][0], defaultdict(list)
        for parameter in parameters:
            if not self.state[parameter]:
                self.state[parameter] = {"mean": torch.zeros_like(parameter)}
            parameters_by_shape[len(parameter), parameter[0].numel()].append(parameter)
        for shape, members in parameters_by_shape.items():
            gradients, means = [p.grad for p in members], [self.state[p]["mean"] for p in members]
            torch._foreach_lerp_(means, gradients, 1 - momentum)
            nesterov = torch._foreach_lerp(gradients, means, momentum)
            updates = orthogonalize_matrices(torch.stack([direction.reshape(shape) for direction in nesterov]))
            if group["weight_decay"]:
                torch._foreach_mul_(members, 1 - lr * group["weight_decay"])
            alpha = -lr * 0.2 * max(shape) ** 0.5
            if isinstance(alpha, Tensor):  # `_foreach_add_` does not accept a tensor as `alpha`.
                updates, alpha = updates * alpha, 1
            reshaped_updates = [update.reshape(p.shape) for update, p in zip(updates, members, strict=True)]
            torch._foreach_add_(members, reshaped_updates, alpha=alpha)
