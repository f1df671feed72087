"""Limits that are checked against a file's declared sizes, before anything is decompressed or decoded."""

import math
from pathlib import Path

from flowzoo.utils.errors import FlowzooError

# Masks and sparse arrays compress extremely well, so the ratio is limited only above these sizes.
STREAMED_BYTES, IN_MEMORY_BYTES = 64 * 2**30, 4 * 2**30
MAX_COMPRESSION_RATIO = 100
MAX_PIXELS = 178_956_970  # Pillow's default limit, which other libraries may disable.


def check_decompressed_size(path: Path, declared_bytes: int, remedy: str, *, in_memory: bool) -> None:
    """Reject a large file whose compression ratio exceeds `MAX_COMPRESSION_RATIO`. `remedy` ends the message."""
    file_bytes, threshold_bytes = path.stat().st_size, IN_MEMORY_BYTES if in_memory else STREAMED_BYTES
    if declared_bytes > max(threshold_bytes, MAX_COMPRESSION_RATIO * file_bytes):
        raise FlowzooError(
            f"{path} would decompress from {file_bytes:,} bytes to {declared_bytes / 2**30:,.1f} GiB. "
            f"Above {threshold_bytes / 2**30:g} GiB, a file may expand at most {MAX_COMPRESSION_RATIO}-fold. {remedy}"
        )


def build_pixel_limit_error(subject: str) -> FlowzooError:
    """Return the error for a `subject` that exceeds `MAX_PIXELS`."""
    return FlowzooError(f"{subject} has over {MAX_PIXELS / 1e6:.0f} megapixels. Downscale it, or split it into tiles.")


def check_example_size(shape: tuple[int, ...], source: object) -> None:
    """Reject an example `shape` whose two largest dimensions span more than `MAX_PIXELS` values."""
    if len(shape) > 1 and math.prod(sorted(shape)[-2:]) > MAX_PIXELS:
        raise build_pixel_limit_error(f"An example of shape {shape} in {source}")
