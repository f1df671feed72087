"""Conversion between a model and its state: the JSON values and tensors in model directories and checkpoints."""

import copy
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch
from torch import nn

from flowzoo.codecs.space import Space
from flowzoo.generators.base import SamplingConfig, StoredModule
from flowzoo.models.metadata import ModelMetadata
from flowzoo.models.sampling.sampler import Sampler
from flowzoo.nets.layers import Layout
from flowzoo.utils.errors import DamagedModelError, FlowzooError, summarize_exception
from flowzoo.utils.registry import generator_types, networks

FORMAT_VERSION = 1
MODEL_KEYS = ("format", "generator", "space", "sampling", "knows_null", "weights")  # All other keys are metadata.


def build_network(name: str, options: dict[str, Any], space: Space, span: bool = False) -> nn.Module:
    """Build the registered network `name` for `space`. With `span`, it also takes a time span."""
    if space.text:
        space.text.validate_network(name)
    shape = space.codec.network_shape
    layout = Layout(shape, len(space.labels), space.vector_width, span, space.text.width if space.text else 0)
    net: nn.Module = networks.get(name)(layout, **options)
    return net


def require_format(version: object, source: object) -> None:
    """Raise unless `version`, read from `source`, is the supported format version."""
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise FlowzooError(f"{source} has format {version}, and this flowzoo reads {FORMAT_VERSION}. Upgrade flowzoo.")
    if version != FORMAT_VERSION:
        raise DamagedModelError(f"{source} was not written by flowzoo: its format is {version!r}.")


def parse_metadata(state: Mapping[str, Any]) -> ModelMetadata:
    """Return the metadata in a model state or config."""
    return ModelMetadata.from_dict({key: value for key, value in state.items() if key not in MODEL_KEYS})


def get_model_state(model: Sampler) -> dict[str, Any]:
    """Return the state of `model`, with a CPU copy of its weights."""
    weights = model.generator.state_dict()
    return {
        "format": FORMAT_VERSION,
        **model.metadata.to_dict(),
        "generator": {"kind": model.generator.kind, **model.generator.get_config()},
        "space": model.space.get_state(),
        "sampling": asdict(model.sampling),
        "knows_null": model.supports_null_condition,
        "weights": {name: value.detach().to("cpu", copy=True).contiguous() for name, value in weights.items()},
    }


def build_model(state: dict[str, Any], source: object, net: nn.Module | None = None) -> Sampler:
    """Rebuild a model on the CPU.

    Args:
        state: The result of `get_model_state`.
        source: The model's name in error messages.
        net: The network that receives the weights, instead of a registered one.
    """
    require_format(state.get("format"), source)
    metadata = parse_metadata(state)

    def build_stored_network(span: bool = False) -> nn.Module:
        if net is not None:
            return net
        if not metadata.network:
            raise FlowzooError(f"{source} has an unregistered network. Load it with flowzoo.load(path, net=...).")
        options = dict(metadata.network)
        return build_network(options.pop("name"), options, space, span)

    try:
        # The codec's tensors are copied, because their file may be memory-mapped and later replaced.
        space, config = Space.from_state(copy.deepcopy(state["space"])), dict(state["generator"])
        module_class: type[StoredModule] = generator_types.get(config.pop("kind"))
        with torch.random.fork_rng(devices=[]):  # Initialization must not advance the caller's RNG.
            module = module_class.from_config(config, space, build_stored_network)
        module.load_state_dict(state["weights"])
        sampling, knows_null = SamplingConfig(**state["sampling"]), state["knows_null"]
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise FlowzooError(
            f"{source} is damaged, or does not match its network: {summarize_exception(error)}"
        ) from error
    return Sampler(module.eval().requires_grad_(False), space, sampling, knows_null, metadata)
