"""Reads the real images that a model is compared with, preprocessed as its training data was."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from flowzoo.data.datasets import ArrayDataset
from flowzoo.evaluation.statistics import FeatureStatistics, contains_examples
from flowzoo.modalities.factory import build_datamodule
from flowzoo.modalities.image.readers.captions import MissingCaptionsError
from flowzoo.modalities.image.readers.sets import open_images, resize_dataset
from flowzoo.models.sampling.sampler import Sampler
from flowzoo.utils.logs import logger


def read_images(path: Path, model: Sampler | None) -> ArrayDataset:
    """Read images without labels, resized to the size of `model` if one is given."""
    images = open_images(path, labels=False)
    if model is None or images.shape[:2] == (size := model.space.example_shape[:2]):
        return images
    logger.info(f"Resizing the images in {path} to the model's {size[0]}×{size[1]}.")
    return resize_dataset(images, size, model.data_section.get("fit", "crop"))


def get_preprocessing_keys(model: Sampler) -> dict[str, Any]:
    """Return the `data` keys that convert images to the size and channels of `model`."""
    height, width, channels = model.space.example_shape
    return {"size": (height, width), "channels": channels, "fit": model.data_section.get("fit")}


def read_captioned_images(model: Sampler, **source_keys: Any) -> ArrayDataset:
    """Read images with their captions, or else with the caption templates that `model` was trained with."""
    assert model.space.text is not None
    keys = {"name": "images", "holdout": 0, **get_preprocessing_keys(model), **source_keys}
    keys |= {"text_encoder": model.space.text.source, "labels": None if model.labels else False}
    try:
        return build_datamodule(keys).train_dataset
    except MissingCaptionsError:
        return build_datamodule(keys, captions=model.data_section.get("captions")).train_dataset


def attach_images(statistics: FeatureStatistics, path: Path) -> FeatureStatistics:
    """Return `statistics` with the images that its file `path` contains, if any."""
    return replace(statistics, images=open_images(path, labels=False) if contains_examples(path) else None)
