"""Decodes an image file to the pixels that an image viewer displays."""

import io
import re
import struct
import sys
from typing import Literal

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageFile, ImageOps

from flowzoo.data.size_limits import MAX_PIXELS, build_pixel_limit_error
from flowzoo.modalities.image.readers.png_chunks import PNG_SIGNATURE, strip_oversized_metadata

ResizeMode = Literal["crop", "pad"]
IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM", "JPEG2000", "TGA")
GRAYSCALE_MODES = ("1", "L", "LA", "I", "I;16", "I;16B", "I;16L", "F")
TIFF_SIGNATURES = (b"II", b"MM")
BIT_DEPTHS = (8, 10, 12, 14, 16)  # The depths that cameras and scanners store in 16-bit files.


def open_image(content: bytes) -> ImageFile.ImageFile:
    """Parse the header of an image file, and check its format and pixel count."""
    try:
        # The allowlist excludes formats such as EPS, for which Pillow runs an external program.
        image = Image.open(io.BytesIO(strip_oversized_metadata(content)), formats=IMAGE_FORMATS)
    except Image.DecompressionBombError as error:
        raise build_pixel_limit_error("the image") from error
    if image.width * image.height > MAX_PIXELS:
        raise build_pixel_limit_error("the image")
    return image


def get_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation, from 1 (upright) to 8."""
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, TypeError, struct.error):
        return 1  # Viewers ignore a malformed EXIF block.


def read_image_shape(content: bytes) -> tuple[int, int, int]:
    """Return (height, width, channels) after applying the EXIF orientation."""
    image = open_image(content)
    is_transposed = get_orientation(image) in (5, 6, 7, 8) and image.format != "TIFF"
    height, width = image.size if is_transposed else image.size[::-1]
    return height, width, 1 if image.mode in GRAYSCALE_MODES else 3


def read_raw_bytes(content: bytes, raw_mode: str) -> np.ndarray:
    """Decode an image with another raw mode of the same pixel size, which selects other bytes of each value."""
    image = open_image(content)
    image.tile = [
        tile._replace(args=raw_mode if isinstance(tile.args, str) else (raw_mode, *tile.args[1:]))  # type: ignore[index]
        for tile in image.tile
    ]
    return np.asarray(image, dtype=np.uint16)


def read_16_bit_values(content: bytes) -> np.ndarray | None:
    """Return a 16-bit PNG's or TIFF's values as (height, width, channels), or None for any other file."""
    if not (content.startswith(TIFF_SIGNATURES) or (content.startswith(PNG_SIGNATURE) and content[24:25] == b"\x10")):
        return None
    image = open_image(content)
    if image.mode.startswith("I"):
        return np.asarray(image)[..., None]
    arguments = image.tile[0].args
    raw_mode = arguments if isinstance(arguments, str) else arguments[0]  # type: ignore[index]
    if raw_mode == "LA;16B":
        pixel_bytes = read_raw_bytes(content, "RGBA")
        return pixel_bytes[..., ::2] << 8 | pixel_bytes[..., 1::2]
    if not (match := re.fullmatch("(RGB[AX]?;16)([BLN])", raw_mode)):
        return None
    # Pillow keeps the high byte of a color value. Decoding with the opposite byte order gives the low byte.
    is_big_endian = match[2] == "B" or (match[2] == "N" and sys.byteorder == "big")
    return np.asarray(image, dtype=np.uint16) << 8 | read_raw_bytes(content, match[1] + ("L" if is_big_endian else "B"))


def get_color_channels(values: np.ndarray) -> np.ndarray:
    """Drop the alpha channel of an array of shape (height, width, channels)."""
    return values[..., : 1 if values.shape[2] < 3 else 3]


def measure_16_bit_maximum(content: bytes) -> int | None:
    """Return the maximum color value of a 16-bit file, or None for any other file."""
    try:
        values = read_16_bit_values(content)
    except Exception:  # Decoders raise many exception types. `decode_image` reports unreadable files later.
        return None
    return None if values is None else int(get_color_channels(values).max())


def scale_to_bit_depth(content: bytes, bit_depth: int) -> Image.Image:
    """Open an image. If it is a 16-bit file, the value 2**bit_depth - 1 becomes white."""
    image = open_image(content)
    if bit_depth == 16 or (values := read_16_bit_values(content)) is None:
        return image
    if values.min() < 0:
        raise ValueError(f"the image has negative values, down to {values.min()}, so their brightness is unknown")
    white_level = np.full(values.shape[2], 2**bit_depth - 1)
    if values.shape[2] in (2, 4) and values[..., -1].max() > white_level[-1]:
        white_level[-1] = 65535  # Alpha may use the full range although the colors do not.
    levels = (values * (255 / white_level).astype(np.float32)).round().astype(np.uint8)
    scaled = Image.fromarray(levels[..., 0] if values.shape[2] == 1 else levels)
    if image.format == "PNG":  # Pillow has applied a TIFF's orientation already.
        scaled.getexif()[ExifTags.Base.Orientation] = get_orientation(image)
    scaled.info["icc_profile"] = image.info.get("icc_profile")
    return scaled


def has_several_frames(content: bytes) -> bool:
    """Detect a TIFF stack or an animation. Other formats are excluded by their signature, without parsing."""
    if not (content.startswith((*TIFF_SIGNATURES, b"GIF")) or re.search(b"acTL|ANIM|avis", content[:128])):
        return False
    return bool(getattr(open_image(content), "is_animated", False))


def convert_to_8_bit(image: Image.Image) -> Image.Image:
    """Scale a 16-bit or float grayscale image, which Pillow's conversion would clip to white."""
    values = np.asarray(image, dtype=np.float32)
    white_level = 1 if image.mode == "F" else 65535
    if not (values.min() >= -0.01 * white_level and values.max() <= 1.01 * white_level):
        raise ValueError(f"its values are outside 0 to {white_level}, so their brightness is unknown")
    return Image.fromarray((values * (255 / white_level)).round().clip(0, 255).astype(np.uint8))


