"""Reads a Stable Diffusion 3 or FLUX pipeline as a flow. The state holds pinned references, not weights."""

from dataclasses import asdict
from typing import Any

from flowzoo.codecs.latents import LatentCodec
from flowzoo.codecs.space import Space
from flowzoo.codecs.text import PipelineTextEncoder
from flowzoo.generators.base import SamplingConfig
from flowzoo.generators.velocity_field import VelocityField
from flowzoo.models.serialization import FORMAT_VERSION
from flowzoo.utils.errors import require_extra
from flowzoo.utils.pipeline_families import PipelineFamily
from flowzoo.utils.pretrained import pin_component

FLUX_LATENT_SIZE = 128  # The transformer's configuration has no sample_size.


def read_text_pipeline(family: PipelineFamily) -> dict[str, Any]:
    """Return the model state of a text-to-image pipeline."""
    require_extra("text", "A text-to-image pipeline", "transformers", "peft")
    (source, weights), vae, transformer = (
        pin_component(family.source, "transformer"),
        family.read_config("vae"),
        family.read_config("transformer"),
    )
    image_size = transformer.get("sample_size", FLUX_LATENT_SIZE) * 2 ** (len(vae["block_out_channels"]) - 1)
    space = Space(LatentCodec.fit(source, (3, image_size, image_size)), text=PipelineTextEncoder.fit(source, None))
    is_schnell = family.pipeline_class_name == "FluxPipeline" and not transformer.get("guidance_embeds")
    return {
        "format": FORMAT_VERSION,
        "network": {"name": "pipeline", "source": source, "weights": weights},
        "data": {
            "size": [image_size, image_size],
            "channels": 3,
            "labels": False,
            "vae": source,
            "text_encoder": source,
        },
        "generator": {"kind": VelocityField.kind},
        "space": space.get_state(),
        "sampling": asdict(SamplingConfig("euler", 4 if is_schnell else 28, family.guidance)),
        "knows_null": True,
        "weights": {},
    }
