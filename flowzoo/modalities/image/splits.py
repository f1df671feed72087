"""Reads images with their labels and captions, without importing Lightning."""

from functools import cached_property
from pathlib import Path
from typing import Any, Literal, cast

import numpy as np

from flowzoo.codecs.latents import LatentCodec
from flowzoo.codecs.pixels import Pixels
from flowzoo.codecs.text import TextEncoder, fit_text_encoder
from flowzoo.data.datasets import ArrayDataset
from flowzoo.data.in_memory import materialize_to_path
from flowzoo.data.splits import ExampleSplits
from flowzoo.modalities.image.config import AugmentSetting
from flowzoo.modalities.image.readers.captions import add_captions
from flowzoo.modalities.image.readers.decoding import ResizeMode
from flowzoo.modalities.image.readers.files import ImageFiles
from flowzoo.modalities.image.readers.sets import open_images, resize_dataset
from flowzoo.modalities.image.readers.sizes import choose_square_size
from flowzoo.modalities.table.readers.label_files import read_column
from flowzoo.utils.errors import FlowzooError
from flowzoo.utils.logs import logger

MAX_SIDE = 4096


class ImageSplits(ExampleSplits):
    """The base of `ImageData`, which documents the arguments."""

    deduplicates = True

    def __init__(
        self,
        path: Any = None,
        *,
        size: int | tuple[int, int] | None = None,
        channels: Literal[1, 3] | None = None,
        vae: str | None = None,
        text_encoder: str | None = None,
        captions: list[str] | str | None = None,
        max_tokens: int | None = None,
        fit: ResizeMode = "crop",
        flip: bool = False,
        augment: AugmentSetting = False,
        labels: bool | str | Path | None = None,
        holdout: float | str | Path | None = None,
        batch_size: int = 64,
        seed: int = 0,
    ) -> None:
        self.label_file = Path(labels).expanduser() if isinstance(labels, str | Path) else None
        use_labels = None if isinstance(labels, str | Path) else labels
        super().__init__(path, holdout=holdout, labels=use_labels, batch_size=batch_size, seed=seed)
        self.text_encoder, self.max_tokens = text_encoder, max_tokens
        self.templates = [captions] if isinstance(captions, str) else captions
        if captions and not text_encoder:
            raise FlowzooError("data.captions requires data.text_encoder. The recipe 'text-to-image' sets one.")
        self.fit, self.flip, self.channels, self.vae = fit, flip, channels, vae
        if not (augment == "auto" if isinstance(augment, str) else 0 <= augment < 1):
            raise FlowzooError(f"`augment` must be 'auto', False or a probability below 1, got {augment!r}.")
        self.augment = augment
        self.latents: dict[tuple[str, bool], np.ndarray] = {}
        self.size = (size, size) if isinstance(size, int) else size
        if self.size and max(self.size) > MAX_SIDE:
            raise FlowzooError(f"data.size={size} must be at most {MAX_SIDE}.")

    def open_source(self) -> ArrayDataset:
        """Open the training images at their original sizes."""
        if self.source is None:
            raise FlowzooError("The recipe needs data.path: a directory, a zip or an .npz of images.")
        return self.open_path(materialize_to_path(self.source), self.use_labels is not False and not self.label_file)

    def open_path(self, path: Path, labels: bool | None, min_bit_depth: int = 8) -> ArrayDataset:
        """Call `open_images` with the caption settings and the bit-depth rule of `version`."""
        templates_need_labels = any("{label}" in template for template in self.templates or ()) and not self.label_file
        return open_images(
            path, templates_need_labels or labels, bool(self.text_encoder), min_bit_depth if self.version > 1 else 16
        )

    def attach_captions(self, dataset: ArrayDataset) -> ArrayDataset:
        """Add captions if there is a text encoder."""
        return add_captions(dataset, self.templates) if self.text_encoder else dataset

    @cached_property
    def original_dataset(self) -> ArrayDataset:
        """The result of `open_source`."""
        return self.open_source()

    def get_original_shapes(self) -> np.ndarray:
        """Return the height, width and channel count of each image before resizing, shape (image_count, 3)."""
        source = self.original_dataset.values
        return source.shapes if isinstance(source, ImageFiles) else np.tile(source.shape[1:], (len(source), 1))

    def read_dataset(self) -> ArrayDataset:
        dataset = self.original_dataset
        if self.label_file:
            dataset = dataset.with_labels(read_column(self.label_file, "label", dataset, range(len(dataset))))
        size = self.size
        if self.version == 1 and not size and isinstance(files := dataset.values, ImageFiles):
            sizes = files.shapes[:, :2]
            size = None if (sizes == sizes[0]).all() else choose_square_size(sizes)
        return resize_dataset(self.attach_captions(dataset), size, self.fit, self.channels)

    def read_holdout(self, path: Path, train_dataset: ArrayDataset) -> ArrayDataset:
        files = self.original_dataset.values  # Darker validation images must get the training set's bit depth.
        min_bit_depth = files.bit_depth if isinstance(files, ImageFiles) else 8
        dataset = self.open_path(path, None if self.label_file else bool(train_dataset.label_names), min_bit_depth)
        if self.label_file and not (dataset.label_names and set(dataset.label_names) <= set(train_dataset.label_names)):
            logger.info(
                f"The validation images are unlabeled: the subdirectories of {path} "
                f"do not match the labels in {self.label_file}."
            )
            dataset = dataset.drop_labels()
        return resize_dataset(self.attach_captions(dataset), train_dataset.shape[:2], self.fit, train_dataset.shape[2])

    def fit_codec(self, train_dataset: ArrayDataset) -> Pixels | LatentCodec:
        height, width, channels = train_dataset.shape
        return LatentCodec.fit(self.vae, (channels, height, width)) if self.vae else Pixels((channels, height, width))

    def fit_text_encoder(self) -> TextEncoder | None:
        if not self.text_encoder:
            return None
        captions = cast(np.ndarray, self.train_dataset.subsample_vectors(1000)).tolist()
        return fit_text_encoder(self.text_encoder, self.max_tokens, captions)
