"""Training part of a network: selected layers, or LoRA (arXiv 2106.09685) through peft."""

import copy
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import TypeVar

from torch import nn

from flowzoo.nets.linear import OneDNNLinear
from flowzoo.utils.errors import FlowzooError, format_list, require_extra

Module = TypeVar("Module", bound=nn.Module)


def match_names(names: Sequence[str], patterns: Sequence[str], description: str) -> list[str]:
    """Return the `names` that match one of `patterns`, or whose parent layer does."""
    matched: set[str] = set()
    for pattern in patterns:
        if not (matches := {name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}):
            layers = dict.fromkeys(".".join(name.split(".")[:3]) for name in names)
            raise FlowzooError(
                f"train.layers: '{pattern}' matches none of the network's {description}: {format_list(layers, 40)}."
            )
        matched |= matches
    return [name for name in names if name in matched]


def select_trainable_parameters(
    net: nn.Module, layers: Sequence[str] | None, rank: int | None, always_trainable: Sequence[str] = ()
) -> None:
    """Freeze all parameters except `always_trainable` and either `layers` or, with `rank`, LoRA adapters on them."""
    parameters = dict(net.named_parameters())
    if rank:
        add_lora(net, layers or ["*"], rank)
    elif layers:
        trainable = set(match_names(list(parameters), layers, "weights"))
        for name, parameter in parameters.items():
            parameter.requires_grad_(name in trainable)
    for name in always_trainable:
        parameters[name].requires_grad_(True)


def add_lora(net: nn.Module, layers: Sequence[str], rank: int) -> None:
    """Add adapters of `rank` to the linear layers and convolutions that match `layers`."""
    require_extra("lora", "LoRA", "peft")
    from peft import LoraConfig, inject_adapter_in_model

    supported_layers = [
        name
        for name, m in net.named_modules()
        if type(m) in (nn.Linear, OneDNNLinear, nn.Conv2d) and getattr(m, "groups", 1) == 1
    ]
    # peft matches a list by suffix, so the exact names are passed as a regular expression.
    targets = "|".join(
        name.replace(".", r"\.") for name in match_names(supported_layers, layers, "linear layers and convolutions")
    )
    inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=rank, target_modules=targets), net)


def has_lora(module: nn.Module) -> bool:
    """Return whether `module` has adapters to merge. Adapters on a referenced base model are stored unmerged."""
    return not is_reference(module) and any(hasattr(layer, "lora_A") for layer in module.modules())


def is_reference(module: nn.Module) -> bool:
    """Return whether `module` refers to frozen pretrained weights instead of storing them."""
    return any(getattr(layer, "is_reference", False) for layer in module.modules())


def copy_stored_weights(module: Module) -> Module:
    """Deep-copy `module`, sharing the frozen parameters that are not in its state dict."""
    stored = module.state_dict()
    return copy.deepcopy(module, {id(p): p for name, p in module.named_parameters() if name not in stored})


def merge_lora(module: Module) -> Module:
    """Return a copy of `module` with its adapters merged into the weights. The copy does not need peft."""
    module = copy.deepcopy(module)
    for name, layer in list(module.named_modules()):
        if hasattr(layer, "lora_A"):
            layer.merge()
            module.set_submodule(name, layer.get_submodule("base_layer"))
    return module
