"""The input of `flowzoo eval`: its sources and options."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from flowzoo.models.sampling.sampler import Sampler
from flowzoo.training.distributed.context import DistributedContext
from flowzoo.utils.errors import FlowzooError
from flowzoo.zoo.resolve import load


@dataclass(frozen=True)
class EvaluationOptions:
    """The keyword arguments of `evaluate`, which documents them."""

    data: Any = None
    holdout: Any = None
    target: str | None = None
    paper: bool = False
    n: int | None = None
    features: str | nn.Module | None = None
    weights: str | Path | None = None
    k: int = 3
    seed: int = 0
    steps: int | Sequence[int] | None = None
    solver: str | None = None
    guidance: float | None = None
    all_checkpoints: bool = False
    devices: int = 1
    report: str | Path | None = None
    scorer: str | Path | None = None
    overwrite: bool = False


@dataclass(frozen=True)
class SampleSource:
    """A sample set that has not been read.

    Attributes:
        name: Its name in results and messages.
        location: A path, or a DataFrame, which is not written to disk.
        dataset_name: The `dataset_name` of the modality that matches `location`.
    """

    name: str
    location: Any
    dataset_name: str

    def require_format(self, *dataset_names: str, hint: str = "") -> None:
        """Raise unless the source has one of the formats `dataset_names`, the first of which the error names."""
        if self.dataset_name in dataset_names:
            return
        if isinstance(self.location, Path) and not self.location.exists():
            raise FlowzooError(f"{self.name} does not exist.")
        message = f"{self.name} is read as '{self.dataset_name}', which cannot be compared with '{dataset_names[0]}'."
        raise FlowzooError(f"{message} {hint}".strip())


@dataclass(frozen=True)
class ModelSource:
    """A model whose weights are loaded only while it is evaluated, so that many checkpoints fit in memory.

    Attributes:
        location: A loaded model, or the path or name of a stored one.
        model: The model, for its metadata. The weights of a stored one are on the meta device.
        sampling_overrides: The keyword arguments of each sampling config to evaluate.
    """

    location: Sampler | Path
    model: Sampler
    sampling_overrides: Sequence[Mapping[str, Any]] = ({},)

    def load_variants(self, device: torch.device) -> Iterator[Sampler]:
        """Yield the model with each sampling config."""
        model = load_model(self.location, device)
        return (model.with_sampling_config(**overrides) for overrides in self.sampling_overrides)


@dataclass(frozen=True)
class EvaluationRequest:
    """One call of `evaluate`.

    Attributes:
        options: Its keyword arguments.
        source_names: The names of all sources, in the order of the output.
        start_devices: Starts `options.devices` processes, and returns this one's device and rank.
        models: The sources that are models, by name.
        sample_sets: The other sources by name, as `Evaluator.read_samples` returns them.
    """

    options: EvaluationOptions
    source_names: Sequence[str]
    start_devices: Callable[[], tuple[torch.device, DistributedContext]]
    models: Mapping[str, ModelSource] = field(default_factory=dict)
    sample_sets: Mapping[str, Any] = field(default_factory=dict)

    @property
    def reference_model(self) -> Sampler | None:
        """The model that determines how the reference is read. A text-conditional one needs its captions."""
        models = [source.model for source in self.models.values()]
        return min(models, key=lambda model: not model.space.text, default=None)


def load_model(location: Sampler | Path, device: torch.device) -> Sampler:
    """Load a stored model onto `device`. A loaded model is returned unchanged."""
    return load(location, device=device) if isinstance(location, Path) else location


def load_without_weights(location: Sampler | Path) -> Sampler:
    """Return a model for its metadata. The weights of a stored model are moved to the meta device."""
    model = load_model(location, torch.device("cpu"))
    if isinstance(location, Path):
        model.generator.to("meta")
    return model
