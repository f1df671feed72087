"""A reference that is given as the mean and covariance of its features."""

import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from flowzoo.data.array_files import check_member_sizes
from flowzoo.data.datasets import ArrayDataset
from flowzoo.evaluation.metrics.frechet import Gaussian, factorize_covariance
from flowzoo.utils.errors import FlowzooError
from flowzoo.utils.files import hash_file


@dataclass(frozen=True)
class FeatureStatistics:
    """The Gaussian for the Fréchet distance, the hash of its file, and optional images for the other metrics."""

    gaussian: Gaussian
    key: str
    images: ArrayDataset | None = None


def read_statistics(path: Path) -> FeatureStatistics | None:
    """Read an `.npz` file with the arrays `mu` and `sigma`. Return None for any other path."""
    if path.suffix.lower() != ".npz" or not zipfile.is_zipfile(path):
        return None
    with np.load(path) as archive:
        if "mu" not in archive or "sigma" not in archive:
            return None
        check_member_sizes(path, archive.zip, ["mu", "sigma"], in_memory=True)
        try:
            mean, covariance = (torch.tensor(archive[name].astype(np.float64)) for name in ("mu", "sigma"))
        except (ValueError, zipfile.BadZipFile) as error:
            raise FlowzooError(f"mu and sigma in {path} cannot be read as numbers.") from error
    if mean.ndim != 1 or covariance.shape != (len(mean),) * 2 or not (mean + covariance).isfinite().all():
        raise FlowzooError(
            f"{path} must contain a finite vector mu and a square matrix sigma of the same size, "
            f"got shapes {tuple(mean.shape)} and {tuple(covariance.shape)}."
        )
    return FeatureStatistics((mean, factorize_covariance(covariance)), hash_file(path))


def contains_examples(path: Path) -> bool:
    """Return whether `path` is an `.npz` file with the array `arr_0`."""
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return "arr_0.npy" in archive.namelist()
