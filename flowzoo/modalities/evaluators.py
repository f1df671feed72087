"""The evaluator lookup, and the evaluator of any modality whose examples are numeric arrays."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset, default_collate

from flowzoo.codecs.arrays import StandardizingCodec
from flowzoo.codecs.base import Codec
from flowzoo.codecs.space import Space
from flowzoo.data.datasets import ArrayDataset, get_chunk_size
from flowzoo.data.splits import DATA_VERSION
from flowzoo.evaluation.evaluator import Evaluator, ResultsBySource, Row
from flowzoo.evaluation.extraction import get_or_extract_features
from flowzoo.evaluation.feature_evaluator import FeatureEvaluator
from flowzoo.evaluation.features.base import FeatureExtractor
from flowzoo.evaluation.features.factory import build_feature_extractor
from flowzoo.evaluation.features.independence import is_trained_against
from flowzoo.evaluation.memorization_check import MemorizationCheck
from flowzoo.evaluation.metrics.scores import require_min_count
from flowzoo.evaluation.request import EvaluationRequest, SampleSource
from flowzoo.evaluation.result import EvaluationResult
from flowzoo.evaluation.schedule import MAX_REFERENCE_COUNT
from flowzoo.evaluation.statistics import FeatureStatistics, read_statistics
from flowzoo.evaluation.validator import ValidationOptions, Validator, get_reference_dataset
from flowzoo.modalities.factory import build_datamodule
from flowzoo.modalities.in_memory import resolve_data_path
from flowzoo.modalities.lookup import find_modality, get_modality
from flowzoo.models.metadata import ModelMetadata
from flowzoo.models.sampling.sampler import Sampler, get_default_device
from flowzoo.reporting.html import Section
from flowzoo.reporting.metric_tables import build_ranked_table
from flowzoo.utils.errors import FlowzooError
from flowzoo.utils.logs import logger
from flowzoo.utils.registry import datasets
from flowzoo.zoo.scorers import load_scorer

if TYPE_CHECKING:  # Evaluating sample sets does not import Lightning.
    from flowzoo.data.base import ExampleData
    from flowzoo.methods.base import Method

MIN_DEFAULT_SAMPLE_COUNT, MAX_DEFAULT_SAMPLE_COUNT = 1000, 5000
NO_REFERENCE_MESSAGE = "There is no reference to compare with. Pass the real data as `data`."

Real = ArrayDataset | FeatureStatistics


def get_evaluator_class(model: "Sampler | Method") -> type[Evaluator]:
    """Return the class that evaluates `model`."""
    evaluator_class: type[Evaluator] = get_modality(model.space).get_evaluator_class()
    return evaluator_class.select_class_for(model.generator)


class ExampleEvaluator(FeatureEvaluator):
    """Evaluates samples of numeric arrays in a feature space: by default, the standardized values.

    A subclass can override `compute_metrics` and `get_criterion`, and `read_examples` for its file format.
    """

    supported_options = frozenset({"holdout", "features", "weights", "devices", "scorer"})
    memorization_check_class: ClassVar[type[MemorizationCheck]] = MemorizationCheck
    fallback_features: ClassVar[tuple[str, ...]] = ()  # for a model that was trained against the default features

    @classmethod
    def from_datamodule(cls, data: "ExampleData", models: Sequence[Sampler], sample_count: int) -> Self:
        codec = models[0].space.example_codec
        real = get_reference_dataset(data).subsample(max(sample_count, MAX_REFERENCE_COUNT))
        return cls(
            build_feature_extractor(*cls.choose_features(models, codec, real), codec), real, device=get_default_device()
        )

    @classmethod
    def from_request(cls, request: EvaluationRequest) -> Self:
        options, models = request.options, [source.model for source in request.models.values()]
        real, validation = cls.read_reference(options.data, options.holdout, request.reference_model)
        codec = cls.choose_codec(request, real, validation)
        features, weights = options.features, None
        if features is None:
            features, weights = cls.choose_features(models, codec, real)
        extractor = build_feature_extractor(features, options.weights or weights, codec)
        if is_trained_against(extractor, [model.metadata for model in models]):
            if options.features is None:
                raise FlowzooError(f"A model was trained against the default features, {features}. Set `features`.")
            logger.warning(f"A model was trained against {extractor.name}, so these metrics overstate its quality.")
        device, ranks = request.start_devices()
        train, check = real if isinstance(real, ArrayDataset) else real.images, None
        if train and (models or validation or cls.should_check_sample_sets(train, extractor)):
            check = cls.memorization_check_class(train, validation, device=device)
        scorer = load_scorer(options.scorer) if options.scorer else None
        return cls(extractor, real, check, options.k, device, ranks, scorer)

    @classmethod
    def create_validator(cls, method: "Method", data: Any, options: ValidationOptions) -> Validator:
        from flowzoo.evaluation.feature_validator import FeatureValidator  # This imports Lightning.

        space = method.space
        default = cls.choose_independent_features(space.example_codec, [method.metadata])
        features = default if options.features is None else options.features
        return FeatureValidator(cls, method, cls.read_validation_data(data, space), options, features)

    @classmethod
    def wrap_in_datamodule(cls, data: Any, space: Space) -> "ExampleData":
        return build_datamodule(store_examples(data), holdout=0)

    @classmethod
    def get_memorization_check(cls, data: "ExampleData") -> MemorizationCheck:
        return cls.memorization_check_class.get_or_create(data)

    @classmethod
    def should_check_sample_sets(cls, train: ArrayDataset, extractor: FeatureExtractor) -> bool:
        """Return whether sample sets get the memorization check when `holdout` is not given."""
        return True

    @classmethod
    def get_default_features(cls, codec: Codec) -> str:
        """Return the name of a feature extractor that is inexpensive enough for training."""
        return "pixels"

    @classmethod
    def choose_independent_features(cls, codec: Codec, models: Sequence[ModelMetadata]) -> str:
        """Return the default features, or the first fallback if one of `models` was trained against them."""
        names = (cls.get_default_features(codec), *cls.fallback_features)
        return next((name for name in names if not is_trained_against(name, models)), "pixels")

    @classmethod
    def choose_features(cls, models: Sequence[Sampler], codec: Codec, real: Real) -> tuple[str, str | None]:
        """Return the name and weights file of the features that `models` were evaluated with in training.

        Features that any of them was trained against are skipped.
        """
        metadata = [model.metadata for model in models]
        entries = [m.features for m in metadata if m.features and not is_trained_against(m.features["name"], metadata)]
        if not entries:
            return cls.choose_independent_features(codec, metadata), None
        if any(entry != entries[0] for entry in entries):
            raise FlowzooError(f"The models were evaluated with different features: {entries}. Set `features`.")
        return entries[0]["name"], entries[0]["weights"]

    @classmethod
    def choose_codec(cls, request: EvaluationRequest, real: Real, validation: ArrayDataset | None) -> Codec:
        """Return the codec of the features 'pixels': standardization by the statistics of `real`."""
        assert isinstance(real, ArrayDataset)
        return StandardizingCodec.fit(real.iterate_chunks(get_chunk_size(real)))

    @classmethod
    def read_samples(cls, source: SampleSource) -> ArrayDataset:
        return cls.read_examples(source, None)

    @classmethod
    def read_examples(cls, source: SampleSource, model: Sampler | None) -> ArrayDataset:
        """Read samples, or with `model` the real examples that it is compared with."""
        return build_datamodule(source.location, holdout=0).train_dataset

    @classmethod
    def read_real_examples(cls, data: Any, model: Sampler | None) -> ArrayDataset:
        """Read real examples from a path or from memory."""
        path = resolve_data_path(data)
        name = str(path) if isinstance(data, str | Path) else "The real data in memory"
        return cls.read_examples(SampleSource(name, path, find_modality(path).dataset_name), model)

    @classmethod
    def read_reference(cls, data: Any, holdout: Any, model: Sampler | None) -> tuple[Real, ArrayDataset | None]:
        """Return the reference and the validation examples: `data` and `holdout`, or else the splits of `model`."""
        validation = None if holdout is None else cls.read_real_examples(holdout, model)
        if data is not None:
            return cls.read_data_argument(data, model, has_holdout=validation is not None), validation
        if model is None or not (model.data_section.get("name") or model.data_section.get("path")):
            raise FlowzooError(NO_REFERENCE_MESSAGE)
        train, training_validation = read_training_splits(model)
        return train, validation or training_validation

    @classmethod
    def read_data_argument(cls, data: Any, model: Sampler | None, has_holdout: bool) -> Real:
        """Read the `data` argument of `evaluate`: the name of a data set, a path, or examples in memory."""
        if is_dataset_name(data):
            return build_datamodule({"name": data}, holdout=0).train_dataset
        if isinstance(data, str | Path) and read_statistics(Path(data).expanduser()):
            raise FlowzooError(
                f"{data} contains statistics, which are a reference for images only. Those must be uint8."
            )
        return cls.read_real_examples(data, model)

    def get_default_sample_count(self) -> int:
        """Return how many samples a model generates when `n` is not given."""
        assert isinstance(self.real, ArrayDataset)
        return min(max(len(self.real), MIN_DEFAULT_SAMPLE_COUNT), MAX_DEFAULT_SAMPLE_COUNT)

    def evaluate_sources(self, request: EvaluationRequest) -> ResultsBySource:
        results, n = {}, request.options.n
        for name in request.source_names:
            if name in request.models:
                sample_count = self.get_default_sample_count() if n is None else n
                models = request.models[name].load_variants(self.device)
                results[name] = [self.evaluate_model(model, sample_count, request.options.seed) for model in models]
                continue
            samples = request.sample_sets[name]
            if n is not None and n > len(samples):
                raise FlowzooError(f"{name} has {len(samples):,} samples, fewer than the {n:,} that `n` requests.")
            require_min_count(len(samples) if n is None else n, "samples", self.k)
            results[name] = [self.evaluate_samples(samples.subsample(n or len(samples)))]
        return results

    @classmethod
    def format_results(cls, rows: Sequence[Row]) -> tuple[list[list[str]], list[str]]:
        return build_ranked_table(rows)

    def build_report_sections(self, results: ResultsBySource) -> list[Section]:
        from flowzoo.reporting.result_sections import plot_metrics_against_nfe  # This imports matplotlib.

        sections = []
        model_results = {name: variants for name, variants in results.items() if variants[0].protocol["nfe"]}
        if len({result.protocol["nfe"] for variants in model_results.values() for result in variants}) > 1:
            figures = plot_metrics_against_nfe(model_results)
            sections.append(Section("Quality against NFE", figures=figures))
        if checked_results := {name: variants[-1] for name, variants in results.items() if variants[-1].pairs}:
            sections.append(self.build_memorization_section(checked_results))
        return sections

    def build_memorization_section(self, results: Mapping[str, EvaluationResult]) -> Section:
        """Return the report section on the memorization check of each source."""
        from flowzoo.modalities.example_reporter import ExampleReporter

        return ExampleReporter.build_memorization_section(results)

    @classmethod
    def extract_labeled_features(
        cls, data: "ExampleData", datasets: Sequence[ArrayDataset], features: str | None
    ) -> list[tuple[Tensor, np.ndarray]]:
        labels = [dataset.labels[dataset.rows] for dataset in datasets if dataset.labels is not None]
        if len(labels) < len(datasets):
            raise FlowzooError("Data valuation requires labels. Provide them as subdirectories, or as arr_1.")
        codec, device = data.space.example_codec, get_default_device()
        extractor = build_feature_extractor(features or cls.get_default_features(codec), None, codec)
        dataset_features = [get_or_extract_features(extractor, dataset, device) for dataset in datasets]
        return list(zip(dataset_features, labels, strict=True))


def is_dataset_name(data: Any) -> bool:
    """Return whether `data` names a registered data set. An existing path takes precedence."""
    return isinstance(data, str) and data in datasets.list_names() and not Path(data).exists()


def store_examples(data: Any) -> Path:
    """Return the path of `data`. For a DataLoader, store the examples that its sampler selects, by index."""
    if not isinstance(data, DataLoader):
        return resolve_data_path(data)
    if data.collate_fn is not default_collate:
        raise FlowzooError(
            f"`data` is a DataLoader with a custom collate_fn, {data.collate_fn!r}. "
            "Pass the examples as an array instead."
        )
    indices = getattr(data.sampler, "indices", data.sampler)
    is_subset = isinstance(indices, Sequence | np.ndarray | torch.Tensor)
    return resolve_data_path(Subset(data.dataset, sorted(map(int, indices))) if is_subset else data.dataset)


def read_training_splits(model: Sampler) -> tuple[ArrayDataset, ArrayDataset | None]:
    """Return the training and validation splits of `model`. Data that has changed has no validation split."""
    try:
        data = build_datamodule(model.data_section)
        data.version = model.metadata.data_version or DATA_VERSION
        train, validation = data.splits
    except FlowzooError as error:
        raise FlowzooError(
            f"The model's training data cannot be read. {error}\nPass the real data as `data`."
        ) from error
    validation_key = validation.key if validation else None
    if model.metadata.training_rows in (None, train.key) and model.metadata.validation_rows in (None, validation_key):
        return train, validation
    source = model.data_section.get("path") or model.data_section["name"]
    logger.info(
        f"The data has changed since the model was trained: {source}. The metrics use the current data, with no "
        "validation split. To compare with the original data, pass it as `data`."
    )
    return train, None
