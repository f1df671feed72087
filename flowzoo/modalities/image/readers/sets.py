"""Image datasets from a directory, a zip or an array, decoded and resized once into a memory-mapped cache."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from flowzoo.data import array_files
from flowzoo.data.cached_arrays import get_or_compute_rows, hash_rows
from flowzoo.data.datasets import ArrayDataset, RowSource
from flowzoo.modalities.image.readers.decoding import ResizeMode, resize_image, to_display_image
from flowzoo.modalities.image.readers.files import ImageFiles
from flowzoo.modalities.image.readers.idx import find_idx_file, read_idx
from flowzoo.modalities.image.readers.sizes import choose_default_size
from flowzoo.modalities.image.readers.verified_files import VerifiedImageFiles
from flowzoo.utils.cache import get_or_create_cache_entry
from flowzoo.utils.errors import FlowzooError
from flowzoo.utils.files import hash_values
from flowzoo.utils.images import to_pil_image
from flowzoo.utils.progress import track_progress

DECODER_VERSION = 1  # Increment when decoding or resizing changes, to invalidate the cache.


def is_image_array(shape: tuple[int, ...], dtype: np.dtype) -> bool:
    """Return whether an array of this `shape` and `dtype` is a batch of images."""
    return dtype == np.uint8 and len(shape) in (3, 4)


def contains_images(values: RowSource) -> bool:
    """Return whether `values` are image files or an image array."""
    return not isinstance(values, np.ndarray) or is_image_array(values.shape, values.dtype)


def to_channels_last(values: np.ndarray, path: Path) -> np.ndarray:
    """Return a uint8 image batch with shape (N, height, width, channels)."""
    if values.dtype != np.uint8:
        raise FlowzooError(
            f"Images must be uint8 in [0, 255], but {path} contains {values.dtype}. "
            "Convert them, or use the 'tensors' recipe for data that is not images."
        )
    if values.ndim == 3:
        return values[..., None]
    if values.ndim == 4 and values.shape[3] in (1, 3, 4):
        return values
    if values.ndim == 4 and values.shape[1] in (1, 3):
        return values.transpose(0, 2, 3, 1)
    raise FlowzooError(f"Images must have shape (N, height, width, channels), but {path} has {values.shape}.")


def open_images(path: Path, labels: bool | None = True, captions: bool = False, min_bit_depth: int = 8) -> ArrayDataset:
    """Open images at their original sizes. Files are decoded on demand.

    If `labels` is None, ambiguous subdirectories give no labels instead of an error.
    """
    if not path.exists():
        raise FlowzooError(f"{path} does not exist.")
    if path.is_file() and path.suffix.lower() in array_files.ARRAY_SUFFIXES:
        dataset = array_files.read_arrays(path)
        dataset = replace(dataset, values=to_channels_last(np.asarray(dataset.values), path))
        return resize_dataset(dataset, dataset.shape[:2], "crop")  # Composites any alpha channel over white.
    if path.is_dir() and find_idx_file(path):
        return read_idx(path)
    files = VerifiedImageFiles(path, captions, min_bit_depth)
    try:
        label_names = None if labels is False else files.infer_labels()
    except FlowzooError:
        if labels:
            raise
        label_names = None
    return replace(
        ArrayDataset.from_arrays(files, hash_values(files.key, DECODER_VERSION), label_names), names=files.names
    )


def choose_target_shape(shapes: np.ndarray, size: tuple[int, ...] | None, channels: int | None) -> tuple[int, ...]:
    """Choose one (height, width, channels) for images of `shapes`, unless `size` and `channels` set it."""
    size = size or choose_default_size(shapes[:, :2])
    return (*size, channels or min(int(shapes[:, 2].max()), 3))


def resize_dataset(
    dataset: ArrayDataset, size: tuple[int, ...] | None, fit: ResizeMode, channels: int | None = None
) -> ArrayDataset:
    """Resize an unsplit dataset to one shape. An array that already has the shape is returned unchanged."""
    source = dataset.values
    if (
        isinstance(source, np.ndarray)
        and choose_target_shape(np.array([dataset.shape]), size, channels) == dataset.shape
    ):
        return dataset

    def write_description(path: Path) -> None:
        shapes = source.shapes if isinstance(source, ImageFiles) else np.array([dataset.shape])
        shape = choose_target_shape(shapes, size, channels)
        # Images that are not resized keep their key, so metrics remain comparable with those of the files.
        key = dataset.key if (shapes == shape).all() else hash_values(dataset.key, shape, fit, DECODER_VERSION)
        path.write_text(json.dumps([shape, key]))

    def decode_images(indices: list[int]) -> Iterator[np.ndarray]:
        images: Iterator[np.ndarray]
        if isinstance(source, ImageFiles):
            images = source.map_files(source.get_decoder(tuple(shape), fit), "Decoding images", indices)
        else:
            decoded = (to_display_image(to_pil_image(source[index])) for index in indices)
            images = track_progress(
                (resize_image(image, tuple(shape), fit) for image in decoded), len(indices), "Resizing images"
            )
        return (image[None] for image in images)

    name = f"images/{hash_values(dataset.key, size, fit, channels, DECODER_VERSION)}.json"
    shape, key = get_or_create_cache_entry(name, write_description, lambda path: json.loads(path.read_bytes()))
    source_format: object
    if isinstance(source, VerifiedImageFiles):
        digests, source_format = source.digests, source.bit_depth
    else:
        digests, source_format = hash_rows(source[index][None] for index in range(len(source))), dataset.shape
    values = get_or_compute_rows("images", (source_format, shape, fit, DECODER_VERSION), digests, decode_images)
    return replace(dataset, values=values, key=key)
