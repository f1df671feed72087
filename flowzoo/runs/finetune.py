"""Initializes a run from its `init` model: the network, the weights and the sampling settings."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from flowzoo.config.schema import Train
from flowzoo.models.sampling.sampler import Sampler
from flowzoo.nets.lora import select_trainable_parameters
from flowzoo.nets.weights import hash_weights
from flowzoo.utils.errors import FlowzooError, format_list
from flowzoo.utils.files import hash_values
from flowzoo.utils.logs import logger

if TYPE_CHECKING:
    from flowzoo.data.base import ExampleData
    from flowzoo.methods.base import Method

BASE_LR = 3e-3
BASE_LR_PARAMETER_COUNT = 500_000  # Above this count, the default learning rate falls with its square root.
# For each label embedding, the bias of the layer whose output it is added to.
LABEL_EMBEDDING_BIASES = {
    "context.label_embedding.weight": "context.time_embedding.bias",
    "unet.class_embedding.weight": "unet.time_embedding.linear_2.bias",
}


def remap_label_embeddings(
    weights: Mapping[str, Tensor], old_labels: Sequence[str], new_labels: Sequence[str], net: nn.Module
) -> dict[str, Tensor]:
    """Return `weights` for `new_labels`. A known label keeps its embedding; a new one gets the null label's."""
    remapped, initial_weights = dict(weights), net.state_dict()
    for embedding, bias in LABEL_EMBEDDING_BIASES.items():
        if embedding in remapped and not new_labels:
            remapped[bias] = remapped[bias] + remapped.pop(embedding)[-1]
        elif embedding in remapped:
            indices = [old_labels.index(label) if label in old_labels else -1 for label in new_labels]
            remapped[embedding] = remapped[embedding][[*indices, -1]]
        elif embedding in initial_weights:
            remapped[embedding] = torch.zeros_like(initial_weights[embedding])
    return remapped


def load_network(model: Sampler, net: nn.Module, labels: Sequence[str]) -> list[str]:
    """Load the network weights of `model` into `net`, which has `labels`. Return the names that were not loaded."""
    weights = remap_label_embeddings(model.generator.net.state_dict(), model.labels, labels, net)
    shapes = {name: weight.shape for name, weight in net.state_dict().items()}
    compatible_weights = {name: weight for name, weight in weights.items() if shapes.get(name) == weight.shape}
    net.load_state_dict(compatible_weights, strict=False)
    return [name for name in {**weights, **shapes} if name not in compatible_weights]


