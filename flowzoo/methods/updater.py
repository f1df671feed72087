"""The mechanics of a method's step: micro-batched backward passes, and the optimizer, scheduler and EMA updates."""

import copy
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from flowzoo.data.batches import Batch
from flowzoo.methods.loader_batches import split_batch
from flowzoo.methods.metric_recorder import MetricBuffer
from flowzoo.training.distributed.fsdp import ShardedEMA
from flowzoo.training.distributed.gradients import AttachParameters, GradientReducer
from flowzoo.training.ema import EMA
from flowzoo.training.lr_scheduler import ProgressLR
from flowzoo.training.optimizer import MuonAdamW
from flowzoo.training.rng import BatchRNG, RandomStream, seed_dropout
from flowzoo.utils.errors import FlowzooError
from flowzoo.utils.logs import logger

if TYPE_CHECKING:
    from flowzoo.methods.base import Method


def build_scheduled_optimizers(
    method: "Method", modules: Sequence[nn.Module]
) -> tuple[list[Optimizer], list[dict[str, Any]]]:
    """Implement `Method.build_optimizers`."""
    assigned = {parameter for module in modules for parameter in module.parameters()}
    unassigned = nn.ParameterList(p for p in method.parameters() if p.requires_grad and p not in assigned)
    optimizers: list[Optimizer] = [
        MuonAdamW(module, method.settings) for module in (nn.ModuleList([modules[0], unassigned]), *modules[1:])
    ]
    schedulers = [
        {"scheduler": ProgressLR(optimizer, partial(method.compute_learning_rate, index)), "interval": "step"}
        for index, optimizer in enumerate(optimizers)
    ]
    return optimizers, schedulers


