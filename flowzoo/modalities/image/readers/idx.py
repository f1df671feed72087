"""The idx files in which MNIST and Fashion-MNIST are published."""

import gzip
import math
import zlib
from pathlib import Path

import numpy as np

from flowzoo.data.datasets import ArrayDataset
from flowzoo.data.size_limits import check_decompressed_size, check_example_size
from flowzoo.utils.errors import FlowzooError
from flowzoo.utils.files import hash_file


def find_idx_file(directory: Path, content: str = "images") -> Path | None:
    """Find the training file in `directory`, or in torchvision's subdirectories of it."""
    patterns = (f"{prefix}train-{content}?idx?-ubyte*" for prefix in ("", "raw/", "*MNIST/raw/"))
    return next((path for pattern in patterns for path in sorted(directory.glob(pattern)) if path.is_file()), None)


def read_idx_array(path: Path) -> np.ndarray:
    """Read a uint8 idx file, which may be gzip-compressed."""
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            if file.read(3) != b"\0\0\x08":
                raise ValueError("its magic number is not that of a uint8 array")
            dimension_count = file.read(1)[0]
            shape = tuple(np.frombuffer(file.read(4 * dimension_count), ">u4", count=dimension_count).tolist())
            check_example_size(shape[1:], path)
            read_limit = -1
            if path.suffix == ".gz":
                read_limit = math.prod(shape) + 1  # The extra byte detects a file that is longer than declared.
                check_decompressed_size(
                    path, read_limit, "If that size is correct, decompress it with gunzip.", in_memory=True
                )
            return np.frombuffer(file.read(read_limit), np.uint8).reshape(shape)
    except (ValueError, IndexError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise FlowzooError(f"{path} is not a valid idx file: {error}") from error


def read_idx(directory: Path) -> ArrayDataset:
    """Read the training images in `directory`, and their labels if present."""
    image_path, label_path = find_idx_file(directory), find_idx_file(directory, "labels")
    if image_path is None:
        raise FlowzooError(f"{directory} contains no train-images-idx3-ubyte file.")
    return ArrayDataset.from_arrays(
        read_idx_array(image_path)[..., None], hash_file(image_path), read_idx_array(label_path) if label_path else None
    )
