"""The default size of an image dataset."""

import numpy as np

MAX_DEFAULT_SIDE = 64
ASPECT_TOLERANCE = 1.05  # Aspect ratios within this factor count as equal.


def choose_square_size(sizes: np.ndarray, max_side: int = MAX_DEFAULT_SIDE) -> tuple[int, int]:
    """Return a square whose side is the median shorter side of `sizes`, up to `max_side`."""
    side = min(int(np.median(sizes.min(1))), max_side)
    return side, side


def choose_default_size(sizes: np.ndarray, max_side: int = MAX_DEFAULT_SIDE) -> tuple[int, ...]:
    """Choose (height, width) for images of these `sizes`: the majority aspect ratio, or else a square."""
    log_ratios = np.log(sizes[:, 0] / sizes[:, 1])
    is_typical = abs(log_ratios - np.sort(log_ratios)[len(sizes) // 2]) <= np.log(ASPECT_TOLERANCE)
    if is_typical.mean() <= 0.5:
        return choose_square_size(sizes, max_side)
    typical_sizes = sizes[is_typical]
    size = typical_sizes[np.lexsort((typical_sizes[:, 0], typical_sizes.prod(1)))[len(typical_sizes) // 2]].tolist()
    return tuple(max(round(side * min(max_side / max(size), 1)), 1) for side in size)
