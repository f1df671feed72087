"""diffusers' U-Net, for reproductions."""

import math
from typing import Annotated, Any

from annotated_types import MinLen
from torch import Tensor, nn

from flowzoo.nets.layers import Dropout, Layout, Size, init_to_zero, pad_to_multiple
from flowzoo.utils.errors import FlowzooError
from flowzoo.utils.registry import networks


def init_outputs_to_zero(unet: Any) -> None:
    """Zero each residual branch and the output of a `UNet2DModel`. The published networks do; diffusers does not."""
    for name, layer in unet.named_modules():
        if name.endswith(("conv2", "to_out.0", "conv_out")):
            init_to_zero(layer)


@networks.register("unet")
class UNet(nn.Module):
    """`UNet2DModel` with one entry of `widths` per level, and attention in the middle and at the levels listed.

    `widths` defaults to enough levels to downsample the image to about 8 pixels.
    """

    def __init__(
        self,
        layout: Layout,
        *,
        widths: Annotated[list[Size], MinLen(1)] | None = None,
        depth: Size = 2,
        attention: tuple[int, ...] = (),
        head_width: Size = 64,
        dropout: Dropout = 0.0,
    ):
        from diffusers import UNet2DModel

        super().__init__()
        channels, *size = layout.get_image_shape("unet")
        if layout.vector or layout.span or layout.text:
            raise FlowzooError(
                f"The network 'unet' takes labels as its only condition, got {layout}. Use network.name=conv."
            )
        levels = len(widths) if widths else 1 + max(0, math.ceil(math.log2(max(size) / 8)))
        widths = widths or [64 * min(level + 1, 4) for level in range(levels)]
        if not set(attention) <= set(range(levels)):
            raise FlowzooError(f"network.attention={list(attention)} must list levels from 0 to {levels - 1}.")
        kinds = ["Attn" if level in attention else "" for level in range(levels)]
        self.sizes = {"widths": widths}
        self.multiple = 2 ** (levels - 1)
        self.unet = UNet2DModel(
            sample_size=tuple(size),
            in_channels=channels,
            out_channels=channels,
            block_out_channels=tuple(widths),
            down_block_types=tuple(f"{kind}DownBlock2D" for kind in kinds),
            up_block_types=tuple(f"{kind}UpBlock2D" for kind in reversed(kinds)),
            layers_per_block=depth,
            attention_head_dim=math.gcd(head_width, *widths),
            norm_num_groups=math.gcd(32, *widths),
            dropout=dropout,
            num_class_embeds=layout.classes + 1 if layout.classes else None,
        )
        init_outputs_to_zero(self.unet)

    def forward(self, x: Tensor, t: Tensor, label: Tensor | None = None) -> Tensor:
        output = self.unet(pad_to_multiple(x, self.multiple), t, class_labels=label).sample
        return output[..., : x.shape[-2], : x.shape[-1]]
