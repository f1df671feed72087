"""The memorization check for images: mirror images count as copies, and flat or blurred samples do not."""

import numpy as np
import torch
from torch import Tensor

from flowzoo.codecs.pixels import Pixels
from flowzoo.data.datasets import ArrayDataset
from flowzoo.evaluation.features.base import ExampleArrays
from flowzoo.evaluation.memorization import Matches, TrainingIndex, split_indices
from flowzoo.evaluation.memorization_check import MemorizationCheck
from flowzoo.evaluation.schedule import choose_preview_count
from flowzoo.modalities.image.readers.decoding import resize_image
from flowzoo.modalities.image.readers.sets import resize_dataset
from flowzoo.models.sampling.sampler import Sampler
from flowzoo.utils.images import to_pil_image

MIN_RETAINED_DETAIL = 1 / 3


def has_original_detail(sample: np.ndarray, original: np.ndarray) -> bool:
    """Regress the image gradients of `sample`, or of its mirror image, on those of `original`, and test the slope."""

    def compute_gradients(image: np.ndarray) -> np.ndarray:
        return np.concatenate([np.diff(image.astype(np.float32), axis=axis).ravel() for axis in (0, 1)])

    expected = compute_gradients(original)
    covariance = max((compute_gradients(view) * expected).sum() for view in (sample, sample[:, ::-1]))
    return bool(covariance >= MIN_RETAINED_DETAIL * np.square(expected).sum())


class ImageIndex(TrainingIndex):
    """A nearest-neighbor index of images. Images of mixed sizes are cropped to one size."""

    def __init__(self, train: ArrayDataset, validation: ArrayDataset | None, device: torch.device) -> None:
        super().__init__(train if train.shape else resize_dataset(train, None, "crop"), validation, device)

    def fit_codec(self) -> Pixels:
        return Pixels(())

    def resize_images(self, images: ExampleArrays) -> ExampleArrays:
        """Resize and crop `images` to the shape of the training set."""
        if all(image.shape == self.train.shape for image in images):
            return images
        return [resize_image(to_pil_image(image), self.train.shape, "crop") for image in images]

    def prepare_views(self, examples: ExampleArrays) -> list[Tensor]:
        (values,) = super().prepare_views(self.resize_images(examples))
        return [values, values.flip(3)]

    def filter_copy_candidates(self, samples: ArrayDataset, matches: Matches, is_candidate: np.ndarray) -> np.ndarray:
        """Require the original's detail. Flat samples are all alike, so one chance match would flag all of them."""
        is_copy, original_indices = is_candidate.copy(), self.indices[matches.nearest.numpy()]
        for indices in split_indices(np.flatnonzero(is_candidate), samples):
            candidates, originals = (
                samples.get_examples(indices)[0],
                self.train.get_examples(original_indices[indices])[0],
            )
            is_copy[indices] = list(map(has_original_detail, self.resize_images(candidates), originals))
        return is_copy


class ImageMemorizationCheck(MemorizationCheck):
    """Checks as many images as a sample grid has."""

    index_class = ImageIndex
    allows_bfloat16 = True

    def choose_sample_count(self, model: Sampler) -> int:
        return choose_preview_count(model)
