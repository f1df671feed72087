"""The two towers of a contrastive image–text model."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from flowzoo.nets.layers import Layout, Size, pool_text_tokens
from flowzoo.utils.errors import FlowzooError, format_suggestion, summarize_exception
from flowzoo.utils.registry import networks


@networks.register("towers")
class DualEncoderNet(nn.Module):
    """For `contrastive`: the timm model `image` at `size` pixels, and an MLP on the frozen text encoder's mean token.

    `size` defaults to the image size, and at least 32. Both towers output `width` values.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        layout: Layout,
        *,
        image: str = "resnet18.a1_in1k",
        pretrained: bool = True,
        size: Size | None = None,
        width: Size = 256,
    ):
        import timm

        super().__init__()
        if not layout.text:
            raise FlowzooError(f"The network 'towers' needs captions, got {layout}. Use the recipe 'contrastive'.")
        if ":" in image or not timm.is_model(image):
            raise FlowzooError(f"timm has no model named '{image}'. {format_suggestion(image, timm.list_models(), 0)}")
        self.size = size or max(*layout.get_image_shape("towers")[1:], 32)
        self.sizes = {"size": self.size, "pretrained": False}  # A stored model includes these weights.
        try:
            self.image_tower = timm.create_model(image, pretrained=pretrained, num_classes=width)
        except Exception as error:  # huggingface_hub raises unrelated exception types.
            raise FlowzooError(
                f"Cannot load the weights of '{image}': {summarize_exception(error)}\n"
                "network.pretrained=false needs no download."
            ) from error
        if hasattr(self.image_tower, "set_input_size"):
            self.image_tower.set_input_size(img_size=(self.size, self.size))
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(self.image_tower.pretrained_cfg[name]).view(-1, 1, 1))
        self.text_tower = nn.Sequential(nn.Linear(layout.text, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
        self.log_scale = nn.Parameter(torch.tensor(math.log(1 / 0.07)))
        # Batch normalization statistics stay frozen, so that an embedding does not depend on its batch or rank.
        self.norms = [layer for layer in self.modules() if isinstance(layer, nn.modules.batchnorm._BatchNorm)]

    def embed_images(self, x: Tensor) -> Tensor:
        """Map (batch, channels, height, width) in [-1, 1], of any size, to unit vectors."""
        for layer in self.norms:
            layer.training = False
        x = functional.interpolate(x, (self.size, self.size), mode="bilinear", antialias=max(x.shape[2:]) > self.size)
        x = (((x + 1) / 2 - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        return functional.normalize(self.image_tower(x).float(), dim=1)

    def embed_texts(self, text: Tensor) -> Tensor:
        """Map prompt embeddings, (batch, tokens, width), to unit vectors."""
        return functional.normalize(self.text_tower(pool_text_tokens(text)).float(), dim=1)

    @property
    def scale(self) -> Tensor:
        """The inverse temperature."""
        return self.log_scale.exp().clamp_max(100)
