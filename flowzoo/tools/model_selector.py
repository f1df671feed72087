"""One metric on validation data, by which sweeps rank their runs and soups choose their ingredients."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from flowzoo.config.schema import DataConfig
from flowzoo.data.base import ExampleData
from flowzoo.data.splits import DATA_VERSION
from flowzoo.evaluation.evaluator import Evaluator, get_evaluated_sample_count
from flowzoo.evaluation.memorization import is_copying
from flowzoo.evaluation.memorization_check import describe_copies
from flowzoo.evaluation.metric_specs import VALIDATION_LOSS, get_metric_spec
from flowzoo.evaluation.validation_loss import ValidationBatches
from flowzoo.modalities.evaluators import get_evaluator_class
from flowzoo.modalities.factory import build_datamodule
from flowzoo.modalities.in_memory import resolve_data_path
from flowzoo.modalities.inheritance import inherit_data
from flowzoo.models.sampling.sampler import Sampler, get_default_device
from flowzoo.reporting.metric_tables import format_protocol
from flowzoo.training.distributed.context import DistributedContext
from flowzoo.utils.errors import FlowzooError
from flowzoo.utils.logs import logger

DEFAULT_SAMPLE_COUNT, LOSS_BATCH_SIZE = 256, 64


class NoValidationDataError(FlowzooError):
    """The models have no common validation split. `cause` is the message without the remedy."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause} Pass validation data as `data`.")
        self.cause = cause


def can_be_averaged(model: Sampler) -> bool:
    """Return whether `model` is a generator that stores all of its weights."""
    return model.generator.task == "generation" and not model.generator.has_external_weights


def load_validation_data(models: Sequence[Sampler], source: Any) -> ExampleData:
    """Return a DataModule whose validation split is `source`, or with None the validation split of all `models`."""
    model, section = models[0], models[0].data_section
    if source is not None:
        data = build_datamodule(
            inherit_data(DataConfig(path=str(resolve_data_path(source)), holdout=0), model, is_teacher=False)
        )
        if model.labels and not isinstance(data.use_labels, bool):
            data.use_labels = True  # Even a single subdirectory is a label.
    elif get_evaluator_class(model).is_training_data_equal(models) and (section.get("name") or section.get("path")):
        data = build_datamodule(section)
    else:
        raise NoValidationDataError("The models have no common training set that can be read.")
    data.version = model.metadata.data_version or DATA_VERSION
    data.apply_space(model.space, "the models")
    if source is not None:
        data.set_splits(data.train_dataset, data.train_dataset)
    elif any(model.metadata.training_rows != data.train_dataset.key for model in models):
        raise NoValidationDataError("The data has changed since training, so the validation split is unknown.")
    if data.validation_dataset is None:
        raise NoValidationDataError("The models were trained without a validation split.")
    return data


def can_compare_losses(models: Sequence[Sampler]) -> bool:
    """Return whether all models have one space and one prediction target, and a loss that ranks them."""
    first = models[0]
    return all(
        model.space.fingerprint == first.space.fingerprint
        and model.generator.get_config() == first.generator.get_config()
        and model.generator.has_comparable_loss
        for model in models
    )


class ModelSelector:
    """Maps a model to a cost on validation data; lower is better.

    The cost is the validation loss if the losses are comparable, unless `sample_count` is given or the evaluator
    prefers sample metrics. Otherwise it is the evaluator's criterion.

    Args:
        models: The models to rank. They need no weights.
        data: Validation data. By default, the validation split of the models.
        sample_count: The number of samples from each model.
    """

    def __init__(self, models: Sequence[Sampler], data: Any = None, sample_count: int | None = None) -> None:
        evaluator_class = self.evaluator_class = get_evaluator_class(models[0])
        evaluator_class.require_rankable(models)
        self.data, self.device = load_validation_data(models, data), get_default_device()
        self.has_training_data, self.has_loss = data is None, can_compare_losses(models)
        self.sample_count = sample_count or max(DEFAULT_SAMPLE_COUNT, *map(get_evaluated_sample_count, models))
        validation_count = len(self.data.validation_dataset or ())
        example_count = evaluator_class.count_loss_examples(validation_count)
        self.batches = ValidationBatches(self.data, example_count, LOSS_BATCH_SIZE)
        self.protocol: dict[str, Any] = {"n_real": validation_count}
        self.evaluator: Evaluator | None = None
        self.criterion = VALIDATION_LOSS.key
        if sample_count or not self.has_loss or evaluator_class.should_rank_by_samples(models, validation_count):
            self.evaluator = evaluator_class.from_datamodule(self.data, models, self.sample_count)
            self.criterion = self.evaluator.get_criterion(self.sample_count)

    @property
    def title(self) -> str:
        """The display name of the cost."""
        spec = get_metric_spec(self.criterion)
        return f"negative {spec.title}" if spec.higher_is_better else spec.title

    def describe_criterion(self) -> str:
        """Return a sentence that states the criterion and the protocol of the last call."""
        return f"Scored by {self.title} on validation data; lower is better: {format_protocol(self.protocol)}."

    def log_memorization_warning(self, model: Sampler) -> None:
        """Log a message if `model` copies training examples. Copies have a low cost, so the criterion misses them."""
        if self.has_training_data and (check := self.evaluator_class.get_memorization_check(self.data)):
            scores = check.check_model(model, check.choose_sample_count(model), DistributedContext()).scores
            if is_copying(scores):
                logger.info(f"{describe_copies(scores)}. Use checkpoints from before the run memorized its data.")

    def compute_losses(self, field: Any, batch_indices: Sequence[int]) -> Iterator[Tensor]:
        """Yield the per-example losses of each batch, at uniformly distributed times."""
        for index in batch_indices:
            batch, rng = self.batches.get_batch(index, self.device)
            noise = rng.sample_normal(field.latent_shape or self.data.space.shape)
            yield field.compute_loss(noise, batch.x, field.map_to_interval(rng.sample_uniform()), batch.condition)

    def __call__(self, model: Sampler) -> float:
        model.generator.to(self.device)
        if self.evaluator is None:
            with torch.no_grad():
                return float(torch.cat([*self.compute_losses(model.generator, range(len(self.batches)))]).mean())
        result = self.evaluator.evaluate_model(model, self.sample_count)
        self.protocol = result.protocol
        return get_metric_spec(self.criterion).to_cost(float(result.scores[self.criterion]))
