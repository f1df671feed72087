"""Streaming output in NumPy's `.npy` format."""

from collections.abc import Iterable
from typing import IO

import numpy as np


def write_npy(file: IO[bytes], chunks: Iterable[np.ndarray], row_count: int) -> None:
    """Write `chunks`, which total `row_count` rows, as one array without concatenating them in memory."""
    for index, chunk in enumerate(chunks):
        if index == 0:
            header = {"descr": chunk.dtype.str, "fortran_order": False, "shape": (row_count, *chunk.shape[1:])}
            np.lib.format.write_array_header_1_0(file, header)
        file.write(chunk.tobytes())
