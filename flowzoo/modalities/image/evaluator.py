"""The evaluators of image generators and of contrastive image-text models."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch

from flowzoo.codecs.base import Codec
from flowzoo.codecs.pixels import Pixels
from flowzoo.codecs.space import Space
from flowzoo.data.array_files import read_tensors
from flowzoo.data.datasets import ArrayDataset
from flowzoo.evaluation.evaluator import Evaluator, ResultsBySource, Row
from flowzoo.evaluation.features.base import FeatureExtractor, IdentityFeatureExtractor
from flowzoo.evaluation.request import EvaluationRequest, SampleSource, load_model
from flowzoo.evaluation.result import EvaluationResult
from flowzoo.evaluation.statistics import FeatureStatistics, read_statistics
from flowzoo.evaluation.validator import ValidationOptions, Validator, get_reference_dataset
from flowzoo.generators.base import StoredModule
from flowzoo.modalities.evaluators import ExampleEvaluator, Real, is_dataset_name, store_examples
from flowzoo.modalities.factory import build_datamodule
from flowzoo.modalities.image.memorization import ImageMemorizationCheck
from flowzoo.modalities.image.readers.files import ImageFiles
from flowzoo.modalities.image.readers.sets import contains_images
from flowzoo.modalities.image.reference import attach_images, get_preprocessing_keys, read_captioned_images, read_images
from flowzoo.modalities.image.retrieval import compute_retrieval_metrics
from flowzoo.modalities.in_memory import resolve_data_path
from flowzoo.modalities.lookup import find_modality
from flowzoo.models.sampling.sampler import Sampler, get_default_device
from flowzoo.reporting.html import Section
from flowzoo.reporting.metric_tables import build_ranked_table
from flowzoo.utils.errors import FlowzooError, format_list

if TYPE_CHECKING:  # Evaluating sample sets does not import Lightning.
    from flowzoo.data.base import ExampleData
    from flowzoo.methods.base import Method

TRAINING_FEATURES, MIN_TRAINING_FEATURES_SIZE = "resnet18.a1_in1k@64", 16
FALLBACK_NETWORK, FALLBACK_SIZE = "vit_small_patch14_dinov2.lvd142m", 56
PUBLISHED_SAMPLE_COUNT = 50_000
UINT8_HINT = "Images must be uint8, from 0 to 255."
DECODE_CHUNK_SIZE, MAX_FLOAT_PIXEL = 256, 1.01


class ImageEvaluator(ExampleEvaluator):
    """Evaluates uint8 images on the features of a pretrained network, or on their pixels."""

    memorization_check_class = ImageMemorizationCheck
    fallback_features = (f"{FALLBACK_NETWORK}@{FALLBACK_SIZE}",)

    @classmethod
    def select_class_for(cls, generator: StoredModule) -> type[Evaluator]:
        return RetrievalEvaluator if generator.task == "retrieval" else cls

    @classmethod
    def get_default_features(cls, codec: Codec) -> str:
        return TRAINING_FEATURES if max(codec.shape[1:]) >= MIN_TRAINING_FEATURES_SIZE else "pixels"

    @classmethod
    def choose_features(cls, models: Sequence[Sampler], codec: Codec, real: Real) -> tuple[str, str | None]:
        if isinstance(real, FeatureStatistics) or not models:
            return "inception", None
        return super().choose_features(models, codec, real)

    @classmethod
    def choose_codec(cls, request: EvaluationRequest, real: Real, validation: ArrayDataset | None) -> Codec:
        if isinstance(real, ArrayDataset) and not contains_images(real.values):
            raise FlowzooError(f"`data` has float arrays, which cannot be compared with images. {UINT8_HINT}")
        if (model := request.reference_model) is None:
            return Pixels(())
        if isinstance(real, ArrayDataset):
            require_equal_sizes(request)
        return model.space.example_codec

    @classmethod
    def should_check_sample_sets(cls, train: ArrayDataset, extractor: FeatureExtractor) -> bool:
        """Return False for image files whose features may be cached, so that they are not decoded again."""
        return not isinstance(train.values, ImageFiles) or isinstance(extractor, IdentityFeatureExtractor)

    @classmethod
    def read_examples(cls, source: SampleSource, model: Sampler | None) -> ArrayDataset:
        source.require_format("images", hint=UINT8_HINT)
        return read_images(source.location, model)

    @classmethod
    def read_data_argument(cls, data: Any, model: Sampler | None, has_holdout: bool) -> Real:
        text_model = model if model and model.space.text else None  # The model's prompts are the reference's captions.
        if is_dataset_name(data):
            if text_model:
                return read_captioned_images(text_model, name=data)
            keys = get_preprocessing_keys(model) if model else {}
            return build_datamodule({"name": data, **keys}, holdout=0).train_dataset
        if isinstance(data, str | Path) and (statistics := read_statistics(path := Path(data).expanduser())):
            if text_model or has_holdout:
                purpose = "The prompts of a text-conditional model" if text_model else "The memorization metrics"
                raise FlowzooError(f"{purpose} require images as `data`, but {data} contains statistics.")
            return attach_images(statistics, path)
        if text_model:
            return read_captioned_images(text_model, path=str(resolve_data_path(data)))
        return cls.read_real_examples(data, model)

    @classmethod
    def wrap_in_datamodule(cls, data: Any, space: Space) -> "ExampleData":
        """Also accept floats in [-1, 1], which is what a plain DataLoader gives the model."""
        from flowzoo.modalities.image.datamodule import ImageData  # This imports Lightning.

        path = store_examples(data)
        source: Any = decode_float_images(path, space) if find_modality(path).dataset_name == "tensors" else path
        return ImageData(source, size=(space.example_shape[0], space.example_shape[1]), holdout=0, labels=False)

    def get_default_sample_count(self) -> int:
        name = self.extractor.name
        is_fallback = (name, getattr(self.extractor, "input_size", None)) == (FALLBACK_NETWORK, FALLBACK_SIZE)
        if name == "inception" or ("dinov2" in name and not is_fallback) or isinstance(self.real, FeatureStatistics):
            return PUBLISHED_SAMPLE_COUNT
        return super().get_default_sample_count()

    def build_memorization_section(self, results: Mapping[str, EvaluationResult]) -> Section:
        from flowzoo.modalities.image.reporter import ImageReporter

        return ImageReporter.build_memorization_section(results)


@dataclass
class RetrievalEvaluator(Evaluator):
    """Evaluates a contrastive model by retrieval and zero-shot accuracy. A sample count is a number of real images.

    Attributes:
        real: Images with captions or labels.
        templates: The caption templates for the class names. With None, those of the evaluated model.
    """

    real: ArrayDataset
    templates: Sequence[str] | None = None

    @classmethod
    def from_datamodule(cls, data: "ExampleData", models: Sequence[Sampler], sample_count: int) -> Self:
        return cls(get_reference_dataset(data), getattr(data, "templates", None))

    @classmethod
    def from_request(cls, request: EvaluationRequest) -> Self:
        options = request.options
        if options.n is not None and options.n < 1:
            raise FlowzooError(f"`n` must be >= 1, got {options.n}.")
        real, validation = ImageEvaluator.read_reference(options.data, None, request.reference_model)
        assert isinstance(real, ArrayDataset)
        return cls(validation or real)

    @classmethod
    def create_validator(cls, method: "Method", data: Any, options: ValidationOptions) -> Validator:
        options.reject_features("A contrastive model is scored by retrieval")
        return super().create_validator(method, data, options)

    @classmethod
    def read_samples(cls, source: SampleSource) -> Any:
        raise FlowzooError(f"A contrastive model cannot be compared with the sample set {source.name}.")

    @classmethod
    def require_rankable(cls, models: Sequence[Sampler]) -> None:
        raise FlowzooError("Contrastive models cannot be ranked by sample metrics: they generate no samples.")

    def evaluate_model(self, model: Sampler, sample_count: int, seed: int = 0) -> EvaluationResult:
        images = self.real.subsample(sample_count)
        scores = compute_retrieval_metrics(model, images, self.templates or model.data_section.get("captions"))
        return EvaluationResult(scores, {"reference": images.key[:16], "n_real": len(images)})

    def evaluate_sources(self, request: EvaluationRequest) -> ResultsBySource:
        image_count = request.options.n or len(self.real)
        return {
            name: [self.evaluate_model(load_model(source.location, get_default_device()), image_count)]
            for name, source in request.models.items()
        }

    def get_criterion(self, sample_count: int) -> str:
        return "image_to_text"

    def get_tolerance(self, result: EvaluationResult, criterion: str) -> float:
        """Return the upper bound on two standard deviations of a proportion."""
        return float(result.protocol["n_real"] ** -0.5)

    @classmethod
    def format_results(cls, rows: Sequence[Row]) -> tuple[list[list[str]], list[str]]:
        return build_ranked_table(rows)


def require_equal_sizes(request: EvaluationRequest) -> None:
    """Raise if the sources differ in size: the reference is resized to a model's, which would penalize any other."""
    shapes = {name: source.model.space.example_shape for name, source in request.models.items()}
    shapes |= {name: samples.shape for name, samples in request.sample_sets.items()}
    if len({shape[:2] for shape in shapes.values()}) > 1:
        sizes = format_list(f"{name} {shapes[name][:2] or 'mixed'}" for name in request.source_names)
        raise FlowzooError(f"The sources differ in size, so they need separate evaluations: {sizes}.")


def decode_float_images(path: Path, space: Space) -> np.ndarray:
    """Convert channels-first floats in [-1, 1] to uint8 images."""
    floats, codec = read_tensors(path), space.example_codec
    max_value = max(abs(chunk).max() for chunk in floats.iterate_chunks(DECODE_CHUNK_SIZE))
    if floats.shape != codec.shape or max_value > MAX_FLOAT_PIXEL:
        raise FlowzooError(
            f"`data` must be uint8 images, or floats in [-1, 1] of shape {codec.shape}, "
            f"got shape {floats.shape} with absolute values up to {max_value:.3g}."
        )
    return np.concatenate([codec.decode(torch.tensor(chunk)) for chunk in floats.iterate_chunks(DECODE_CHUNK_SIZE)])
