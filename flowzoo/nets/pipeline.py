"""The transformer of a Stable Diffusion 3 or FLUX pipeline as a flow's network. Only its adapters are stored."""

import copy
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from flowzoo.nets.layers import Layout, Size
from flowzoo.nets.lora import add_lora
from flowzoo.nets.target_device import get_frozen_dtype
from flowzoo.utils.errors import FlowzooError
from flowzoo.utils.pipeline_families import PipelineFamily, find_pipeline_family
from flowzoo.utils.pretrained import load_component
from flowzoo.utils.registry import networks

ATTENTION_LAYERS = ("*.attn.to_*", "*.attn.add_*")
FLUX_GUIDANCE = 3.5  # FluxPipeline's default `guidance_scale` for guidance-distilled models


@lru_cache(maxsize=1)
def load_frozen_transformer(family: PipelineFamily, weights: str, dtype: torch.dtype) -> Any:
    """Load the pipeline's transformer, and verify it against the hash `weights`."""
    import diffusers

    return load_component(
        getattr(diffusers, family.transformer_class_name), family.source, "transformer", weights, torch_dtype=dtype
    )


@networks.register("pipeline")
class PipelineNet(nn.Module):
    """The frozen transformer of an imported text-to-image pipeline, with adapters of rank `lora`.

    Adapters are added to the attention projections, unless `layers` names other layers.
    """

    is_reference = True  # The frozen weights are neither stored nor merged.

    def __init__(
        self,
        layout: Layout,
        *,
        source: str = "",
        weights: str = "",
        lora: Size | None = None,
        layers: list[str] | None = None,
    ):
        super().__init__()
        if not (source and (family := find_pipeline_family(source))):
            raise FlowzooError("network.name=pipeline requires a Stable Diffusion 3 or FLUX model. Set init=MODEL.")
        _, *size = layout.get_image_shape("pipeline")
        if any(side % 2 for side in size):
            raise FlowzooError(
                f"The latent size {size} is not divisible into 2×2 patches. Make data.size a multiple of 16."
            )
        base = load_frozen_transformer(family, weights, get_frozen_dtype())
        self.transformer = copy.deepcopy(base, {id(parameter): parameter for parameter in base.parameters()}).train()
        self.is_flux, self.scheduler = family.pipeline_class_name == "FluxPipeline", family.read_config("scheduler")
        self.token_count = size[0] * size[1] // 4
        if lora:
            add_lora(self.transformer, layers or ATTENTION_LAYERS, lora)
            self.transformer.enable_gradient_checkpointing()
            for name, parameter in self.transformer.named_parameters():
                parameter.data = parameter.data.float() if "lora_" in name else parameter.data
        self.register_state_dict_post_hook(remove_frozen_weights)
        self.register_load_state_dict_post_hook(ignore_missing_frozen_weights)

    def forward(self, x: Tensor, t: Tensor, text: Tensor) -> Tensor:
        """Return the velocity in t. diffusers uses σ = 1 − t, so its output is negated."""
        config, dtype = self.transformer.config, self.transformer.proj_out.weight.dtype
        x, text = x.to(dtype), text.to(dtype)
        inputs = {
            "encoder_hidden_states": text[:, :-1],
            "pooled_projections": text[:, -1, : config.pooled_projection_dim],
        }
        if not self.is_flux:
            return -self.transformer(
                x, timestep=self.scheduler.get("num_train_timesteps", 1000) * (1 - t), **inputs
            ).sample
        patches = functional.pixel_unshuffle(x, 2)
        rows, columns = (torch.arange(side, device=x.device) for side in patches.shape[2:])
        velocity = self.transformer(
            patches.flatten(2).mT,
            timestep=1 - t,
            guidance=torch.full_like(t, FLUX_GUIDANCE) if config.guidance_embeds else None,
            img_ids=functional.pad(torch.cartesian_prod(rows, columns), (1, 0)).float(),
            txt_ids=t.new_zeros(text.shape[1] - 1, 3),
            **inputs,
        ).sample
        return -functional.pixel_shuffle(velocity.mT.unflatten(2, patches.shape[2:]), 2)

    def build_time_grid(self, steps: int) -> list[float]:
        """Return the stock pipeline's times for `steps` steps. Their shift toward noise grows with the image size."""
        from diffusers import FlowMatchEulerDiscreteScheduler
        from diffusers.pipelines.flux.pipeline_flux import calculate_shift

        scheduler = FlowMatchEulerDiscreteScheduler.from_config(self.scheduler)
        bounds = (
            scheduler.config[key] for key in ("base_image_seq_len", "max_image_seq_len", "base_shift", "max_shift")
        )
        sigmas = np.linspace(1, 1 / steps, steps) if self.is_flux else None
        scheduler.set_timesteps(steps, sigmas=sigmas, mu=calculate_shift(self.token_count, *bounds))
        return list((1 - scheduler.sigmas.double()).tolist())


def remove_frozen_weights(_: nn.Module, state: dict[str, Tensor], prefix: str, __: Any) -> None:
    """Remove all weights except the adapters from a state dict."""
    for name in [name for name in state if name.startswith(prefix) and "lora_" not in name]:
        del state[name]


def ignore_missing_frozen_weights(_: nn.Module, keys: Any) -> None:
    """Allow a state dict to omit the frozen weights."""
    keys.missing_keys[:] = [name for name in keys.missing_keys if "lora_" in name or "transformer." not in name]
