"""The LightningModule that every training method extends."""

import copy
import inspect
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, ClassVar, Self

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins import TorchCheckpointIO
from torch import Tensor, distributed, nn
from torch.optim import Optimizer

from flowzoo.codecs.space import Space
from flowzoo.config.loading import load_recipe
from flowzoo.config.schema import Train
from flowzoo.data.base import get_example_data
from flowzoo.data.batches import Batch
from flowzoo.generators.base import SamplingConfig, StoredModule
from flowzoo.generators.velocity_field import VelocityField
from flowzoo.methods import checkpoint_state, compatibility
from flowzoo.methods.loader_batches import convert_loader_output, select_rows
from flowzoo.methods.metric_recorder import MetricRecorder
from flowzoo.methods.modality_sets import AllExcept
from flowzoo.methods.step_graph import StepGraph, should_capture
from flowzoo.methods.updater import Updater, build_scheduled_optimizers, clear_gradients
from flowzoo.methods.validation import log_validation_loss, reject_explicit_validation
from flowzoo.models.metadata import ModelMetadata
from flowzoo.models.sampling.sampler import Sampler
from flowzoo.models.serialization import parse_metadata
from flowzoo.nets.lora import has_lora, merge_lora
from flowzoo.training.distributed.context import DistributedContext, HostReducer
from flowzoo.training.distributed.fsdp import FSDP2Strategy
from flowzoo.training.ema import create_frozen_copy
from flowzoo.training.progress import TrainingProgress
from flowzoo.training.rng import BatchRNG
from flowzoo.utils.errors import FlowzooError
from flowzoo.zoo.scorers import load_scorer


def load_default_settings(recipe_name: str) -> Train:
    """Return a recipe's `train` section without its budget, so that the Trainer's limits set the schedule."""
    return load_recipe(recipe_name).train.model_copy(update={"steps": None, "minutes": None})


