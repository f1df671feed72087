"""The image files in a directory or a zip, labeled by their subdirectories."""

import hashlib
import os
import re
import unicodedata
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import numpy as np
from PIL import Image, UnidentifiedImageError

from flowzoo.data.size_limits import check_decompressed_size
from flowzoo.modalities.image.readers.decoding import (
    BIT_DEPTHS,
    ResizeMode,
    decode_image,
    has_several_frames,
    measure_16_bit_maximum,
    read_image_shape,
)
from flowzoo.models.run_layout import is_run_directory
from flowzoo.utils.errors import FlowzooError, format_list
from flowzoo.utils.files import hash_file, hash_values
from flowzoo.utils.logs import logger
from flowzoo.utils.progress import ProgressTask

Result = TypeVar("Result")
MAX_FILE_BYTES = 2**30
# Pillow cannot read the last four formats. They are listed so that they are reported, not skipped.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".jp2", ".tga", ".heic", ".heif", ".jxl", ".dng"),
)
HIGH_DEPTH_SUFFIXES = (".png", ".tif", ".tiff")
METADATA_FILE_NAMES = ("metadata.jsonl", "metadata.csv")
CAPTION_SUFFIXES = (".txt", *METADATA_FILE_NAMES)
SPLIT_NAMES = {"train", "training", "test", "testing", "val", "valid", "validation"}


def is_hidden(name: str) -> bool:
    """Return whether a path component is hidden or is operating-system metadata."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini")


def is_split_name(label: str) -> bool:
    """Match `train` and variants such as `seg_train`, `training_set` and `trainA`."""
    return any(word.lower() in SPLIT_NAMES for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", label))


def iterate_file_names(directory: Path, parents: tuple[Path, ...] = ()) -> Iterator[str]:
    """Yield relative file names. Follows symbolic links except cycles, and skips run directories."""
    resolved = directory.resolve()
    if resolved not in parents:
        for entry in os.scandir(directory):
            if not entry.is_dir():
                yield entry.name
            elif not (is_hidden(entry.name) or is_run_directory(Path(entry))):
                yield from (f"{entry.name}/{name}" for name in iterate_file_names(Path(entry), (*parents, resolved)))


def decode_member_name(member: zipfile.ZipInfo) -> str:
    """Return a zip member's name as a relative POSIX path."""
    name = member.filename.replace("\\", "/").removeprefix("./")
    if not member.flag_bits & 0x800:
        with suppress(UnicodeError):  # macOS writes UTF-8 names without setting the UTF-8 flag.
            return name.encode("cp437").decode()
    return name


