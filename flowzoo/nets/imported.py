"""Adapts a pretrained `UNet2DModel` to the inputs of a flow."""

from typing import Any

from torch import Tensor, nn

from flowzoo.nets.layers import Layout, pad_to_multiple
from flowzoo.nets.unet import init_outputs_to_zero
from flowzoo.utils.errors import FlowzooError
from flowzoo.utils.registry import networks


def compute_level_times(schedule: dict[str, Any]) -> Tensor:
    """Return the t at which the straight path has each noise level's SNR. Level 0 has the least noise."""
    from diffusers import DDPMScheduler

    alpha_cumprod = DDPMScheduler(**schedule).alphas_cumprod.double()
    times: Tensor = alpha_cumprod.sqrt() / (alpha_cumprod.sqrt() + (1 - alpha_cumprod).sqrt())
    return times.float()


@networks.register("imported")
class ImportedUNet(nn.Module):
    """An imported `UNet2DModel(**config)`, whose timestep input covers `times` as t goes from 0 to 1.

    With `schedule`, the arguments of a `DDPMScheduler`, it receives the diffusion timestep and input scale instead.
    """

    level_times: Tensor | None

    def __init__(
        self,
        layout: Layout,
        *,
        config: dict[str, Any] | None = None,
        schedule: dict[str, Any] | None = None,
        times: tuple[float, float] = (0, 1),
    ):
        from diffusers import UNet2DModel

        super().__init__()
        channels, *size = layout.get_image_shape("imported")
        if config is None:
            raise FlowzooError("network.name=imported requires a pretrained model. Set init=MODEL.")
        if layout.vector or layout.span or layout.text:
            raise FlowzooError(f"An imported network takes labels as its only condition, got {layout}.")
        shape = {"sample_size": tuple(size), "in_channels": channels, "out_channels": channels}
        self.unet = UNet2DModel(**config | shape, num_class_embeds=layout.classes + 1 if layout.classes else None)
        init_outputs_to_zero(self.unet)  # for `method.fake_init=random`, which loads no weights
        if layout.classes:  # Zero embeddings leave the pretrained output unchanged.
            nn.init.zeros_(self.unet.class_embedding.weight)
        self.multiple = 2 ** (len(self.unet.down_blocks) - 1)
        self.schedule, self.times = schedule, tuple(times)
        self.register_buffer(
            "level_times", None if schedule is None else compute_level_times(schedule), persistent=False
        )

    def forward(self, x: Tensor, t: Tensor, label: Tensor | None = None) -> Tensor:
        if self.level_times is None:
            time = self.times[0] + (self.times[1] - self.times[0]) * t
        else:
            # Linear interpolation written as a sum over levels, because ONNX export does not support searchsorted.
            cleaner, noisier = self.level_times[:-1], self.level_times[1:]
            time = ((cleaner - t[:, None]) / (cleaner - noisier).clamp_min(1e-12)).clamp(0, 1).sum(1)
            x = x * (t.square() + (1 - t).square()).rsqrt()[:, None, None, None]
        output = self.unet(pad_to_multiple(x, self.multiple), time, class_labels=label).sample
        return output[..., : x.shape[-2], : x.shape[-1]]
