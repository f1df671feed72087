"""Writes image samples."""

import json
import math
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from flowzoo.modalities.writer import DIRECTORY_FORMAT, WriteFunction, Writer, get_format_suffix
from flowzoo.models.sampling.samples import Samples
from flowzoo.utils.errors import FlowzooError
from flowzoo.utils.images import MIN_TILE_SIZE, make_image_grid, to_pil_image

MAX_GRID_PIXELS = 2**26


class ImageWriter(Writer):
    """Writes a directory of PNG files, one `.png` grid, or an `.npy` or `.npz` file."""

    def get_formats(self) -> dict[str, WriteFunction]:
        return {DIRECTORY_FORMAT: self.write_directory, ".png": self.write_grid, **super().get_formats()}

    def validate_destination(self, path: Path, sample_count: int) -> None:
        super().validate_destination(path, sample_count)
        max_count = MAX_GRID_PIXELS // max(math.prod(self.space.example_shape[:2]), MIN_TILE_SIZE**2)
        if get_format_suffix(path) == ".png" and sample_count > max_count:
            raise FlowzooError(
                f"{sample_count:,} images are too many for one grid (maximum {max_count:,}). "
                "Write a directory or an .npz file."
            )

    def writes_images(self, path: Path) -> bool:
        return get_format_suffix(path) in (DIRECTORY_FORMAT, ".png")

    def write_grid(self, path: Path, batches: Iterable[Samples], sample_count: int) -> None:
        """Write all samples as one PNG grid."""
        make_image_grid(np.concatenate([batch.values for batch in batches])).save(path, "png")

    def write_directory(self, directory: Path, batches: Iterable[Samples], sample_count: int) -> None:
        """Write one PNG per sample, named by its index. Prompts are written to `metadata.jsonl`."""
        digit_count = max(len(str(sample_count - 1)), 5)

        def write_image(index: int, image: np.ndarray) -> str:
            to_pil_image(image).save(directory / (name := f"{index:0{digit_count}}.png"), compress_level=1)
            return name

        written_count = 0
        with ThreadPoolExecutor() as pool:
            for batch in batches:
                names = list(pool.map(write_image, range(written_count, sample_count), batch.values))
                written_count += len(names)
                if batch.prompts is not None:
                    with (directory / "metadata.jsonl").open("a") as file:
                        rows = zip(names, batch.prompts, strict=True)
                        file.writelines(json.dumps({"file_name": name, "text": text}) + "\n" for name, text in rows)