class ImageFiles:
    """A lazy sequence of images. Indexing with an array of indices decodes them at their original sizes."""

    def __init__(self, path: Path, captions: bool = False, min_bit_depth: int = 8) -> None:
        self.path, self.archive, self.min_bit_depth = path, None, min_bit_depth
        self.members: dict[str, zipfile.ZipInfo] = {}
        if path.is_dir():
            names = list(iterate_file_names(path))
        elif zipfile.is_zipfile(path):
            self.archive = zipfile.ZipFile(path)
            self.members = {
                decode_member_name(member): member for member in self.archive.infolist() if not member.is_dir()
            }
            names = list(self.members)
        else:
            raise FlowzooError(f"{path} is not a directory, a valid zip or an .npz of images.")
        names = sorted(name for name in names if not any(map(is_hidden, name.split("/"))))
        self.names = [name for name in names if name.lower().endswith(IMAGE_SUFFIXES)]
        self.non_image_names = [name for name in names if not name.lower().endswith(IMAGE_SUFFIXES)]
        if not self.names:
            reason = f"only {format_list(self.non_image_names)}" if self.non_image_names else "it is empty"
            raise FlowzooError(f"{path} contains no images: {reason}.")
        if self.archive:
            declared_bytes = sum(self.members[name].file_size for name in self.names)
            check_decompressed_size(
                path, declared_bytes, "If that size is correct, extract it and use the directory.", in_memory=False
            )
        if skipped_names := [
            name for name in self.non_image_names if not (captions and name.lower().endswith(CAPTION_SUFFIXES))
        ]:
            logger.info(f"Skipping files that are not images: {format_list(skipped_names, 3)}.")

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, indices: Any) -> list[np.ndarray]:
        return list(self.map_files(self.get_decoder(), "Decoding images", indices))

    def get_decoder(self, shape: tuple[int, ...] = (), fit: ResizeMode = "crop") -> Callable[[bytes], np.ndarray]:
        """Return a function that decodes a file's bytes with this dataset's bit depth."""
        return partial(decode_image, shape=shape, fit=fit, bit_depth=self.bit_depth)

    def read_bytes(self, name: str) -> bytes:
        """Return the content of the file or zip member `name`."""
        size = self.members[name].file_size if self.archive else (self.path / name).stat().st_size
        if size > MAX_FILE_BYTES:
            raise ValueError(f"the file is over {MAX_FILE_BYTES / 2**30:g} GiB")
        with self.archive.open(self.members[name]) if self.archive else (self.path / name).open("rb") as file:
            return file.read(size)  # Without a limit, a zip member can expand beyond its declared size.

    def map_files(
        self, function: Callable[[bytes], Result], title: str, indices: Sequence[int] | None = None
    ) -> Iterator[Result]:
        """Apply `function` to each file's bytes, in order. One error lists all unreadable files."""
        indices = range(len(self)) if indices is None else indices
        failures: list[str] = []

        def process_chunk(chunk: Sequence[int]) -> list[Result]:
            results = []
            for index in chunk:
                try:
                    results.append(function(self.read_bytes(self.names[index])))
                except Exception as error:  # Decoders raise many exception types.
                    reason = "unsupported format" if type(error) is UnidentifiedImageError else error
                    failures.append(f"\n  {self.names[index]}: {reason}")
            return results

        chunks = [indices[start : start + 16] for start in range(0, len(indices), 16)]
        # Pillow warns above half the pixel limit. Warning filters are not thread-safe, so this one wraps the pool.
        warning_filter = warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning)
        with warning_filter, ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool, ProgressTask(title) as bar:
            for start in range(0, len(chunks), 64):  # Bounds the memory of pending results.
                for chunk_index, results in enumerate(pool.map(process_chunk, chunks[start : start + 64]), start):
                    bar.update_progress(chunk_index / len(chunks))
                    yield from () if failures else results
        if failures:
            failure_list = format_list(sorted(failures), 10).replace(", \n", "\n")
            raise FlowzooError(f"These files in {self.path} cannot be read. Remove or replace them:{failure_list}")

    @cached_property
    def bit_depth(self) -> int:
        """The bit depth that the 16-bit files use. 10-bit values would be black on a 16-bit scale."""
        if self.min_bit_depth == 16:
            return 16
        indices = [index for index, name in enumerate(self.names) if name.lower().endswith(HIGH_DEPTH_SUFFIXES)]
        measurements = zip(
            self.map_files(measure_16_bit_maximum, "Measuring bit depths", indices), indices, strict=True
        )
        maxima = {self.names[index]: maximum for maximum, index in measurements if maximum is not None}
        maximum_value = max(maxima.values(), default=65535)
        bit_depth = next((bits for bits in BIT_DEPTHS if bits >= self.min_bit_depth and maximum_value < 2**bits), 16)
        if bit_depth < 16:
            logger.info(
                f"The 16-bit files in {self.path} have values up to {maximum_value:,}, "
                f"so they are read as {bit_depth}-bit."
            )
        if dark_names := [name for name, maximum in maxima.items() if 0 < maximum < 2**bit_depth / 16]:
            logger.info(
                f"{len(dark_names):,} files are almost black on the dataset's {bit_depth}-bit scale: "
                f"{format_list(dark_names, 3)}. If they have a lower bit depth, convert them to that depth."
            )
        return bit_depth

    @cached_property
    def key(self) -> str:
        """A hash of the files, and of `bit_depth` where it changes their pixels."""
        return self.content_key if self.bit_depth == 16 else hash_values(self.content_key, self.bit_depth)

    @cached_property
    def content_key(self) -> str:
        """A hash of the file contents."""
        if self.archive:
            return hash_file(self.path)
        return hash_values(list(self.map_files(lambda content: hashlib.sha256(content).hexdigest(), "Hashing images")))

    @cached_property
    def shapes(self) -> np.ndarray:
        """Each image's (height, width, channels)."""
        headers = list(
            self.map_files(lambda content: (read_image_shape(content), has_several_frames(content)), "Measuring images")
        )
        if names := [name for name, (_, is_multiframe) in zip(self.names, headers, strict=True) if is_multiframe]:
            logger.info(
                f"Only the first frame of {format_list(names, 3)} is read. Save each frame as a file to use them all."
            )
        return np.array([shape for shape, _ in headers])

    @property
    def shape(self) -> tuple[int, ...]:
        """(count, height, width, channels), or (count,) if the image shapes differ."""
        return (len(self), *(self.shapes[0].tolist() if (self.shapes == self.shapes[0]).all() else ()))

    def infer_labels(self) -> list[str] | None:
        """Return each image's subdirectory at the first level below the common parent directory."""
        directories = [PurePosixPath(name).parent.parts for name in self.names]
        depth = len(os.path.commonprefix(directories))  # noqa: RUF071 (compares tuples of parts)
        unlabeled_names = [name for name, parts in zip(self.names, directories, strict=True) if len(parts) == depth]
        if len(unlabeled_names) == len(self):
            return [unicodedata.normalize("NFC", directories[0][-1])] * len(self) if depth else None
        if unlabeled_names:
            raise FlowzooError(
                f"The subdirectories of {self.path} are labels, "
                f"but {format_list(unlabeled_names, 3)} are outside them. "
                "Move these files, or set data.labels=false."
            )
        labels = [unicodedata.normalize("NFC", parts[depth]) for parts in directories]
        if all(map(is_split_name, set(labels))):
            raise FlowzooError(
                f"The subdirectories of {self.path} ({format_list(sorted(set(labels)))}) are splits, not labels. "
                f"{'Extract it, then set' if self.archive else 'Set'} data.path to one and data.holdout to another."
            )
        return labels
