"""Public image datasets. `data.path` names a copy on disk; without it, one is downloaded to the cache."""

import hashlib
import shutil
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from sys import stderr
from typing import Any

import numpy as np

from flowzoo.data.datasets import ArrayDataset
from flowzoo.modalities.image.datamodule import ImageData
from flowzoo.modalities.image.readers.idx import read_idx
from flowzoo.modalities.image.readers.sets import open_images
from flowzoo.utils.cache import get_or_create_cache_entry
from flowzoo.utils.errors import FlowzooError, summarize_exception
from flowzoo.utils.files import get_cache_directory
from flowzoo.utils.logs import logger
from flowzoo.utils.registry import datasets

FASHION_MNIST_LABELS = (
    "t-shirt",
    "trouser",
    "pullover",
    "dress",
    "coat",
    "sandal",
    "shirt",
    "sneaker",
    "bag",
    "ankle-boot",
)


def build_hashed_dataset(images: np.ndarray, labels: Any) -> ArrayDataset:
    """Return a dataset whose key is the SHA-256 of `images`."""
    return ArrayDataset.from_arrays(images, hashlib.sha256(images.tobytes()).hexdigest(), labels)


def download_dataset(name: str) -> Path:
    """Download a dataset to the cache with torchvision, which verifies its hashes."""

    def download_to(directory: Path) -> None:
        from torchvision import datasets as torchvision_datasets

        previous_directory = get_cache_directory() / "downloads" / name
        for path in previous_directory.rglob("*"):  # torchvision reuses the archives that match their published hashes.
            if path.suffix in (".gz", ".zip", ".txt") and path.is_file():
                (target := directory / path.relative_to(previous_directory)).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, target)
        logger.info(f"Downloading {name}.")
        try:
            with redirect_stdout(stderr):
                getattr(torchvision_datasets, name)(directory, download=True)
        except (OSError, RuntimeError) as error:
            raise FlowzooError(
                f"{name} cannot be downloaded ({summarize_exception(error)}). Set data.path to a local copy."
            ) from error

    return get_or_create_cache_entry(f"downloads/{name}", download_to, Path)


class PublicImages(ImageData):
    """A dataset that is downloaded with torchvision unless `path` is set."""

    def get_directory(self, torchvision_name: str) -> Path:
        """Return `path`, or else the downloaded copy."""
        return Path(self.source).expanduser() if self.source else download_dataset(torchvision_name)


@datasets.register("digits")
class Digits(ImageData):
    """scikit-learn's 1,797 digits of 8×8 pixels (Alpaydin and Kaynak, UCI), which need no download."""

    def open_source(self) -> ArrayDataset:
        from sklearn.datasets import load_digits

        if self.source:
            raise FlowzooError(
                f"The 'digits' dataset is bundled, got data.path={self.source}. Use the 'images' recipe."
            )
        digits = load_digits()
        return build_hashed_dataset((digits.images[..., None] * 255 / 16).round().astype(np.uint8), digits.target)


@datasets.register("mnist")
class MNIST(PublicImages):
    """60,000 handwritten digits of 28×28 pixels. `path` is the directory of the idx files."""

    def open_source(self) -> ArrayDataset:
        return read_idx(self.get_directory("MNIST"))


@datasets.register("fashion-mnist")
class FashionMNIST(PublicImages):
    """60,000 clothing images of 28×28 pixels. `path` is the directory of the idx files."""

    def open_source(self) -> ArrayDataset:
        dataset = read_idx(self.get_directory("FashionMNIST"))
        return replace(dataset, label_names=tuple(FASHION_MNIST_LABELS[int(name)] for name in dataset.label_names))


@datasets.register("cifar10")
class CIFAR10(PublicImages):
    """`path` is the directory `cifar-10-batches-py` or its parent, or the images in any format that `images` reads."""

    def open_source(self) -> ArrayDataset:
        from torchvision import datasets as torchvision_datasets

        directory, batch_directory_name = self.get_directory("CIFAR10"), torchvision_datasets.CIFAR10.base_folder
        root = directory.parent if directory.name == batch_directory_name else directory
        if not (root / batch_directory_name).is_dir():
            return super().open_source()
        try:
            # The batches are pickles. torchvision opens only those with the published hashes.
            cifar = torchvision_datasets.CIFAR10(root)
        except RuntimeError as error:
            raise FlowzooError(
                f"{root / batch_directory_name} does not contain the published CIFAR-10 batches."
            ) from error
        dataset = build_hashed_dataset(np.ascontiguousarray(cifar.data), cifar.targets)
        return replace(dataset, label_names=tuple(cifar.classes[int(name)] for name in dataset.label_names))


@datasets.register("celeba")
class CelebA(PublicImages):
    """All the aligned faces. `path` is `img_align_celeba` as a directory or a zip."""

    def open_source(self) -> ArrayDataset:
        directory = self.get_directory("CelebA")
        candidates = (directory / "celeba" / "img_align_celeba", directory / "img_align_celeba")
        return open_images(next((path for path in candidates if path.is_dir()), directory), labels=False)
