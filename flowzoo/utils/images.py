"""Converts uint8 arrays to Pillow images, image grids and PNG bytes."""

import io
import math
from collections.abc import Sequence

import numpy as np
from PIL import Image

MIN_TILE_SIZE = 32


def to_pil_image(image: np.ndarray) -> Image.Image:
    """Convert a uint8 array of shape (height, width, channels)."""
    return Image.fromarray(image[..., 0] if image.shape[-1] == 1 else image)


def make_image_grid(images: Sequence[np.ndarray] | np.ndarray, columns: int | None = None) -> Image.Image:
    """Tile images of equal size. Those under `MIN_TILE_SIZE` pixels are upscaled by nearest-neighbor sampling."""
    columns = columns or math.ceil(math.sqrt(len(images)))
    scale = math.ceil(MIN_TILE_SIZE / max(images[0].shape[:2]))
    height, width = (scale * size + 2 for size in images[0].shape[:2])
    canvas = Image.new("RGB", (columns * width + 2, math.ceil(len(images) / columns) * height + 2), "gray")
    for index, image in enumerate(images):
        tile = to_pil_image(image).resize((width - 2, height - 2), Image.Resampling.NEAREST)
        canvas.paste(tile, (index % columns * width + 2, index // columns * height + 2))
    return canvas


def encode_png(image: Image.Image) -> bytes:
    """Return `image` as the bytes of a PNG file."""
    buffer = io.BytesIO()
    image.save(buffer, "png")
    return buffer.getvalue()
