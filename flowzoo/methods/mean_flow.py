"""MeanFlow (arXiv 2505.13447): generation in one or a few steps, without a teacher."""

import math
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from flowzoo.codecs.space import Space
from flowzoo.config.schema import PositiveFloat, Train, UnitInterval
from flowzoo.data.batches import Batch
from flowzoo.flow.paths import expand_dims_like
from flowzoo.flow.timesteps import TimeDistribution, transform_uniform_to_time
from flowzoo.generators.base import Condition
from flowzoo.generators.one_step import AverageVelocityField
from flowzoo.generators.velocity_field import compute_squared_error
from flowzoo.methods.base import Method
from flowzoo.training.rng import BatchRNG
from flowzoo.utils.registry import paths, training_methods


@training_methods.register("mean-flow")
class MeanFlow(Method):
    """Trains a network to predict the average velocity from t to t + span.

    Args:
        net: Called as `net(x, t, span=span, **condition)`, with `t` and `span` of shape (batch,).
        times: The distribution of both times.
        time_mean: The mean of logit(t), for `logit-normal` times.
        time_std: The standard deviation of logit(t), for `logit-normal` times.
        instant: The fraction of each batch with span 0, which is plain flow matching.
        power: Each squared error e² is weighted by (e² + c) ** -power, where c is about 0.001 for images.
    """

    generator: AverageVelocityField
    takes_span = supports_augmentation = has_static_step = True
    forward_pass_count = 5.0

    def __init__(
        self,
        net: nn.Module,
        *,
        times: TimeDistribution = "uniform",
        time_mean: float = 0.0,
        time_std: PositiveFloat = 1.0,
        instant: UnitInterval = 0.5,
        power: UnitInterval = 0.5,
        space: Space | None = None,
        train: Train | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(AverageVelocityField(net), space, train, seed)
        self.path = paths.build_entry("straight")
        self.time_distribution, self.zero_span_fraction, self.power = (times, time_mean, time_std), instant, power
        warnings.filterwarnings("ignore", "`torch.jit.script` is deprecated")  # torch calls it in the first JVP.

    def compute_loss(self, batch: Batch, rng: BatchRNG) -> Tensor:
        """Regress u on v + span·du/dt, the MeanFlow identity. Returns shape (batch_size,)."""
        assert batch.x is not None
        t, span = self.sample_intervals(rng)
        x_t, velocity = self.path.interpolate(rng.sample_normal(self.space.shape), batch.x, t)
        target, rows = velocity.clone(), self.find_spanning_rows(span)
        if len(rows):
            condition = {name: value[rows] for name, value in batch.condition.items()}
            du_dt = self.compute_total_derivative(x_t[rows], t[rows], span[rows], condition)
            target[rows] += expand_dims_like(span[rows], x_t) * du_dt
        error = compute_squared_error(self.generator(x_t, t, span, batch.condition), target)
        # In few dimensions, an example's error is too noisy to be its weight: rare modes would be underweighted.
        epsilon = 1e-3 + (16 / x_t[0].numel()) ** 2
        return error * ((1 + epsilon) / (error.detach() + epsilon)) ** self.power

    def draw_times(self, rng: BatchRNG) -> Tensor:
        """Return a time for each example, shape (batch_size,)."""
        return transform_uniform_to_time(rng.sample_uniform(), *self.time_distribution)

    def sample_intervals(self, rng: BatchRNG) -> tuple[Tensor, Tensor]:
        """Return each example's start time and span."""
        first_time, second_time = self.draw_times(rng), self.draw_times(rng)
        has_zero_span = rng.sample_uniform() < self.zero_span_fraction
        t = torch.where(has_zero_span, first_time, torch.minimum(first_time, second_time))
        return t, (first_time - second_time).abs() * ~has_zero_span

    def find_spanning_rows(self, span: Tensor) -> Tensor:
        """Return indices that include all rows with `span` > 0."""
        if len(span) < self.batch_size or not self.step_graph:
            return span.nonzero()[:, 0]
        # A CUDA graph needs a fixed count. In a full batch, stratified sampling bounds it.
        return span.topk(len(span) - math.floor(self.zero_span_fraction * len(span)), sorted=False).indices

    def compute_total_derivative(self, x_t: Tensor, t: Tensor, span: Tensor, condition: Condition) -> Tensor:
        """Return du/dt along the network's own flow (arXiv 2512.02012), with the end time t + span fixed.

        Along an example's velocity, the derivative is so noisy between modes that their weights drift.
        """
        with enable_forward_ad(self.generator, x_t.device):
            velocity = self.generator(x_t, t, torch.zeros_like(span), condition)
            primals, tangents = (x_t, t, span), (velocity, torch.ones_like(t), -torch.ones_like(t))
            du_dt: Tensor = torch.func.jvp(lambda *inputs: self.generator(*inputs, condition), primals, tangents)[1]
        return du_dt


@contextmanager
def enable_forward_ad(net: nn.Module, device: torch.device) -> Iterator[None]:
    """Disable fused attention, which has no forward-mode derivative, half precision and dropout."""
    with torch.no_grad(), torch.autocast(device.type, enabled=False), sdpa_kernel(SDPBackend.MATH), ExitStack() as undo:
        undo.callback(net.train, net.training)
        for layer in net.eval().modules():
            if isinstance(layer, nn.GroupNorm):  # In torch 2.11, its derivative fails on channels-last images.
                undo.enter_context(layer.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous()))
        yield
