"""The frozen, differentiable maps φ in which feature objectives compare generated with real examples."""

import math
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from flowzoo.codecs.space import Space
from flowzoo.generators.base import Condition
from flowzoo.generators.velocity_field import VelocityField
from flowzoo.methods.distillation.activations import read_activations, select_layers
from flowzoo.utils.errors import FlowzooError

DEFAULT_IMAGE_FEATURES, MIN_IMAGE_SIZE = "resnet18.a1_in1k@48", 16
DEPTHS = (0.25, 0.5, 0.75)  # of the layers that are read, as fractions of a network
TEACHER_TIME = 0.9
MAX_RAW_VALUE_COUNT = 4096


class FeatureMap(nn.Module):
    """Maps encoded examples to float32 features of shape (batch_size, `feature_count`).

    Attributes:
        feature_count: The number of features.
        pretrained_networks: The name and the weights hash of each network that could also score a model.
    """

    def __init__(self, feature_count: int, pretrained_networks: dict[str, str] | None = None) -> None:
        super().__init__()
        self.feature_count, self.pretrained_networks = feature_count, pretrained_networks or {}


class RawFeatures(FeatureMap):
    """The encoded values themselves."""

    def forward(self, x: Tensor, condition: Condition) -> Tensor:
        return x.reshape(len(x), -1).float()


class TeacherFeatures(FeatureMap):
    """The spatial means of the teacher's activations at three depths, near the end of its path."""

    def __init__(self, field: VelocityField, space: Space) -> None:
        widths = select_layers(field.net, space, DEPTHS)
        super().__init__(sum(widths.values()))
        self.field, self.layer_names = field, list(widths)

    def forward(self, x: Tensor, condition: Condition) -> Tensor:
        t = self.field.map_to_interval(x.new_full(x.shape[:1], TEACHER_TIME))
        x, _ = self.field.path.interpolate(torch.zeros_like(x), x, t)
        activations = read_activations(self.field.net, self.layer_names, x, t, **condition)
        return torch.cat([tokens.mean(1, dtype=torch.float32) for tokens in activations], dim=1)


class TimmFeatures(FeatureMap):
    """The spatial means of a timm model's stages at three depths. In a ResNet, these are its first three stages."""

    mean: Tensor
    std: Tensor

    def __init__(self, spec: str, weights_path: Path | None) -> None:
        from flowzoo.nets.timm_models import build_timm_model  # This imports timm.

        with torch.random.fork_rng(devices=[]):  # Weight initialization advances the global RNG.
            model = build_timm_model(spec, weights_path, "Set method.feature_weights=FILE, or method.features=teacher.")
        if not hasattr(model.network, "forward_intermediates"):
            raise FlowzooError(f"`features` must be a timm model that has `forward_intermediates`, got {spec!r}.")
        super().__init__(0, {model.name: model.weights_hash})
        self.network, self.input_size = model.network.requires_grad_(False), model.input_size
        for key in ("mean", "std"):
            self.register_buffer(key, torch.tensor(self.network.pretrained_cfg[key]).view(-1, 1, 1))
        image = torch.zeros(1, 3, self.input_size, self.input_size)
        stages = self.network.forward_intermediates(image, intermediates_only=True)
        self.indices = sorted({round(depth * (len(stages) - 1)) for depth in DEPTHS})
        self.feature_count = sum(stages[index].shape[1] for index in self.indices)

    def forward(self, x: Tensor, condition: Condition) -> Tensor:
        antialias = max(x.shape[2:]) > self.input_size
        images = functional.interpolate(x, (self.input_size,) * 2, mode="bilinear", antialias=antialias)
        images = (((images + 1) / 2 - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        stages = self.network.forward_intermediates(
            images, indices=self.indices, stop_early=True, intermediates_only=True
        )
        return torch.cat([stage.mean((2, 3), dtype=torch.float32) for stage in stages], dim=1)


def build_feature_map(
    name: str | None, weights: str | None, field: VelocityField, space: Space, generates_pixels: bool
) -> FeatureMap:
    """Return the map `name`: by default a ResNet-18 for images of 16 pixels or more, and else the teacher `field`."""
    suits_timm = generates_pixels and space.shape[0] in (1, 3)
    name = name or (DEFAULT_IMAGE_FEATURES if suits_timm and max(space.shape[1:]) >= MIN_IMAGE_SIZE else "teacher")
    if name not in ("teacher", "pixels"):
        if not suits_timm:
            raise FlowzooError(
                f"`features`={name!r} needs grayscale or RGB pixels, got the codec '{space.codec.kind}' with shape "
                f"{space.shape}. Use 'teacher' or 'pixels'."
            )
        return TimmFeatures(name, Path(weights).expanduser() if weights else None)
    if weights:
        raise FlowzooError(f"`feature_weights`={weights!r} needs a timm name as `features`, got {name!r}.")
    if name == "teacher":
        return TeacherFeatures(field, space)
    if (value_count := math.prod(space.shape)) > MAX_RAW_VALUE_COUNT:
        raise FlowzooError(
            f"`features`='pixels' supports examples of at most {MAX_RAW_VALUE_COUNT:,} values, got {value_count:,}."
        )
    return RawFeatures(value_count)
