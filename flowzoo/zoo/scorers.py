"""Loading of image–text scorers: a flowzoo contrastive model or a Hugging Face CLIP model."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from flowzoo.codecs.text import import_transformers, load_tokenizer
from flowzoo.generators.dual_encoder import DualEncoder
from flowzoo.models.sampling.sampler import Sampler
from flowzoo.models.sampling.scorer import ImageTextScorer
from flowzoo.models.serialization import build_model
from flowzoo.nets.target_device import set_target_device
from flowzoo.utils.errors import FlowzooError
from flowzoo.utils.pretrained import fetch_config_directory, load_component, locate_component, pin_component, read_json
from flowzoo.zoo.reading import read_state


class DualEncoderScorer(ImageTextScorer):
    """A scorer that wraps a flowzoo contrastive model."""

    def __init__(self, model: Sampler, name: str = "") -> None:
        if not (isinstance(model.generator, DualEncoder) and model.space.text):
            raise FlowzooError(
                f"{name} is a {model.generator.kind} model. `scorer` must be a contrastive or CLIP model."
            )
        self.name, self.net, self.text = name, model.generator.net, model.space.text
        self.tokenizer, self.max_tokens = self.text.tokenizer, self.text.max_tokens
        self.is_grayscale = model.space.shape[0] == 1

    def embed_pixels(self, x: Tensor) -> Tensor:
        return self.net.embed_images(x.mean(1, keepdim=True) if self.is_grayscale else x)

    def embed_prompt_batch(self, prompts: Sequence[str], device: torch.device) -> Tensor:
        return self.net.embed_texts(self.text.encode(prompts).to(device))


class CLIPScorer(ImageTextScorer):
    """A scorer that wraps the transformers `CLIPModel` in the directory or Hub repository `name`."""

    def __init__(self, name: str) -> None:
        transformers = import_transformers("CLIP")
        self.name, weights = pin_component(name, "")
        self.net = load_component(transformers.CLIPModel, self.name, "", weights).float()
        self.tokenizer, self.image_size = load_tokenizer(self.name, ""), self.net.config.vision_config.image_size
        self.max_tokens = self.net.config.text_config.max_position_embeddings
        path = locate_component(self.name, "")[1] / "preprocessor_config.json"
        config, defaults = read_json(path, name) if path.exists() else {}, transformers.image_utils
        self.mean = torch.tensor(config.get("image_mean", defaults.OPENAI_CLIP_MEAN)).view(-1, 1, 1)
        self.std = torch.tensor(config.get("image_std", defaults.OPENAI_CLIP_STD)).view(-1, 1, 1)

    def embed_pixels(self, x: Tensor) -> Tensor:
        from torchvision.transforms.v2 import InterpolationMode
        from torchvision.transforms.v2.functional import center_crop, resize

        x = center_crop(resize(x, [self.image_size], InterpolationMode.BICUBIC), [self.image_size]).clamp(-1, 1)
        pooled = self.net.vision_model(((x + 1) / 2 - self.mean.to(x)) / self.std.to(x)).pooler_output
        return functional.normalize(self.net.visual_projection(pooled), dim=1)

    def embed_prompt_batch(self, prompts: Sequence[str], device: torch.device) -> Tensor:
        inputs = self.tokenizer(
            list(prompts), padding=True, truncation=True, max_length=self.max_tokens, return_tensors="pt"
        )
        pooled = self.net.text_model(inputs["input_ids"].to(device), inputs["attention_mask"].to(device)).pooler_output
        return functional.normalize(self.net.text_projection(pooled), dim=1)


def load_scorer(name: str | Path | ImageTextScorer) -> ImageTextScorer:
    """Load the contrastive or CLIP model `name` onto the CPU. A loaded scorer is returned unchanged."""
    if isinstance(name, ImageTextScorer):
        return name
    config = fetch_config_directory(str(name)) / "config.json"
    with torch.random.fork_rng(devices=[]), set_target_device("cpu"):
        if config.is_file() and read_json(config, name).get("model_type") == "clip":
            return CLIPScorer(str(name))
        return DualEncoderScorer(build_model(read_state(name), name), Path(name).name)
