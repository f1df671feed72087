"""The DataModule of images, with their labels, captions and latents."""

from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from flowzoo.codecs.latents import LatentCodec
from flowzoo.config.schema import Recipe
from flowzoo.data.base import ExampleData
from flowzoo.data.batches import Batch
from flowzoo.data.datasets import ArrayDataset
from flowzoo.modalities.image import augmentation
from flowzoo.modalities.image.encoding_cache import cache_caption_embeddings, get_or_compute_latents
from flowzoo.modalities.image.sizing import choose_image_defaults
from flowzoo.modalities.image.splits import ImageSplits
from flowzoo.nets.layers import AUGMENTATION_KEY
from flowzoo.utils.compute_budget import ComputeBudget
from flowzoo.utils.logs import logger
from flowzoo.utils.registry import datasets


@datasets.register("images")
class ImageData(ImageSplits, ExampleData):
    """Images from a directory, a zip or an `.npz`. Subdirectories, or `arr_1`, are labels.

    Args:
        path: The images' path, a uint8 array (N, height, width, channels), a tuple (images, labels) or a Dataset.
        size: The side length or (height, width) to resize to. The default depends on the images, up to 64 pixels.
        channels: 1 for grayscale or 3 for RGB. The default depends on the images.
        vae: The VAE in whose latent space the model trains. By default it trains on pixels.
        text_encoder: The encoder of the captions. Without one, captions are not read.
        captions: Caption templates, in which `{label}` is replaced. By default captions are read from files.
        max_tokens: The length at which captions are truncated.
        fit: Whether an image with another aspect ratio is center-cropped or padded.
        flip: Whether to augment training images with random horizontal flips.
        augment: The probability of a flip and of a shift, or "auto" for one that rises with the epochs. The
            network receives the transforms' parameters as `augmentation`, shape (batch_size, 3).
        labels: Whether to condition on labels, or the path of a CSV file with the columns `item` and `label`.
        holdout: The fraction of examples in the validation split, or the path of a separate validation set.
        batch_size: The global batch size, which is sharded across ranks.
        seed: The seed of the example order and the augmentations. It does not affect the split.
    """

    @property
    def has_augmentation_condition(self) -> bool:
        return bool(self.augment)

    def choose_defaults(self, recipe: Recipe, network_name: str | None, budget: ComputeBudget) -> dict[str, Any]:
        return choose_image_defaults(self, recipe, network_name, budget)

    def get_shape_remedy(self, is_finetuning: bool) -> str:
        if is_finetuning:
            return "Leave data.size and data.channels unset."
        return "Use the model's training data, or set data.size."

    def check_coverage(self, model_description: str) -> None:
        """Report the images that are downscaled or converted to grayscale."""
        (height, width, channels), shapes = self.space.example_shape, self.get_original_shapes()
        is_larger = shapes[:, :2] > (height, width)
        if (is_downscaled := is_larger.all(1) if self.fit == "crop" else is_larger.any(1)).any():
            median_size = "×".join(str(int(side)) for side in np.median(shapes[is_downscaled, :2], axis=0))
            logger.info(
                f"{is_downscaled.sum():,} images are scaled down to the {height}×{width} of {model_description}, "
                f"typically from {median_size}."
            )
        if color_count := (shapes[:, 2] > channels).sum():
            logger.info(
                f"{color_count:,} images are converted to grayscale, because {model_description} has one channel."
            )

    def setup(self, stage: str) -> None:
        """Fill the caches of caption embeddings and latents, using the training device."""
        if (text := self.space.text) and not text.cached_indices:
            text.device = self.device
            image_names = {
                caption: split.get_item_name(row)
                for split in filter(None, self.splits)
                for row in split.rows
                for caption in cast(np.ndarray, split.captions)[row]
            }
            cache_caption_embeddings(text, image_names)
        self.space.codec.set_device(self.device)
        if isinstance(self.space.codec, LatentCodec) and stage != "validate":
            for is_flipped in {False, self.flip}:
                self.get_latents(self.train_dataset, is_flipped)

    def get_latents(self, dataset: ArrayDataset, is_flipped: bool) -> np.ndarray:
        """Return the memory-mapped latents of `dataset`, shape (len(dataset), *space.shape)."""
        if (key := (dataset.key, is_flipped)) not in self.latents:
            self.latents[key] = get_or_compute_latents(self.space.require_codec(LatentCodec), dataset, is_flipped)
        return self.latents[key]

    def encode_examples(self, dataset: ArrayDataset, indices: np.ndarray) -> Tensor:
        if isinstance(self.space.codec, LatentCodec):
            return torch.from_numpy(self.get_latents(dataset, False)[indices])
        return super().encode_examples(dataset, indices)

    def get_train_batch(self, step: int) -> Batch:
        batch = super().get_train_batch(step)
        if not self.augment:
            return batch
        epoch, size = step * self.batch_size / len(self.train_dataset), self.space.shape[1:]
        probability = augmentation.compute_probability(self.augment, epoch, self.get_budget_fraction(step))
        rng = np.random.default_rng([self.seed, 1, step, 2])
        transforms = augmentation.sample_transforms(rng, self.batch_size, probability, size)[batch.start : batch.stop]
        return batch._replace(
            x=augmentation.apply_transforms(cast(Tensor, batch.x), transforms),
            condition=batch.condition | {AUGMENTATION_KEY: augmentation.encode_transforms(transforms, size)},
        )

    def get_budget_fraction(self, batch_index: int) -> float:
        """Return the used fraction of the method's budget at a batch, which may be prefetched. Without one, 0."""
        if not (self.trainer and (progress := getattr(self.trainer.lightning_module, "progress", None))):
            return 0.0
        return float(progress.compute_fraction(batch_index // self.trainer.accumulate_grad_batches, progress.seconds))

    def augment_batch(self, x: Tensor, indices: np.ndarray, step: int) -> Tensor:
        """If `flip` is set, flip each image horizontally with probability 0.5."""
        if not self.flip:
            return x
        if isinstance(self.space.codec, LatentCodec):
            flipped = torch.from_numpy(self.get_latents(self.train_dataset, True)[indices])
        else:
            flipped = x.flip(3)
        is_flipped = np.random.default_rng([self.seed, 1, step]).random(self.batch_size)[self.get_train_shard()] < 0.5
        mask = torch.from_numpy(is_flipped).to(x.device, non_blocking=True).view(-1, 1, 1, 1)
        return torch.where(mask, flipped.to(x.device, non_blocking=True), x)
