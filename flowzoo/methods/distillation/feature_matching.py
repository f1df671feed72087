"""Converts the drifts of feature objectives, which depend on the global batch, to a gradient for each sample."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from flowzoo.data.base import ExampleData
from flowzoo.data.batches import Batch
from flowzoo.generators.base import Condition
from flowzoo.methods.distillation.feature_maps import FeatureMap
from flowzoo.methods.distillation.objectives.combination import Term
from flowzoo.methods.distillation.objectives.feature_objective import FeatureBatch
from flowzoo.training.rng import BatchRNG
from flowzoo.utils.progress import ProgressTask

if TYPE_CHECKING:
    from flowzoo.methods.distillation.method import Distillation

MIN_GROUP_SIZE = 32  # consecutive rows of a batch with one label
EXTRACTION_BATCH_SIZE = 64  # It is constant, so that the real features do not depend on `train.micro_batch`.
MIN_MEAN_SQUARE = 1e-30
MIN_RELATIVE_STD = 0.05  # keeps standardization from amplifying a nearly constant feature


class SampleGradient(NamedTuple):
    """Samples G(z), the gradient of the feature objectives at them, and their weighted mean squared drift."""

    sample: Tensor
    gradient: Tensor
    loss: Tensor

    def attach_loss(self, sample: Tensor) -> Tensor:
        """Return `loss`, with `gradient` over an example's size as its gradient at `sample`."""
        return self.loss + ((sample - sample.detach()) * self.gradient).reshape(len(sample), -1).mean(1)