def clear_gradients(optimizer: Optimizer) -> None:
    """Set the gradients to None, without the profiler overhead of `optimizer.zero_grad`."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = None


@contextmanager
def freeze_parameters(module: nn.Module) -> Iterator[None]:
    """Disable the gradients of `module` temporarily. If they stayed disabled, a later `fit` would not optimize it."""
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    for parameter in parameters:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in parameters:
            parameter.requires_grad_(True)


class Updater:
    """Updates the weights of `method` during one `fit`. The method must already be on its device."""

    def __init__(self, method: "Method") -> None:
        self.method, self.recorder = method, method.metric_recorder
        self.ema = (ShardedEMA if method.is_sharded else EMA)(method.ema, method.generator, method.settings.ema)
        self.auxiliary_loss_hooks, self.step_end_hooks = (
            [getattr(layer, hook) for layer in method.generator.modules() if hasattr(layer, hook)]
            for hook in ("pop_auxiliary_loss", "finish_step")
        )
        model = self.trainer.strategy.model
        requires_all_parameters = isinstance(model, DistributedDataParallel) and not model.find_unused_parameters
        self.ddp_parameters = [p for p in method.parameters() if p.requires_grad] if requires_all_parameters else []
        self.global_batch_index = 0  # equals the step, unless the Trainer accumulates gradients
        self.is_step_open, self.start_time = False, time.monotonic() - method.progress.seconds
        self.set_budget()
        self.step_progress_schedulers()

    @property
    def trainer(self) -> Trainer:
        """The method's Trainer. It is not stored, so that copying or pickling the method leaves it out."""
        return self.method.trainer

    @property
    def ema_weight(self) -> float:
        """The EMA's interpolation weight in the current step."""
        return self.ema.compute_weight(self.method.progress.step)

    def set_budget(self) -> None:
        """Take the budget from the settings, or else from the Trainer. Restart the warmup of an extended run."""
        progress, settings = self.method.progress, self.method.settings
        previous = copy.copy(progress)  # When resuming, it has the checkpoint's budget.
        if not settings.has_plateau_budget:
            progress.steps, progress.minutes = settings.steps, settings.minutes
        if not (progress.steps or progress.minutes or settings.has_plateau_budget):
            step_count = self.trainer.estimated_stepping_batches
            earlier_step_count = progress.step - self.trainer.global_step  # taken in another Trainer
            progress.steps = earlier_step_count + int(step_count) if 0 < step_count < float("inf") else None
        if progress.fraction != previous.fraction and previous.compute_lr_factor(0, settings.decay) < 1:
            progress.restart_warmup()
        if progress.is_finished and self.trainer.ckpt_path is None:
            logger.warning(
                f"The budget of `Train` (`steps`={progress.steps}, `minutes`={progress.minutes}) is exhausted at step "
                f"{progress.step}, so this `fit` stops after one step. Assign a larger budget to `method.settings`."
            )

    def begin_batch(self, batch: Batch, batch_index: int) -> BatchRNG:
        """Seed dropout for the epoch's batch `batch_index`, and return its RNG."""
        method, accumulation_count = self.method, self.trainer.accumulate_grad_batches
        accumulation_index = batch_index % accumulation_count
        if self.is_step_open and not accumulation_index:
            raise FlowzooError(f"{type(method).__name__}.optimizer_step must call `super().optimizer_step`.")
        self.is_step_open = True
        self.global_batch_index = index = method.progress.step * accumulation_count + accumulation_index
        # The last batch of an epoch may be smaller.
        method.batch_size = max(batch.total * accumulation_count, method.batch_size if batch_index else 0)
        seed_dropout(method.device, method.seed, RandomStream.DROPOUT, index, method.global_rank)
        generator = method.step_graph.generator if method.step_graph else None
        return BatchRNG(batch, method.device, method.seed, RandomStream.STEP_NOISE, index, generator=generator)

    def run_step(self, batch: Batch, rng: BatchRNG, ema_weight: float | Tensor) -> MetricBuffer:
        """Run `train_on` and the EMA update, which is all of a step's device work, and return the step's metrics."""
        with self.recorder.capture_metrics() as metrics:
            self.method.train_on(batch, rng)
        self.finish_step(ema_weight)
        return metrics

    def advance_progress(self) -> None:
        """Count the step, record metrics at the end of an interval, and stop at the end of the budget."""
        progress, self.is_step_open = self.method.progress, False
        progress.advance_step(self.method.all_reduce_max(time.monotonic() - self.start_time))
        if progress.step % self.recorder.interval_steps == 0 or progress.is_finished:
            self.recorder.flush_metrics()
        if progress.is_finished:
            self.trainer.should_stop = True

    def accumulate_micro_batches(self, batch: Batch, rng: BatchRNG) -> Tensor:
        """Backpropagate `compute_loss` on all micro-batches but the last, and return the last one's objective.

        DDP reduces the accumulated gradients during the backward pass of that objective.
        """
        size, contributions = self.method.settings.micro_batch, []
        micro_batches = split_batch(batch, size) if size else [batch]
        for micro_batch, micro_rng in zip(micro_batches, rng.split_rows(micro_batches) if size else [rng], strict=True):
            row_count = micro_batch.stop - micro_batch.start
            self.recorder.micro_batch_weight = row_count * len(micro_batches) / (batch.stop - batch.start)
            losses = self.method.compute_loss(micro_batch, micro_rng)
            if losses.shape != (row_count,):
                raise FlowzooError(
                    f"`compute_loss` must return one value for each example, shape ({row_count},); "
                    f"got shape {tuple(losses.shape)}."
                )
            objective, contribution = self.reduce_losses(losses, row_count, batch.total)
            contributions.append(contribution)
            if micro_batch is not micro_batches[-1]:
                self.run_backward(objective / self.trainer.accumulate_grad_batches)
        self.recorder.micro_batch_weight = 1.0
        self.recorder.capture_loss("loss", contributions)
        return objective

    def attach_parameters(self, objective: Tensor) -> Tensor:
        """Return `objective` in a form that DDP can reduce even if some parameters are unused."""
        return AttachParameters.apply(objective, *self.ddp_parameters) if self.ddp_parameters else objective

    def update_from_compute_loss(self, batch: Batch, rng: BatchRNG) -> None:
        """Step optimizer 0 on `compute_loss`, outside Lightning's automatic optimization."""
        with self.disable_ddp_sync():
            objective = self.accumulate_micro_batches(batch, rng)
            with self.reduce_gradients(0):
                self.run_backward(objective)
        self.step_optimizer(0)

    def update_from_function(
        self, loss: Callable[..., Tensor], batch: Batch, inputs: tuple[Any, ...], optimizer_index: int, name: str
    ) -> None:
        """Implement `Method.update`."""
        contributions, micro_batches = [], list(self.method.split_micro_batches(*inputs))
        with self.disable_ddp_sync():
            for arguments in micro_batches:
                objective, contribution = self.reduce_losses(loss(*arguments), len(arguments[0]), batch.total)
                with self.reduce_gradients(optimizer_index) if arguments is micro_batches[-1] else nullcontext():
                    self.run_backward(objective)
                contributions.append(contribution)
        self.recorder.capture_loss(name, contributions)
        self.step_optimizer(optimizer_index)

    def reduce_losses(self, losses: Tensor, row_count: int, global_batch_size: int) -> tuple[Tensor, Tensor]:
        """Return the objective to backpropagate, and the contribution of `losses` to the global batch's mean."""
        contribution = losses.sum() / global_batch_size
        objective = sum((hook() * row_count / global_batch_size for hook in self.auxiliary_loss_hooks), contribution)
        if (world_size := self.trainer.world_size) > 1:
            objective = objective * world_size  # Gradients are averaged over ranks, whose row counts may differ.
        return objective, contribution.detach()

    def run_backward(self, objective: Tensor) -> None:
        """Backpropagate with Lightning's hooks and loss scaling."""
        self.trainer.strategy.backward(objective, None)
        torch.clear_autocast_cache()  # It may hold weights that the optimizer is about to change.

    def disable_ddp_sync(self) -> Any:
        """Return a context in which backward passes do not start DDP's reduction."""
        return getattr(self.trainer.strategy, "block_backward_sync", nullcontext)()

    def reduce_gradients(self, optimizer_index: int) -> AbstractContextManager[None]:
        """Return a context whose backward pass averages one optimizer's gradients over ranks."""
        if self.trainer.world_size == 1 or self.method.is_sharded:
            return nullcontext()
        groups = self.trainer.optimizers[optimizer_index].param_groups
        parameters = [p for group in groups for p in group["params"] if p.requires_grad]
        # The module's order follows the forward pass, unlike that of the parameter groups.
        positions = {parameter: index for index, parameter in enumerate(self.method.parameters())}
        parameters.sort(key=lambda parameter: positions.get(parameter, -1))
        return GradientReducer(parameters).reduce_during_backward()

    def step_optimizer(self, optimizer_index: int) -> None:
        """Step one optimizer, and clear its gradients."""
        optimizer = self.trainer.optimizers[optimizer_index]
        if optimizer_index == 0:
            self.step_counted_optimizer()
        else:
            self.trainer.strategy.optimizer_step(optimizer, lambda: None)
        clear_gradients(optimizer)

    def step_counted_optimizer(self) -> None:
        """Step optimizer 0 through Lightning's wrapper, which increments `global_step` under manual optimization."""
        wrappers = self.method.optimizers()
        (wrappers[0] if isinstance(wrappers, list) else wrappers).step()

    def finish_step(self, ema_weight: float | Tensor) -> None:
        """Update the layers' running statistics and the EMA."""
        for hook in self.step_end_hooks:
            hook(self.method.all_reduce_sum)
        self.ema.update_weights(ema_weight)

    def step_progress_schedulers(self) -> None:
        """Apply changes of the budget or the phase that were made after the schedulers' last step."""
        for config in self.trainer.lr_scheduler_configs:
            if isinstance(config.scheduler, ProgressLR):
                config.scheduler.step()

    def step_manual_schedulers(self) -> None:
        """Step the schedulers as Lightning does under automatic optimization."""
        method, trainer = self.method, self.trainer
        for config in trainer.lr_scheduler_configs:
            if isinstance(config.scheduler, ReduceLROnPlateau):
                raise FlowzooError(f"ReduceLROnPlateau needs `compute_loss`; {type(method).__name__} uses `train_on`.")
            if config.interval == "step" or trainer.is_last_batch:
                count = method.progress.step if config.interval == "step" else trainer.current_epoch + 1
                if count % config.frequency == 0:
                    method.lr_scheduler_step(config.scheduler, None)
