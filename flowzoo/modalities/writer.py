"""The base class of sample writers. Samples are streamed, so memory use does not depend on the sample count."""

import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from flowzoo.codecs.space import Space
from flowzoo.data.npy import write_npy
from flowzoo.models.sampling.samples import Samples
from flowzoo.utils.errors import FlowzooError
from flowzoo.utils.files import write_atomically
from flowzoo.utils.output_directory import fill_directory

WriteFunction = Callable[[Path, Iterable[Samples], int], None]
DIRECTORY_FORMAT = ""


def get_format_suffix(path: Path) -> str:
    """Return the suffix that selects the output format. A directory has none, even if named `guidance-1.5`."""
    return path.suffix.lower() if path.suffix[1:2].isalpha() and not path.is_dir() else DIRECTORY_FORMAT


class Writer:
    """Writes samples to `.npy` or `.npz` files. A subclass overrides `get_formats` to support other formats.

    Args:
        space: The space of the model that generates the samples.
    """

    def __init__(self, space: Space) -> None:
        self.space = space

    def get_formats(self) -> dict[str, WriteFunction]:
        """Map each lowercase suffix to a function `(path, batches, sample_count)`. The key `""` is a directory.

        The function writes to a temporary path, which is renamed to the destination on success.
        """
        return {".npy": self.write_npy, ".npz": self.write_npz}

    def validate_destination(self, path: Path, sample_count: int) -> None:
        """Raise `FlowzooError` if `sample_count` samples cannot be written to `path`."""
        if get_format_suffix(path) not in (formats := self.get_formats()):
            *names, last_name = (suffix or "a directory" for suffix in formats)
            choices = f"{', '.join(names)} or {last_name}" if names else last_name
            raise FlowzooError(f"This model's samples cannot be written to {path}. Use {choices}.")

    def writes_images(self, path: Path) -> bool:
        """Return whether the output at `path` would be read as training data inside an image directory."""
        return False

    def write_samples(self, path: Path, batches: Iterable[Samples], sample_count: int) -> None:
        """Write samples atomically. The destination is validated before the first batch is requested.

        Args:
            path: The output file or directory. Its suffix selects the format.
            batches: Decoded samples, as `Sampler.stream_samples` yields them.
            sample_count: The total number of samples in `batches`.
        """
        self.validate_destination(path, sample_count)
        suffix = get_format_suffix(path)
        with write_atomically(path.resolve()) if suffix else fill_directory(path) as temporary_path:
            self.get_formats()[suffix](temporary_path, batches, sample_count)

    def write_npy(self, path: Path, batches: Iterable[Samples], sample_count: int) -> None:
        """Write one array of shape (sample_count, *example_shape)."""
        with path.open("wb") as file:
            write_npy(file, (batch.values for batch in batches), sample_count)

    def write_npz(self, path: Path, batches: Iterable[Samples], sample_count: int) -> None:
        """Write the samples as `arr_0` and any labels as `arr_1`: integers if all label names are, otherwise text."""
        label_indices = []

        def iterate_values() -> Iterator[np.ndarray]:
            for batch in batches:
                if batch.labels is not None:
                    label_indices.append(batch.labels)
                yield batch.values

        with zipfile.ZipFile(path, "w") as archive:
            with archive.open("arr_0.npy", "w", force_zip64=True) as file:
                write_npy(file, iterate_values(), sample_count)
            if label_indices:
                names = self.space.labels
                are_integers = all(name.isdecimal() and name == str(int(name)) for name in names)
                labels = np.array([int(name) for name in names] if are_integers else names)
                with archive.open("arr_1.npy", "w", force_zip64=True) as file:
                    write_npy(file, (labels[indices] for indices in label_indices), sample_count)