@dataclass(frozen=True)
class Initializer:
    """Initializes a run from a model that stores all of its weights."""

    model: Sampler

    def adapt_data(self, datamodule: "ExampleData") -> None:
        """Make `datamodule` encode its examples as the model does."""
        datamodule.apply_space(self.model.space, "the init model", is_finetuning=True)
        datamodule.check_coverage("the init model")

    def get_network_config(self, train: Train) -> dict[str, Any]:
        """Return the name and the options of the network to train."""
        return dict(self.model.metadata.network)

    def initialize_network(self, net: nn.Module, labels: Sequence[str], train: Train) -> Train:
        """Load the weights and apply `train.layers` and `train.lora`. Return `train` with its default `lr`."""
        skipped_names = load_network(self.model, net, labels)
        if new_labels := [label for label in labels if label not in self.model.labels]:
            logger.info(f"New labels: {format_list(new_labels)}.")
        if removed_labels := [label for label in self.model.labels if label not in labels]:
            logger.info(f"Not loaded: the labels {format_list(removed_labels)}, which the data does not have.")
        if skipped_names:
            logger.info(f"Not loaded, because their shapes depend on the labels: {format_list(skipped_names)}.")
        untrained_names = {*skipped_names, *(LABEL_EMBEDDING_BIASES if new_labels else ())}
        always_trained = [name for name, _ in net.named_parameters() if name in untrained_names]
        select_trainable_parameters(net, train.layers, train.lora, always_trained)
        if "lr" in train.model_fields_set:
            return train
        trainable_count = sum(parameter.numel() for parameter in net.parameters() if parameter.requires_grad)
        lr = BASE_LR * min(math.sqrt(BASE_LR_PARAMETER_COUNT / trainable_count), 1)
        return train.model_copy(update={"lr": float(f"{lr:.2g}")})

    def hash_weights(self) -> str:
        """Return a hash that identifies the model's weights."""
        return hash_weights(self.model.generator.state_dict())

    def describe_architecture(self) -> dict[str, Any]:
        """Return the properties that the model and a run that starts from it must share."""
        generator = self.model.generator
        description = {"kind": generator.kind, **generator.get_architecture_config()}
        return description | {"network": self.model.metadata.network, "shape": self.model.space.shape}

    def initialize_method(self, method: "Method", name: str, load_net: bool) -> None:
        """Load the generator's state into `method`, and record `name` as the run's origin.

        Without `load_net`, the weights of the network are skipped, because `initialize_network` has loaded them.
        """
        actual = self.describe_architecture()
        for key, expected in build_initializer(method.sampler()).describe_architecture().items():
            if actual.get(key) != expected:
                raise FlowzooError(
                    f"The init model's {key} is {actual.get(key)}, but this recipe's is {expected}. "
                    "The recipe 'finetune' accepts any flow. For a one-step generator, fine-tune its teacher."
                )
        if load_net and self.model.labels != method.space.labels:
            raise FlowzooError(
                f"The init model's labels are {format_list(self.model.labels)}, "
                f"not the teacher's ({format_list(method.space.labels)})."
            )
        weights = self.model.generator.state_dict()
        weights = {key: weight for key, weight in weights.items() if load_net or not key.startswith("net.")}
        for generator in (method.generator, method.ema):
            generator.load_state_dict(weights, strict=load_net)
        method.metadata.init = {"model": self.model.metadata.source or name, "weights": self.hash_weights()}
        method.metadata.inherit_training_features(self.model.metadata)
        self.inherit_sampling(method)

    def inherit_sampling(self, method: "Method") -> None:
        """Give `method` the model's sampling settings, as far as they remain valid after training."""
        old_coupling, new_coupling = (source.generator.get_config().get("coupling") for source in (self.model, method))
        if old_coupling == "reflow" != new_coupling:
            logger.info(
                f"Training undoes the straight paths of a reflowed model, so sample.steps={method.sampling.steps}."
            )
        elif method.space.is_conditional and method.supports_null_condition:
            method.sampling = self.model.sampling
        else:
            method.sampling = replace(self.model.sampling, guidance=1.0)


class PipelineInitializer(Initializer):
    """Initializes a run from a pretrained pipeline, whose frozen weights are referenced and which takes any size."""

    def adapt_data(self, datamodule: "ExampleData") -> None:
        datamodule.require_compatible_space(self.model.space, "the init model")
        datamodule.check_coverage("the run")

    def get_network_config(self, train: Train) -> dict[str, Any]:
        network, adapters = self.model.metadata.network, {"lora": train.lora, "layers": train.layers}
        if not train.lora:
            raise FlowzooError("Stable Diffusion 3 and FLUX train only adapters. Use the recipe 'lora'.")
        if network.get("lora") and {key: network[key] for key in adapters} != adapters:
            raise FlowzooError(
                f"The init model has train.lora={network['lora']} and train.layers={network['layers']}. Keep both."
            )
        return network | adapters

    def initialize_network(self, net: nn.Module, labels: Sequence[str], train: Train) -> Train:
        net.load_state_dict(self.model.generator.net.state_dict(), strict=False)
        return train

    def hash_weights(self) -> str:
        network = self.model.metadata.network
        return hash_values(super().hash_weights(), network["weights"] or network["source"])[:16]

    def describe_architecture(self) -> dict[str, Any]:
        return {key: value for key, value in super().describe_architecture().items() if key not in ("network", "shape")}


def build_initializer(model: Sampler) -> Initializer:
    """Return the initializer for the init model `model`."""
    return PipelineInitializer(model) if model.generator.has_external_weights else Initializer(model)


def hash_model_weights(model: Sampler) -> str:
    """Hash the weights of `model`, including those that it only references."""
    return build_initializer(model).hash_weights()
