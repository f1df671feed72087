"""The evaluator of arrays."""

from typing import TYPE_CHECKING, Any

from flowzoo.codecs.base import Codec
from flowzoo.codecs.space import Space
from flowzoo.data.array_files import read_tensors
from flowzoo.data.datasets import ArrayDataset
from flowzoo.evaluation.request import EvaluationRequest, SampleSource
from flowzoo.modalities.array.value_ranges import require_usable_values
from flowzoo.modalities.evaluators import ExampleEvaluator, Real, store_examples
from flowzoo.modalities.image.readers.sets import contains_images, open_images
from flowzoo.models.sampling.sampler import Sampler
from flowzoo.utils.errors import FlowzooError

if TYPE_CHECKING:
    from flowzoo.data.base import ExampleData


class ArrayEvaluator(ExampleEvaluator):
    """Evaluates arrays from `.npy`, `.npz` and similar files, standardized as the reference is."""

    @classmethod
    def read_examples(cls, source: SampleSource, model: Sampler | None) -> ArrayDataset:
        source.require_format("tensors", "images")  # The samples of an array model may be uint8 and image-shaped.
        if model is None and source.dataset_name == "images":
            return open_images(source.location, labels=False)
        return read_tensors(source.location)

    @classmethod
    def choose_codec(cls, request: EvaluationRequest, real: Real, validation: ArrayDataset | None) -> Codec:
        assert isinstance(real, ArrayDataset)
        datasets = {"`data`": real, "`holdout`": validation, **request.sample_sets}
        image_names = [name for name, dataset in datasets.items() if dataset and contains_images(dataset.values)]
        if image_names and not request.models:
            raise FlowzooError(
                f"Images cannot be compared with float arrays, but {image_names[0]} contains images. "
                "Images must be uint8, from 0 to 255."
            )
        require_usable_values(real, "the real data")
        return super().choose_codec(request, real, validation)

    @classmethod
    def wrap_in_datamodule(cls, data: Any, space: Space) -> "ExampleData":
        from flowzoo.modalities.array.datamodule import TensorData  # This imports Lightning.

        return TensorData(store_examples(data), holdout=0, labels=False)
