"""Flow matching (arXiv 2210.02747): regress a field on the velocity of paths from noise to data."""

from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from flowzoo.codecs.space import Space
from flowzoo.config.schema import PositiveFloat, ProperFraction, Train, UnitInterval
from flowzoo.data.base import get_example_data
from flowzoo.data.batches import Batch
from flowzoo.flow.couplings import Coupling, IndependentCoupling
from flowzoo.flow.paths import expand_dims_like
from flowzoo.flow.predictions import Prediction
from flowzoo.flow.timesteps import TimeDistribution, transform_uniform_to_time
from flowzoo.generators.base import Condition
from flowzoo.generators.categorical_flow import CategoricalFlow
from flowzoo.generators.velocity_field import VelocityField
from flowzoo.methods.base import Method
from flowzoo.methods.modality_sets import ALL_MODALITIES
from flowzoo.training.rng import BatchRNG
from flowzoo.utils.errors import FlowzooError
from flowzoo.utils.registry import ComponentSpec, couplings, training_methods

MIN_COMPILE_STEPS, MIN_COMPILE_MINUTES = 20_000, 8


@training_methods.register("flow-matching")
class FlowMatching(Method):
    """Trains a velocity field by conditional flow matching.

    Args:
        net: Called as `net(x, t, **condition)`, with `x` of shape (batch, ...) and `t` of shape (batch,).
        path: The interpolation between noise (t = 0) and data (t = 1): an entry of `flowzoo.paths`.
        prediction: What `net` predicts. `noise` and `v` are for imported diffusion models.
        interval: The range of training times. An imported diffusion model supplies it.
        coupling: How noise is paired with examples: an entry of `flowzoo.couplings`.
        times: The distribution of training times.
        time_mean: The mean of logit(t), for `logit-normal` times.
        time_std: The standard deviation of logit(t), for `logit-normal` times.
        condition_dropout: The fraction of examples that get the null condition, for classifier-free guidance.
    """

    generator: VelocityField
    ema: VelocityField
    table_generator_kind = CategoricalFlow.kind
    supported_modalities = ALL_MODALITIES
    supports_sharding = supports_augmentation = has_static_step = True

    def __init__(
        self,
        net: nn.Module,
        *,
        path: ComponentSpec = "straight",
        prediction: Prediction = "velocity",
        interval: tuple[UnitInterval, UnitInterval] | None = None,
        coupling: ComponentSpec = "independent",
        times: TimeDistribution = "uniform",
        time_mean: float = 0.0,
        time_std: PositiveFloat = 1.0,
        condition_dropout: ProperFraction = 0.1,
        space: Space | None = None,
        train: Train | None = None,
        seed: int = 0,
    ) -> None:
        field = VelocityField(net, path, prediction, coupling, interval)
        if field.interval[0] >= field.interval[1]:
            raise FlowzooError(f"method.interval={field.interval} must satisfy start < end.")
        if prediction == "noise" and not field.interval[0]:
            raise FlowzooError(f"method.interval={field.interval} must start after 0 with method.prediction=noise.")
        if space and space.modality == "table":
            field, self.supports_plateau, self.supports_sharding = build_categorical_flow(field, space), True, False
        super().__init__(field, space, train, seed)
        self.coupling: Coupling = couplings.build_entry(coupling)
        self.time_distribution = (times, time_mean, time_std)
        self.condition_dropout, self.supports_null_condition = condition_dropout, condition_dropout > 0
        self.has_comparable_loss = field.has_comparable_loss

    def compute_loss(self, batch: Batch, rng: BatchRNG) -> Tensor:
        """Return ‖u(x_t, t) − dx_t/dt‖² for each example, shape (batch_size,)."""
        if batch.noise is None:
            batch = self.attach_noise(batch, rng)
        assert batch.noise is not None and batch.x is not None
        return self.generator.compute_loss(batch.noise, batch.x, self.draw_times(rng), batch.condition)

    def attach_noise(self, batch: Batch, rng: BatchRNG) -> Batch:
        """Return `batch` with condition dropout applied, and with the noise that the coupling pairs it with."""
        assert batch.x is not None
        condition = self.apply_condition_dropout(batch.condition, rng)
        noise = self.coupling(rng.sample_normal(self.noise_shape), batch.x, condition)
        return batch._replace(noise=noise, condition=condition)

    def prepare_batch(self, batch: Batch, rng: BatchRNG) -> Batch:
        """Apply a dependent coupling before micro-batching, so that `train.micro_batch` does not change the pairs."""
        return batch if type(self.coupling) is IndependentCoupling else self.attach_noise(batch, rng)

    def draw_times(self, rng: BatchRNG) -> Tensor:
        """Return a time in the field's interval for each example, shape (batch_size,)."""
        return self.generator.map_to_interval(transform_uniform_to_time(rng.sample_uniform(), *self.time_distribution))

    def apply_condition_dropout(self, condition: Condition, rng: BatchRNG) -> Condition:
        """Replace the condition of a fraction `condition_dropout` of the training examples by the null condition."""
        if not self.space.is_conditional or self.is_validating:
            return condition
        is_dropped = rng.sample_uniform() < self.condition_dropout
        null = self.space.build_null_condition(len(is_dropped), self.device)
        return condition | {
            name: torch.where(expand_dims_like(is_dropped, value), value, condition[name])
            for name, value in null.items()
        }

    def on_train_start(self) -> None:
        """Fit the generator's statistics, and compile the network where that is requested or worthwhile."""
        if data := get_example_data(self.trainer):
            dataset, codec = data.train_dataset, self.space.codec
            self.generator.fit_statistics(
                lambda count: codec.encode(dataset.subsample(count).get_examples(slice(None))[0]), len(dataset)
            )
        super().on_train_start()
        if self.should_compile() if self.settings.compile is None else self.settings.compile:
            self.generator.net.compile(options=self.get_compiler_options())  # In place, so parameter names are kept.

    def get_compiler_options(self) -> dict[str, bool]:
        """Enable Inductor's CUDA graphs where they are safe: kernel launches limit a fast GPU."""
        if self.device.type != "cuda" or self.trainer.world_size > 1 or self.step_graph:
            return {}
        # A CUDA graph overwrites its previous outputs.
        accumulates = self.settings.micro_batch or self.trainer.accumulate_grad_batches > 1
        retains_outputs = accumulates or self.updater.auxiliary_loss_hooks or self.updater.step_end_hooks
        return {"triton.cudagraphs": not (retains_outputs or self.is_memory_bound)}

    def should_compile(self) -> bool:
        """Return whether the remaining budget amortizes compilation. On a CPU it takes a minute and gains little."""
        progress = self.progress
        budgets = [
            (progress.steps, progress.step, MIN_COMPILE_STEPS),
            (progress.minutes, progress.seconds / 60, MIN_COMPILE_MINUTES),
        ]
        is_long_enough = [budget - used >= minimum for budget, used, minimum in budgets if budget]
        is_supported = self.device.type == "cuda" and not self.is_sharded and find_spec("triton") is not None
        return is_supported and bool(is_long_enough) and all(is_long_enough)


def build_categorical_flow(field: VelocityField, space: Space) -> CategoricalFlow:
    """Return the flow over a table's tokens that has the network of `field`."""
    if (field.path_spec, field.coupling) != ("straight", "independent"):
        raise FlowzooError(
            "A flow for tables needs method.path=straight and method.coupling=independent, "
            f"got {field.path_spec} and {field.coupling}."
        )
    codec: Any = space.codec
    if any(tokenizer.kind == "modes" for tokenizer in codec.tokenizers):
        raise FlowzooError("A flow for tables needs data.numbers=bins, got modes.")
    return CategoricalFlow(field.net, codec.vocabulary)
