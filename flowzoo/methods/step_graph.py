"""A method's whole step as one CUDA graph: noise, forward, backward, clipping, optimizers and EMA."""

from typing import TYPE_CHECKING, cast

import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import BaseFinetuning, GradientAccumulationScheduler, ModelPruning
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor

from flowzoo.data.batches import Batch
from flowzoo.methods.metric_recorder import MetricBuffer
from flowzoo.training.cuda_graph import GraphedFunction
from flowzoo.training.lr_scheduler import ProgressLR
from flowzoo.training.optimizer import MuonAdamW
from flowzoo.training.rng import BatchRNG

if TYPE_CHECKING:
    from flowzoo.methods.base import Method

# The modules of these packages keep no Python state between steps, which a replay would freeze.
STATELESS_PACKAGES = ("flowzoo.", "torch.nn.", "diffusers.", "torchcfm.")
GRAPH_DEVICE_TYPE = "cuda"
HOOKS_INSIDE_STEP = ("on_before_backward", "on_after_backward", "on_before_optimizer_step")
STEP_CHANGING_CALLBACKS = (BaseFinetuning, GradientAccumulationScheduler, ModelPruning)  # A replay would ignore them.


def supports_capture(method: "Method") -> bool:
    """Return whether `method`, its Trainer and its optimizers allow a step to be replayed."""
    trainer = method.trainer
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    return (
        method.has_static_step
        and method.device.type == GRAPH_DEVICE_TYPE
        and trainer.world_size == 1
        and trainer.accumulate_grad_batches == 1
        and not method.is_sharded
        and trainer.precision != "16-mixed"  # Its gradient scaler synchronizes.
        and not torch.is_anomaly_enabled()
        and all(isinstance(optimizer, MuonAdamW) for optimizer in trainer.optimizers)
        # Another scheduler may change the betas, or give the parameter groups different learning rates.
        and all(isinstance(config.scheduler, ProgressLR) for config in trainer.lr_scheduler_configs)
        and not any(isinstance(callback, STEP_CHANGING_CALLBACKS) for callback in callbacks)
        and not any(is_overridden(hook, callback, Callback) for callback in callbacks for hook in HOOKS_INSIDE_STEP)
    )


def should_capture(method: "Method") -> bool:
    """Apply `train.cuda_graph`. With `auto`, only code that is known to repeat identically is captured."""
    if method.settings.cuda_graph != "auto":
        return method.settings.cuda_graph and supports_capture(method)
    components = [*method.modules(), *getattr(method, "objectives", ())]
    return (
        not method.is_memory_bound
        and all(type(component).__module__.startswith(STATELESS_PACKAGES) for component in components)
        and supports_capture(method)
    )


class StepGraph:
    """Runs `Updater.run_step`. The values that change between steps reach the graph through device tensors."""

    rng: BatchRNG

    def __init__(self, method: "Method") -> None:
        self.method, self.generator = method, torch.Generator(method.device)
        self.optimizers = cast(list[MuonAdamW], method.trainer.optimizers)
        self.ema_weight = torch.zeros((), device=method.device)
        for optimizer in self.optimizers:
            optimizer.device_lr = torch.zeros((), device=method.device)
        self.function = GraphedFunction(self.run_step, method.device, [self.generator])

    def run_step(self, batch: Batch) -> MetricBuffer:
        """Run the captured region."""
        return self.method.updater.run_step(batch, self.rng, self.ema_weight)

    def __call__(self, batch: Batch, rng: BatchRNG, ema_weight: float) -> MetricBuffer:
        """Run one step and return its metrics. `rng` must use `self.generator`."""
        method = self.method
        self.rng, global_step = rng, method.trainer.global_step
        self.ema_weight.fill_(ema_weight)
        for optimizer in self.optimizers:
            cast(Tensor, optimizer.device_lr).fill_(optimizer.param_groups[0]["lr"])
        metrics: MetricBuffer = self.function(batch)
        if not method.automatic_optimization and method.trainer.global_step == global_step:
            method.updater.step_counted_optimizer()  # A replay leaves no gradients, so this only counts the step.
        return metrics

    def release_graph(self) -> None:
        """Free the graph's memory, and return the optimizers to their float learning rates."""
        self.function.reset()
        for optimizer in self.optimizers:
            optimizer.device_lr = None