class Method(LightningModule):
    """Trains `generator` and maintains `ema`, the exponential moving average of its weights.

    A method with one optimizer implements `compute_loss`, and runs under Lightning's automatic optimization. A method
    that alternates optimizers implements `train_on` instead. An override of a Lightning hook must call `super()`.

    Args:
        net: A `flowzoo.Generator`, or a network that predicts the velocity as `net(x, t, **condition)`.
        space: The codec and the conditions of the data. By default it is taken from the DataModule or the first batch.
        train: The optimizer, schedule, clipping and EMA settings.
        seed: The seed of all training randomness.
    """

    supported_modalities: Container[str] = AllExcept("table")
    modality_hint = ""  # the remedy in the error for an unsupported modality
    requires_teacher = False  # True for every subclass whose constructor takes `teacher`.
    supports_sharding = False  # whether `trainer.strategy=fsdp` can train it
    supports_augmentation = False  # whether it passes the condition of `data.augment` to its network
    supports_plateau = False  # whether `train.plateau` can end its training
    supports_labels_with_text = False  # whether its data may have both labels and captions
    needs_data = True
    supports_null_condition = False  # whether the generator is also trained on the null condition
    table_generator_kind: str | None = None  # the kind of generator that it trains on a table
    takes_span = False  # whether its network takes `span`, a second time input
    has_comparable_loss = False  # whether the validation loss measures sample quality
    selects_by_sample_metric = False  # whether quality oscillates, so that a sample metric selects the best model
    has_static_step = False  # whether every step launches the same kernels, which a CUDA graph requires
    forward_pass_count = 3.0  # forward passes per example and step; a backward pass counts as two
    checkpoint_keys: ClassVar[dict[str, str]] = {}  # state-dict keys that have another name in checkpoints

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.requires_teacher = cls.requires_teacher or "teacher" in inspect.signature(cls.__init__).parameters

    def __init__(self, net: nn.Module, space: Space | None = None, train: Train | None = None, seed: int = 0) -> None:
        super().__init__()
        generator = net if isinstance(net, StoredModule) else VelocityField(net)
        self.generator, self.ema = generator, create_frozen_copy(generator)
        self.settings, self.seed = train or Train(), seed
        self._space: Space | None = None
        if space:
            self.space = space
        self.automatic_optimization = not self._is_overridden(Method.train_on)
        self.progress = TrainingProgress(self.settings.steps, self.settings.minutes)
        self.sampling, self.batch_size = generator.default_sampling, self.settings.batch_size
        self.metadata = ModelMetadata()
        self.history: list[dict[str, float]] = []
        self.step_graph: StepGraph | None = None
        self._updater: Updater | None = None
        self.metric_recorder = MetricRecorder(self)
        self.unsaved_arguments = checkpoint_state.save_constructor_arguments(self)

    def __setattr__(self, name: str, value: Any) -> None:
        # Lightning sets a string attribute around each hook, about 45 times per step. This skips nn.Module's checks.
        if (value is None or type(value) is str) and name in self.__dict__:
            self.__dict__[name] = value
        else:
            super().__setattr__(name, value)

    # Hooks for subclasses

    def compute_loss(self, batch: Batch, rng: BatchRNG) -> Tensor:
        """Return the loss of each example, shape (batch_size,).

        It is called once for each micro-batch. During validation, `self.generator` is the EMA generator.

        Args:
            batch: `batch.x` holds the encoded examples, and `batch.condition` the network's keyword arguments.
            rng: The source of all random values. Using another one breaks exact resuming.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement `compute_loss` or `train_on`.")

    def train_on(self, batch: Batch, rng: BatchRNG) -> None:
        """Run one step. An override calls `update` once for optimizer 0, and any number of times for the others."""
        self.updater.update_from_compute_loss(batch, rng)

    def prepare_batch(self, batch: Batch, rng: BatchRNG) -> Batch:
        """Return the batch to train on. It runs once for each batch, before micro-batching and outside CUDA graphs."""
        return batch

    def prepare_validation_batch(self, batch: Batch, rng: BatchRNG) -> Batch:
        """Return the batch that `validation_step` computes the loss of."""
        return batch

    def draw_times(self, rng: BatchRNG) -> Tensor:
        """Return a training time in [0, 1) for each example, shape (batch_size,)."""
        return rng.sample_uniform()

    def compute_validation_loss(self, batch: Batch, rng: BatchRNG) -> Tensor:
        """Return the EMA generator's loss on each validation example, shape (batch_size,)."""
        with self.use_ema_generator():
            return self.compute_loss(batch, rng)

    def explain_divergence(self) -> str:
        """Return the likely cause or remedy of a non-finite loss."""
        return f"Try a train.lr below {self.settings.lr:g}, or trainer.precision=32."

    def compute_learning_rate(self, optimizer_index: int) -> float:
        """Return the learning rate of a built-in optimizer for the next step."""
        return self.settings.lr * self.progress.compute_lr_factor(self.settings.warmup, self.settings.decay)

    # State

    @property
    def space(self) -> Space:
        """The codec and the conditions of the data."""
        if self._space is None:
            raise FlowzooError("The shape of the data is unknown before training. Pass `space=` to the method.")
        return self._space

    @space.setter
    def space(self, space: Space) -> None:
        compatibility.validate_space(self, space)
        self._space = space

    @property
    def has_space(self) -> bool:
        """Whether `space` is known yet."""
        return self._space is not None

    @property
    def teacher_model(self) -> Sampler | None:
        """The frozen teacher, with the solver and guidance that are distilled, or None."""
        return None

    @property
    def noise_shape(self) -> tuple[int, ...]:
        """The shape of one example's noise."""
        return self.generator.latent_shape or self.space.shape

    @property
    def distributed_context(self) -> DistributedContext:
        """This process's rank and the world size."""
        return DistributedContext(self.global_rank, self.trainer.world_size)

    @property
    def is_sharded(self) -> bool:
        """Whether the Trainer uses FSDP."""
        return isinstance(self.trainer.strategy, FSDP2Strategy)

    @property
    def is_memory_bound(self) -> bool:
        """Whether the network is too large to spare the activation memory that a CUDA graph retains."""
        return self.generator.has_external_weights or self.is_sharded

    @property
    def updater(self) -> Updater:
        """The object that runs the backward passes and steps the optimizers, schedulers and EMA."""
        if self._updater is None:
            raise FlowzooError(f"{type(self).__name__}.on_train_start must call `super().on_train_start`.")
        return self._updater

    @property
    def is_validating(self) -> bool:
        """Whether `self.generator` currently refers to the EMA generator."""
        return self.generator is self.ema

    def sampler(self) -> Sampler:
        """Return the EMA generator as a model that can sample and be saved."""
        minutes = round(self.progress.seconds / 60, 2)
        metadata = replace(
            copy.deepcopy(self.metadata), step=self.progress.step, minutes=minutes, batch_size=self.batch_size
        )
        generator = merge_lora(self.ema) if has_lora(self.ema) else self.ema
        return Sampler(
            generator.eval(), self.space, self.sampling, self.supports_null_condition, metadata, load_scorer=load_scorer
        )

    def list_candidate_models(self) -> list[Sampler]:
        """Return the models that an evaluation scores and selects from. The first is `sampler()`."""
        return [self.sampler()]

    @contextmanager
    def use_ema_generator(self) -> Iterator[None]:
        """Make `self.generator` refer to the EMA generator, in evaluation mode."""
        generator, self.generator = self.generator, self.ema.eval()
        try:
            yield
        finally:
            self.generator = generator

    def _is_overridden(self, hook: Callable[..., Any]) -> bool:
        return getattr(type(self), hook.__name__) is not hook

    # Setup

    def configure_callbacks(self) -> Any:
        """Prepare for Lightning's configuration check, which directly follows this hook. It adds no callback."""
        compatibility.prepare_trainer(self, self._is_overridden(Method.train_on))
        return []

    def setup(self, stage: str) -> None:
        """Select the optimization mode, and take the space from the DataModule if none was given."""
        self.automatic_optimization = not self._is_overridden(Method.train_on)
        datamodule = get_example_data(self.trainer)
        compatibility.validate_augmentation(self, datamodule)
        if datamodule and not self.has_space:
            if (codec := datamodule.space.codec).network_shape != codec.shape:
                raise FlowzooError(f"The '{codec.kind}' codec determines the generator. Pass `space=data.space`.")
            self.space = datamodule.space

    def configure_optimizers(self) -> Any:
        """Return an optimizer for all trainable parameters, and its scheduler. An override may return any others."""
        return self.build_optimizers(self.generator)

    def build_optimizers(self, *modules: nn.Module) -> tuple[list[Optimizer], list[dict[str, Any]]]:
        """Return a value for `configure_optimizers`: an optimizer and a scheduler for each of `modules`.

        The first optimizer also updates the method's trainable parameters that belong to none of `modules`.
        """
        return build_scheduled_optimizers(self, modules)

    def on_train_start(self) -> None:
        """Set the budget, and create the state that depends on the device and the strategy."""
        self._host_reducer, self._updater = HostReducer(self.distributed_context), Updater(self)
        self.step_graph = StepGraph(self) if should_capture(self) else None

    def on_train_end(self) -> None:
        """Log the remaining metrics, and release the CUDA graph."""
        self.metric_recorder.flush_metrics()
        if self.step_graph:
            self.step_graph.release_graph()
            self.step_graph = None

    # The training step

    def training_step(self, batch: Any, batch_index: int) -> Tensor | None:
        """Return the loss for Lightning to backpropagate, or None if `train_on` or a CUDA graph ran the whole step."""
        updater, recorder = self.updater, self.metric_recorder
        batch = convert_loader_output(self, batch, batch_index)
        rng = updater.begin_batch(batch, batch_index)
        batch = self.prepare_batch(batch, rng)
        updater.step_progress_schedulers()
        loss = None
        if self.automatic_optimization and not self.step_graph:
            with recorder.capture_metrics() as metrics:
                loss = updater.attach_parameters(updater.accumulate_micro_batches(batch, rng))
        else:
            metrics = (self.step_graph or updater.run_step)(batch, rng, updater.ema_weight)
        recorder.commit_metrics(metrics, batch.stop - batch.start)
        if not self.automatic_optimization:
            updater.advance_progress()
            updater.step_manual_schedulers()
        return loss

    def optimizer_step(self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None) -> None:
        """Finish a step under automatic optimization."""
        if self.step_graph:
            optimizer_closure()  # The graph includes the optimizer and the EMA.
        else:
            optimizer.step(closure=optimizer_closure)
            clear_gradients(optimizer)
            self.updater.finish_step(self.updater.ema_weight)
        self.updater.advance_progress()

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: Optimizer) -> None:
        """Keep the gradients of earlier micro-batches. `optimizer_step` clears them."""

    def update(
        self, loss: Callable[..., Tensor], batch: Batch, *inputs: Any, optimizer_index: int = 0, name: str = "loss"
    ) -> None:
        """Step one optimizer on the mean of `loss(*inputs)` over the global batch. Call it from `train_on`.

        It accumulates micro-batches, averages gradients over ranks, clips them, and logs the loss.

        Args:
            loss: Returns one value for each example, shape (batch_size,).
            batch: The batch that `train_on` received.
            inputs: Tensors, or dicts of tensors, with one row for each example of `batch`.
            optimizer_index: An index into the optimizers of `configure_optimizers`.
            name: The loss's name in the logs.
        """
        self.updater.update_from_function(loss, batch, inputs, optimizer_index, name)

    def split_micro_batches(self, *inputs: Any) -> Iterator[Any]:
        """Yield `inputs`, tensors or dicts of tensors, in slices of at most `train.micro_batch` rows."""
        if (size := self.settings.micro_batch) is None:
            yield inputs
        else:
            yield from (select_rows(inputs, i, i + size) for i in range(0, len(inputs[0]), size))

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        """Clip under manual optimization. With float16, this is the first hook that sees unscaled gradients."""
        if not self.automatic_optimization:
            trainer = self.trainer
            self.configure_gradient_clipping(optimizer, trainer.gradient_clip_val, trainer.gradient_clip_algorithm)

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """Clip to the Trainer's `gradient_clip_val` if it is set, and otherwise to `train.clip`."""
        if gradient_clip_val is not None:
            self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)
        elif self.settings.clip:
            plugin = self.trainer.precision_plugin
            # `clip_gradients` rejects fused optimizers, which is necessary only if the gradients are scaled.
            clip = plugin.clip_gradients if getattr(plugin, "scaler", None) else plugin.clip_grad_by_norm
            clip(optimizer, self.settings.clip)

    def all_reduce_max(self, value: float) -> float:
        """Return the maximum of `value` over all ranks, without synchronizing with the device."""
        return self._host_reducer.all_reduce_max(value)

    def all_reduce_sum(self, values: Tensor) -> Tensor:
        """Sum `values` over all ranks in place, and return it."""
        if self.trainer.world_size > 1:
            distributed.all_reduce(values)
        return values

    # Validation

    def on_validation_start(self) -> None:
        """Assemble the EMA generator, if it is sharded."""
        self.gather_ema_weights()

    def validation_step(self, batch: Any, batch_index: int, dataloader_idx: int = 0) -> None:
        """Log `val_loss`, the EMA generator's mean loss. Its noise and times are the same in every epoch."""
        if self._is_overridden(Method.compute_loss) or self._is_overridden(Method.compute_validation_loss):
            log_validation_loss(self, batch, batch_index, prefix="test" if self.trainer.testing else "val")
        else:
            reject_explicit_validation(self, batch)

    def on_validation_end(self) -> None:
        """Add the validation metrics to `history`."""
        self.metric_recorder.flush_metrics()

    def on_test_start(self) -> None:
        """Assemble the EMA generator, if it is sharded."""
        self.gather_ema_weights()

    def test_step(self, batch: Any, batch_index: int, dataloader_idx: int = 0) -> None:
        """Log the validation loss as `test_loss`."""
        Method.validation_step(self, batch, batch_index)

    def on_test_end(self) -> None:
        """Add the test metrics to `history`."""
        self.metric_recorder.flush_metrics()

    # Metrics

    def log(self, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        """Log `value` as Lightning does, and add its mean over each logging interval to `history`.

        Inside a step, the values of all micro-batches are averaged. Inside a validation loss, `name` gets the prefix
        `val_`. No value is read from the device before the end of the interval.
        """
        self.metric_recorder.log_value(name, value, args, kwargs)

    def log_metrics(self, values: dict[str, float]) -> None:
        """Add `values` to this step's row of `history`, and pass them to the loggers and to monitoring callbacks."""
        self.metric_recorder.update_history(values)
        self.trainer.callback_metrics.update({name: torch.tensor(value) for name, value in values.items()})
        self.trainer.progress_bar_metrics.update(values)
        for logger in self.trainer.loggers:
            logger.log_metrics(values, self.progress.step)

    def gather_ema_weights(self) -> None:
        """Assemble `ema` from its shards under FSDP. All ranks must call it."""
        if self._updater:
            self._updater.ema.gather_weights()

    def raise_if_non_finite(self) -> None:
        """Raise unless the buffered losses and the weights are finite. All ranks must call it before using `ema`."""
        self.metric_recorder.flush_metrics()
        self.gather_ema_weights()
        self.metric_recorder.require_finite(list((self.ema if self.is_sharded else self).parameters()), "weights")

    # Checkpoints

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Add the progress, the history and the EMA model, and omit the weights that are stored elsewhere."""
        self.raise_if_non_finite()
        checkpoint_state.write_method_state(self, checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Restore what `on_save_checkpoint` added or omitted."""
        checkpoint_state.restore_method_state(self, checkpoint)
        self._space = self._space or Space.from_state(checkpoint["flowzoo"]["model"]["space"])

    @classmethod
    def load_from_checkpoint(
        cls,
        checkpoint_path: Any,
        map_location: Any = None,
        hparams_file: Any = None,
        strict: bool | None = None,
        weights_only: bool | None = True,
        **kwargs: Any,
    ) -> Self:
        """Rebuild the method with the options, weights and progress of a checkpoint.

        Checkpoints hold no Python objects, so `kwargs` must supply constructor arguments such as `teacher`, or a `net`
        that is not from the registry. The other parameters are those of `LightningModule.load_from_checkpoint`.
        """
        checkpoint = TorchCheckpointIO().load_checkpoint(checkpoint_path, weights_only=weights_only)
        arguments = checkpoint_state.restore_arguments(cls, checkpoint, kwargs)
        method: Self = super().load_from_checkpoint(
            checkpoint_path, map_location, hparams_file, strict, weights_only, **arguments
        )
        model = checkpoint["flowzoo"]["model"]
        method.sampling = SamplingConfig(**model["sampling"])
        method.metadata = parse_metadata(model)
        return method
