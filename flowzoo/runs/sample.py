"""Streams a model's samples to a file or a directory, for `flowzoo sample`."""

from collections.abc import Sequence
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from flowzoo.modalities.lookup import get_modality
from flowzoo.modalities.writer import get_format_suffix
from flowzoo.models.sampling.sampler import Sampler
from flowzoo.models.sampling.samples import track_progress
from flowzoo.runs.output_paths import get_data_paths, get_model_inputs, list_protected_paths, require_outside_images
from flowzoo.utils.errors import FlowzooError
from flowzoo.utils.memory import SAMPLING_REMEDY, translate_memory_errors
from flowzoo.utils.outputs import guard_output_file


def read_condition(path: Path) -> np.ndarray:
    """Return the array in the .npy file `path`, without unpickling."""
    try:
        with path.open("rb") as file:
            return np.lib.format.read_array(file)
    except ValueError as error:
        raise FlowzooError(f"{path} is not an .npy file of numbers. Write one with numpy.save.") from error


def parse_where(pairs: list[str], column_names: list[str]) -> dict[str, str]:
    """Parse `COLUMN=VALUE` pairs. Either side may contain an equals sign, as in income=<=50K."""
    where: dict[str, str] = {}
    for pair in pairs:
        if "=" not in pair:
            raise FlowzooError(f"`where` must be COLUMN=VALUE, got '{pair}'.")
        name = max(
            (name for name in column_names if pair.startswith(f"{name}=")), key=len, default=pair.partition("=")[0]
        )
        if where.setdefault(name, value := pair[len(name) + 1 :]) != value:
            raise FlowzooError(f"`where` has two values for '{name}': '{where[name]}' and '{value}'.")
    return where


@translate_memory_errors("sampling", SAMPLING_REMEDY)
def sample_to_path(
    out: Path,
    model: Sampler,
    n: int,
    *,
    seed: int,
    label: str | None,
    condition: Path | None,
    where: list[str],
    inputs: Sequence[object] = (),
    overwrite: bool = False,
    **options: Any,
) -> None:
    """Write `n` samples to `out`, which must not replace `inputs`. `options` are passed to `stream_samples`."""
    out, condition = out.expanduser(), condition.expanduser() if condition else None
    writer = get_modality(model.space).get_writer_class()(model.space)
    if writer.writes_images(out):
        require_outside_images(out, get_data_paths(model))
    protected = list_protected_paths(out, [*inputs, *get_model_inputs(model), condition, options.get("scorer")])
    with guard_output_file(out, "samples", protected, overwrite=overwrite) if get_format_suffix(out) else nullcontext():
        filters = parse_where(where, model.space.codec.column_names)
        stream = model.stream_samples(
            n, seed, label, read_condition(condition) if condition else None, filters, **options
        )
        with closing(track_progress(stream, n)) as batches:
            writer.write_samples(out, batches, n)