class RealFeatures:
    """The standardized features of real examples, sorted by label, on the training device."""

    def __init__(self, features: Tensor, labels: Tensor) -> None:
        self.labels, order = labels.sort(stable=True)
        std, self.mean = torch.std_mean(features, dim=0, correction=0)
        self.std = std.clamp_min(MIN_RELATIVE_STD * std.mean() + 1e-8)
        self.features = self.standardize_features(features[order])
        self.label_counts = self.labels.bincount()
        self.label_offsets = self.label_counts.cumsum(0) - self.label_counts

    def standardize_features(self, features: Tensor) -> Tensor:
        """Scale `features` as the real ones are scaled."""
        return (features - self.mean) / self.std

    def sample_labels(self, batch_size: int, generator: torch.Generator) -> Tensor:
        """Return labels with the real frequencies, in groups that are large enough to compare within a label."""
        group_count, device = max(batch_size // MIN_GROUP_SIZE, 1), self.labels.device
        groups = torch.arange(batch_size, device=device) * group_count // batch_size
        quantiles = (groups + torch.rand((), generator=generator, device=device)) / group_count
        return self.labels[(quantiles * len(self.labels)).long().clamp_max(len(self.labels) - 1)]

    def sample_features(self, labels: Tensor, generator: torch.Generator) -> Tensor:
        """Return the features of a random real example for each of `labels`."""
        random_integers = torch.randint(2**31 - 1, labels.shape, generator=generator, device=labels.device)
        return self.features[self.label_offsets[labels] + random_integers % self.label_counts[labels]]


class FeatureMatching:
    """Runs the feature objectives `terms` of `method`. It is no Module, so checkpoints omit `feature_map`."""

    def __init__(self, method: "Distillation", terms: list[Term], feature_map: FeatureMap, real_count: int) -> None:
        self.method, self.terms, self.feature_map, self.real_count = method, terms, feature_map, real_count
        self.needs_independent_batch = any(objective.needs_independent_batch for objective, _ in terms)
        self.real: RealFeatures | None = None
        for objective, _ in terms:
            objective.create_state(feature_map.feature_count, max(len(method.space.labels), 1))

    def prepare_step(self, data: ExampleData, step: int) -> None:
        """Extract the real features on the first call of a `fit`, and run the objectives' host work."""
        is_first_step = self.real is None
        self.real = self.real or self.extract_real_features(data)
        with torch.autocast(self.method.device.type, enabled=False):
            for objective, _ in self.terms:
                if is_first_step:
                    objective.fit_real_features(self.real.features, self.real.labels)
                objective.prepare_step(step)

    @torch.no_grad()
    def extract_real_features(self, data: ExampleData) -> RealFeatures:
        """Return the features of at most `real_count` training examples."""
        dataset, device = data.train_dataset.subsample(self.real_count), self.method.device
        self.feature_map.to(device)
        dataset_labels, _ = dataset.get_conditions(slice(None))
        labels = torch.zeros(len(dataset)) if dataset_labels is None else torch.tensor(dataset_labels)
        labels, features = labels.long().to(device), []
        with ProgressTask("Extracting real features") as bar:
            for indices in torch.arange(len(dataset)).split(EXTRACTION_BATCH_SIZE):
                x = data.encode_examples(dataset, indices.numpy()).to(device)
                features.append(self.feature_map(x, self.build_condition(labels[indices])))
                bar.update_progress(int(indices[-1]) / len(dataset))
        return RealFeatures(torch.cat(features), labels)

    def build_condition(self, labels: Tensor) -> Condition:
        """Return the network's keyword arguments for `labels`."""
        return {"label": labels} if self.method.space.labels else {}

    def sample_labels(self, batch: Batch, rng: BatchRNG) -> tuple[Tensor, Condition]:
        """Return the labels of the global batch, and the condition of this rank's rows."""
        assert self.real is not None
        labels = self.real.sample_labels(batch.total, rng.generator)
        return labels, self.build_condition(labels[batch.start : batch.stop])

    def compute_gradient(
        self, batch: Batch, rng: BatchRNG, z: Tensor, labels: Tensor, condition: Condition
    ) -> SampleGradient:
        """Return this rank's samples G(z), and the gradient of the objectives at them.

        The gradient's root mean square over the global batch is the sum of the weights. Without micro-batches, the
        samples keep their autograd graph. With them, the forward passes are repeated for the backward passes.
        """
        assert self.real is not None
        method, real, independent = self.method, self.real, None
        keeps_graph = method.settings.micro_batch is None
        with torch.set_grad_enabled(keeps_graph):
            samples = self.map_micro_batches(method.generate_samples, z, condition)
            inputs = samples.detach().requires_grad_()
            features = self.map_micro_batches(self.feature_map, inputs, condition)
        with torch.no_grad():
            if self.needs_independent_batch:
                others = self.map_micro_batches(method.generate_samples, rng.sample_normal(z.shape[1:]), condition)
                independent = self.gather_features(self.map_micro_batches(self.feature_map, others, condition), batch)
            torch.clear_autocast_cache()  # It may hold copies of the generator's weights that have no gradient.
            generated = self.gather_features(features, batch)
            drift, loss = self.sum_drifts(
                FeatureBatch(generated, real.sample_features(labels, rng.generator), labels, independent)
            )
        feature_gradient = -drift[batch.start : batch.stop] / real.std
        if keeps_graph:
            (gradient,) = torch.autograd.grad(features, inputs, feature_gradient)
        else:
            gradient = self.map_micro_batches(self.backpropagate_features, inputs, condition, feature_gradient)
        mean_square = method.all_reduce_sum(gradient.square().sum()) / (batch.total * gradient[0].numel())
        scale = sum(weight for _, weight in self.terms) * mean_square.clamp_min(MIN_MEAN_SQUARE).rsqrt()
        return SampleGradient(samples, scale * gradient, loss.expand(len(samples)))

    def sum_drifts(self, batch: FeatureBatch) -> tuple[Tensor, Tensor]:
        """Return the weighted sums of the drifts, each scaled to a mean square of 1, and of their mean squares."""
        total, loss = torch.zeros_like(batch.generated), batch.generated.new_zeros(())
        with torch.autocast(total.device.type, enabled=False):
            for objective, weight in self.terms:
                drift = objective.compute_drift(batch)
                mean_square = drift.square().mean()
                total += weight * drift * mean_square.clamp_min(MIN_MEAN_SQUARE).rsqrt()
                loss += weight * mean_square
        return total, loss

    def gather_features(self, features: Tensor, batch: Batch) -> Tensor:
        """Return the standardized `features` of all ranks, whose row counts may differ."""
        assert self.real is not None
        gathered = features.new_zeros(batch.total, features.shape[1])
        gathered[batch.start : batch.stop] = self.real.standardize_features(features)
        return self.method.all_reduce_sum(gathered)

    def backpropagate_features(self, samples: Tensor, condition: Condition, feature_gradient: Tensor) -> Tensor:
        """Return the gradient at `samples` that corresponds to `feature_gradient`."""
        return torch.autograd.grad(self.feature_map(samples, condition), samples, feature_gradient)[0]

    def map_micro_batches(self, function: Callable[..., Tensor], *inputs: Tensor | Condition) -> Tensor:
        """Concatenate the results of `function` on the micro-batches of `inputs`."""
        return torch.cat([function(*arguments) for arguments in self.method.split_micro_batches(*inputs)])
