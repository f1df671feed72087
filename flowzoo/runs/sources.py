"""Classifies the sources of `flowzoo eval` as models or sample sets."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from flowzoo.evaluation.request import SampleSource
from flowzoo.evaluation.statistics import contains_examples, read_statistics
from flowzoo.modalities.in_memory import find_sample_modality, locate_samples
from flowzoo.models.run_layout import is_run_directory, list_step_checkpoints
from flowzoo.models.sampling.sampler import Sampler
from flowzoo.utils.errors import FlowzooError
from flowzoo.zoo.catalog import is_model_name
from flowzoo.zoo.lookup import find_model, require_model

Source = Sampler | Path | SampleSource  # A Path is the location or name of a model that has not been loaded.


def resolve_sources(sources: Sequence[Any], all_checkpoints: bool) -> dict[str, Source]:
    """Return the sources by name. With `all_checkpoints`, each run directory expands to its numbered checkpoints."""
    resolved: dict[str, Source] = {}
    for position, source in enumerate(sources, start=1):
        path = Path(source).expanduser() if isinstance(source, str | Path) else None
        name = str(source) if path else f"source {position}"
        if all_checkpoints:
            if not (path and (checkpoints := list_step_checkpoints(path))):
                raise FlowzooError(
                    f"`all_checkpoints` requires run directories, and {name} has no checkpoints/step-N.ckpt."
                )
            resolved |= {str(checkpoint): checkpoint for checkpoint in checkpoints}
        elif isinstance(source, Sampler):
            resolved[name] = source
        elif path and is_model_name(name):
            resolved[name] = path  # Loading by name also provides the attribution, data and revision.
        elif path and (find_model(path) or is_run_directory(path)):
            resolved[name] = require_model(path)
        elif path and not contains_examples(path) and read_statistics(path):
            raise FlowzooError(f"{name} contains statistics, which can only be the reference. Pass it as `data`.")
        else:
            location = locate_samples(source)
            resolved[name] = SampleSource(name, location, find_sample_modality(location).dataset_name)
    return resolved