def to_display_image(image: Image.Image) -> Image.Image:
    """Return an upright sRGB or grayscale image, composited over white."""
    if get_orientation(image) != 1:
        ImageOps.exif_transpose(image, in_place=True)
    profile, mode = image.info.get("icc_profile"), "L" if image.mode in GRAYSCALE_MODES else "RGB"
    if image.mode.startswith(("I", "F")):
        return convert_to_8_bit(image)
    alpha = None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
    if profile and mode == "RGB":
        try:
            source = image if image.mode == "CMYK" else image.convert("RGB")
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(source, io.BytesIO(profile), srgb, outputMode="RGB") or image
        except ImageCms.PyCMSError:
            pass  # Viewers also ignore a malformed profile.
    image = image.convert(mode)
    return image if alpha is None else Image.composite(image, Image.new(mode, image.size, "white"), alpha)


def resize_image(image: Image.Image, shape: tuple[int, ...], fit: ResizeMode) -> np.ndarray:
    """Resize an image to a uint8 array of `shape` (height, width, channels) by cropping or padding."""
    height, width, channels = shape
    image = image.convert("L" if channels == 1 else "RGB")
    if image.size != (width, height) and fit == "crop":
        image = ImageOps.fit(image, (width, height), Image.Resampling.BICUBIC)
    elif image.size != (width, height):
        scale = min(width / image.width, height / image.height)
        scaled_size = max(round(image.width * scale), 1), max(round(image.height * scale), 1)
        image = ImageOps.pad(image.resize(scaled_size, Image.Resampling.BICUBIC), (width, height), color="white")
    return np.asarray(image).reshape(shape)


def decode_image(
    content: bytes, shape: tuple[int, ...] = (), fit: ResizeMode = "crop", bit_depth: int = 16
) -> np.ndarray:
    """Return uint8 (height, width, channels), resized to `shape` unless that is empty."""
    image = scale_to_bit_depth(content, bit_depth)
    if shape:
        image.draft(None, (3 * max(shape[:2]),) * 2)  # A large JPEG decodes much faster at a reduced size.
    image = to_display_image(image)
    return resize_image(image, shape or (image.height, image.width, len(image.getbands())), fit)
