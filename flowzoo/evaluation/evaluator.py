"""The `Evaluator` protocol, through which training, `flowzoo eval` and model selection compute metrics."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from torch import Tensor

from flowzoo.codecs.space import Space
from flowzoo.data.datasets import ArrayDataset
from flowzoo.evaluation.memorization_check import MemorizationCheck
from flowzoo.evaluation.metrics.scores import MIN_EXAMPLE_COUNT
from flowzoo.evaluation.request import EvaluationRequest, SampleSource
from flowzoo.evaluation.result import EvaluationResult
from flowzoo.evaluation.validator import PeriodicValidator, ValidationOptions, Validator
from flowzoo.generators.base import StoredModule
from flowzoo.models.sampling.sampler import Sampler
from flowzoo.training.distributed.context import DistributedContext
from flowzoo.utils.errors import FlowzooError

if TYPE_CHECKING:  # Evaluating sample sets does not import Lightning.
    from flowzoo.data.base import ExampleData
    from flowzoo.methods.base import Method
    from flowzoo.reporting.html import Section

MAX_LOSS_EXAMPLES, MAX_LOSS_REPEATS = 512, 16
# `data` keys that change the encoding or the conditions, but not the examples.
ENCODING_KEYS = ("flip", "augment", "labels", "vae", "text_encoder", "max_tokens", "drop_worst", "values")

Row = Mapping[str, Any]  # the output of `EvaluationResult.to_row`
ResultsBySource = Mapping[str, Sequence[EvaluationResult]]  # a model has one result for each sampling config


class Evaluator(ABC):
    """Computes the metrics of models and sample sets against one reference data set.

    A `Modality` names its subclass in `get_evaluator_class`. To add metrics on numeric examples, subclass
    `ExampleEvaluator`, which implements every abstract method.

    Attributes:
        supported_options: The optional arguments of `evaluate` that apply. Any other raises an error.
        ranks: The processes that evaluate together. Rank 0 writes the report.
    """

    supported_options: ClassVar[frozenset[str]] = frozenset()
    ranks = DistributedContext()

    @classmethod
    def select_class_for(cls, generator: StoredModule) -> "type[Evaluator]":
        """Return the class that evaluates models with this `generator`."""
        return cls

    @classmethod
    @abstractmethod
    def from_datamodule(cls, data: "ExampleData", models: Sequence[Sampler], sample_count: int) -> Self:
        """Return an evaluator of `models` whose reference is the validation split of `data`."""

    @classmethod
    @abstractmethod
    def from_request(cls, request: EvaluationRequest) -> Self:
        """Return an evaluator whose reference is `request.data`, or else the training data of its models."""

    @abstractmethod
    def evaluate_model(self, model: Sampler, sample_count: int, seed: int = 0) -> EvaluationResult:
        """Return the metrics of `sample_count` samples that `model` generates from `seed`."""

    @abstractmethod
    def evaluate_sources(self, request: EvaluationRequest) -> ResultsBySource:
        """Return the results of each source of `request`, in the order of `request.source_names`."""

    @abstractmethod
    def get_criterion(self, sample_count: int) -> str:
        """Return the key of the metric that ranks models. Its `MetricSpec` gives the direction."""

    @classmethod
    @abstractmethod
    def format_results(cls, rows: Sequence[Row]) -> tuple[list[list[str]], list[str]]:
        """Return a text table of `rows`, header first, and notes that state the protocols."""

    def get_tolerance(self, result: EvaluationResult, criterion: str) -> float:
        """Return the difference in `criterion` that is within sampling error: two standard deviations, if known."""
        return 2 * result.scores.get(f"{criterion}_std", 0)

    def build_report_sections(self, results: ResultsBySource) -> "list[Section]":
        """Return the sections that follow the metrics table in the report of `flowzoo eval`."""
        return []

    @classmethod
    def read_samples(cls, source: SampleSource) -> Any:
        """Return the value that `EvaluationRequest.sample_sets` holds for `source`."""
        raise FlowzooError(f"{cls.__name__} evaluates only models, and {source.name} is a sample set.")

    @classmethod
    def create_validator(cls, method: "Method", data: Any, options: ValidationOptions) -> Validator:
        """Return the schedule of evaluations during training.

        Args:
            method: The LightningModule that is being trained.
            data: The callback's `data`, or else the Trainer's DataModule.
            options: The callback's other arguments.
        """
        return PeriodicValidator(cls, method, cls.read_validation_data(data, method.space), options)

    @classmethod
    def read_validation_data(cls, data: Any, space: Space) -> "ExampleData":
        """Return the `data` argument of `EvaluationCallback` as a DataModule."""
        from flowzoo.data.base import ExampleData

        return data if isinstance(data, ExampleData) else cls.wrap_in_datamodule(data, space)

    @classmethod
    def wrap_in_datamodule(cls, data: Any, space: Space) -> "ExampleData":
        """Return a DataModule whose training split is `data`: a path, an array, a Dataset or a DataLoader."""
        raise FlowzooError(f"`data` must be a flowzoo DataModule for this model, got {type(data).__name__}.")

    @classmethod
    def get_memorization_check(cls, data: "ExampleData") -> MemorizationCheck | None:
        """Return the search for copies of the training examples of `data`, or None if there is none."""
        return None

    @classmethod
    def count_loss_examples(cls, validation_count: int) -> int:
        """Return how many examples, with repeats, the validation loss of a split of that size averages over."""
        return min(MAX_LOSS_EXAMPLES, MAX_LOSS_REPEATS * validation_count)

    @classmethod
    def require_rankable(cls, models: Sequence[Sampler]) -> None:
        """Raise unless one evaluator can rank `models`."""
        if len(signatures := {(model.space.example_shape, model.space.takes_vectors) for model in models}) > 1:
            shapes = sorted(shape for shape, _ in signatures)
            raise FlowzooError(f"The models differ in their conditions or their example shapes: {shapes}.")

    @classmethod
    def should_rank_by_samples(cls, models: Sequence[Sampler], validation_count: int) -> bool:
        """Return whether sample metrics, not the validation loss, rank `models`: if training computed them."""
        return validation_count >= MIN_EXAMPLE_COUNT and any(map(get_evaluated_sample_count, models))

    @classmethod
    def is_training_data_equal(cls, models: Sequence[Sampler]) -> bool:
        """Return whether all `models` were trained on the same examples."""
        identifiers = [cls.identify_training_data(model) for model in models]
        return all(identifier == identifiers[0] for identifier in identifiers)

    @classmethod
    def identify_training_data(cls, model: Sampler) -> dict[str, Any]:
        """Return a value that is equal for models with the same training examples."""
        section = model.data_section
        if model.metadata.training_rows and section.get("path"):
            return {"training_rows": model.metadata.training_rows}
        return select_source_keys(section, ENCODING_KEYS)

    @classmethod
    def extract_labeled_features(
        cls, data: "ExampleData", datasets: Sequence[ArrayDataset], features: str | None
    ) -> list[tuple[Tensor, np.ndarray]]:
        """Return the features, shape (n, d), and the labels, shape (n,), of each dataset. NaN is a missing label."""
        raise FlowzooError(f"{cls.__name__} does not support data valuation.")


def get_evaluated_sample_count(model: Sampler) -> int:
    """Return how many samples the stored metrics of `model` were computed from, or 0."""
    return model.metadata.protocol.get("n_samples") or 0


def select_source_keys(section: Mapping[str, Any], ignored_keys: Sequence[str]) -> dict[str, Any]:
    """Return the keys of a `data` section that determine its examples. With a path, `name` only names the reader."""
    is_reader_name = section.get("name") in ("images", "tensors", "table")
    ignored_keys = [*ignored_keys, "name"] if is_reader_name else ignored_keys
    return {key: value for key, value in section.items() if key not in ignored_keys}
