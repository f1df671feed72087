"""Writes array samples."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from flowzoo.modalities.writer import WriteFunction, Writer
from flowzoo.models.sampling.samples import Samples


class ArrayWriter(Writer):
    """Writes `.npy` and `.npz` files, and `.csv` files if each example is a vector."""

    def get_formats(self) -> dict[str, WriteFunction]:
        formats = super().get_formats()
        return formats | {".csv": self.write_csv} if len(self.space.shape) == 1 else formats

    def write_csv(self, path: Path, batches: Iterable[Samples], sample_count: int) -> None:
        """Write one line per sample, with no header."""
        with path.open("w") as file:
            for batch in batches:
                np.savetxt(file, batch.values, fmt="%s", delimiter=",")
