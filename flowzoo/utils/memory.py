"""Messages for out-of-memory errors, and a limit on the size of a network."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from flowzoo.utils.errors import FlowzooError

TRAINING_REMEDY = (
    "Set train.micro_batch below train.batch_size, which accumulates gradients over micro-batches, "
    "or reduce data.size or network.width."
)
SAMPLING_REMEDY = "Reduce `batch_size`. Sampler.sample keeps all samples in memory, so its sample count also matters."
EVALUATION_REMEDY = "Reduce `n` (eval.n in a recipe), or choose smaller `features` (eval.features)."
DATA_REMEDY = "Use fewer examples or a smaller data.size, or choose smaller `features`."
# Only CUDA's caching allocator has an exception type. The CPU and MPS allocators and CUDA's libraries do not.
ALLOCATION_FAILURE = re.compile(
    "out of memory|can't allocate memory|not enough memory|Cannot allocate memory|bad_alloc|_ALLOC_FAILED"
    "|Invalid buffer size|Storage size calculation overflowed|array is too big"
)
TRAINING_COPIES = 4  # Per parameter: the value, gradient, momentum and EMA.


class OutOfMemoryError(FlowzooError, MemoryError):
    """An allocation failed, or would fail. The message names the setting to change."""


def is_allocation_failure(error: BaseException) -> bool:
    """Return whether `error` reports a failed allocation on any device."""
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    is_library_error = isinstance(error, RuntimeError | ValueError)
    return isinstance(error, MemoryError) or (is_library_error and bool(ALLOCATION_FAILURE.search(str(error))))


@contextmanager
def translate_memory_errors(activity: str, remedy: str) -> Iterator[None]:
    """Raise OutOfMemoryError for a failed allocation on any device. Also a decorator; the innermost applies."""
    try:
        yield
    except Exception as error:
        if isinstance(error, FlowzooError) or not is_allocation_failure(error):
            raise
        device = " on the GPU" if re.search("CUDA|CUBLAS|CUDNN|MPS|HIP|Invalid buffer", str(error)) else ""
        raise OutOfMemoryError(f"Out of memory{device} while {activity}. {remedy}") from error


def get_host_memory() -> float:
    """Return the bytes of physical memory, or the container's limit if that is lower."""
    limits = [float("inf")]
    with suppress(AttributeError, ValueError):  # Windows has no sysconf, and does not overcommit.
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    with suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)


@contextmanager
def limit_network_size(settings: str, copy_count: int = TRAINING_COPIES) -> Iterator[None]:
    """Stop the construction of a network once `copy_count` copies of its parameters exceed the host's memory.

    Linux overcommits, so without this the process is killed with no error. `settings` names the keys to reduce.
    """
    from torch.nn.modules.module import register_module_parameter_registration_hook

    memory, byte_count, remedy = get_host_memory(), 0, f"Reduce {settings}."

    def count_parameter(_module: Any, _name: str, parameter: Any) -> None:
        nonlocal byte_count
        with suppress(ValueError):  # A lazy module's parameter has no size yet.
            byte_count += parameter.nbytes if parameter.is_cpu else 0
        if byte_count * copy_count > memory:
            raise OutOfMemoryError(
                f"The network is too large: it needs at least {byte_count * copy_count / 1e9:,.1f} GB of memory, "
                f"and this machine has {memory / 1e9:,.1f} GB. {remedy}"
            )

    with (
        translate_memory_errors("building the network", remedy),
        register_module_parameter_registration_hook(count_parameter),
    ):
        yield


@cache
def raise_malloc_thresholds() -> None:
    """Make glibc keep up to 62 MiB of freed memory, so that a loop's temporary tensors cause no page faults.

    It sets its mmap and trim thresholds from the largest freed block of at most 32 MiB (see mallopt(3)).
    """
    bytes(31 * 2**20)
