"""The supported text-to-image pipelines: Stable Diffusion 3 and FLUX."""

from dataclasses import dataclass, field, replace
from typing import Any

from flowzoo.utils.pretrained import PIPELINE_INDEX, fetch_config_directory, locate_component, read_json


@dataclass(frozen=True)
class PipelineFamily:
    """A type of text-to-image pipeline. Class names come from `FAMILIES`, never from a repository's files."""

    pipeline_class_name: str
    transformer_class_name: str
    encoder_class_names: dict[str, str] = field(hash=False)  # Keyed by the suffix of the encoder's directory.
    max_token_count: int  # The sequence length of the T5 encoder.
    guidance: float
    source: str = ""
    index: dict[str, Any] = field(default_factory=dict, hash=False)

    @property
    def t5_tokenizer_name(self) -> str:
        return f"tokenizer{list(self.encoder_class_names)[-1]}"

    def has_component(self, component: str) -> bool:
        """Return whether model_index.json lists a class for `component`."""
        return bool((self.index.get(component) or [None])[0])

    def read_config(self, component: str) -> dict[str, Any]:
        """Return the JSON configuration of `component`."""
        name = "scheduler_config.json" if component == "scheduler" else "config.json"
        return read_json(locate_component(self.source, component)[1] / name, self.source)


CLIP, T5 = "CLIPTextModelWithProjection", "T5EncoderModel"
FAMILIES = (
    PipelineFamily("StableDiffusion3Pipeline", "SD3Transformer2DModel", {"": CLIP, "_2": CLIP, "_3": T5}, 256, 7.0),
    PipelineFamily("FluxPipeline", "FluxTransformer2DModel", {"": "CLIPTextModel", "_2": T5}, 512, 1.0),
)


def find_pipeline_family(name: str) -> PipelineFamily | None:
    """Return the family of the pipeline `name`, or None if it is not a supported text-to-image pipeline."""
    path = fetch_config_directory(name) / PIPELINE_INDEX
    index = read_json(path, name) if path.is_file() else {}
    for family in FAMILIES:
        if family.pipeline_class_name == index.get("_class_name"):
            return replace(family, source=name, index=index)
    return None
