"""Frozen text encoders, which are stored by reference and loaded on first use."""

import unicodedata
from collections.abc import Sequence
from functools import cached_property, lru_cache
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from flowzoo.utils.errors import FlowzooError, format_list, require_extra, summarize_exception
from flowzoo.utils.logs import logger
from flowzoo.utils.pipeline_families import PipelineFamily, find_pipeline_family
from flowzoo.utils.pretrained import load_component, locate_component, pin_component

DEFAULT_MAX_TOKENS, MAX_CHARACTERS, MAX_FITTED_CAPTIONS = 77, 100_000, 256


def normalize_text(text: str) -> str:
    """Apply NFC normalization, collapse whitespace and replace lone surrogates."""
    return unicodedata.normalize("NFC", " ".join(text.encode(errors="replace").decode().split()))


def import_transformers(feature: str) -> Any:
    """Import transformers with its logging disabled. `feature` is named in the error if it is not installed."""
    require_extra("text", feature, "transformers")
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def load_tokenizer(name: str, subdirectory: str) -> Any:
    """Load the tokenizer in `subdirectory` of the model `name`."""
    try:
        return import_transformers("Text").AutoTokenizer.from_pretrained(
            locate_component(name, subdirectory)[1], trust_remote_code=False
        )
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise FlowzooError(f"The tokenizer of {name} cannot be read: {summarize_exception(error)}") from error


def quote_prompts(prompts: Sequence[str]) -> list[str]:
    """Return quoted prefixes of `prompts`, for messages."""
    return [f"“{prompt[:40]}…”" for prompt in prompts]


def log_truncated_prompts(names: Sequence[str], token_counts: Sequence[int], max_tokens: int) -> None:
    """Log the `names` of the prompts whose token count exceeds `max_tokens`."""
    if truncated := [name for name, count in zip(names, token_counts, strict=True) if count > max_tokens]:
        logger.info(f"Truncated to {max_tokens} tokens ({len(truncated):,} in total): {format_list(truncated, 3)}.")


class TextEncoder:
    """Encodes a prompt as (token_count, width): each token's embedding followed by a 1. Padding and null are zeros.

    Embeddings have a large common component that slows learning, so they are standardized on the training captions.

    Args:
        source: `hf:OWNER/NAME@COMMIT` or a directory.
        weights: The hash of the weights in a directory.
        width: The embedding width plus 1.
        tokens: The maximum number of tokens in a prompt.
        centre: The mean embedding, which is subtracted. The spelling is a key of stored configs.
        scale: The divisor of the centered embeddings.
    """

    kind = "encoder"
    embed_batch_size = 128

    def __init__(
        self, source: str, weights: str, width: int, tokens: int, centre: Sequence[float] = (), scale: float = 1.0
    ) -> None:
        self.source, self.weights, self.width, self.max_tokens = source, weights, width, tokens
        self.center, self.scale = torch.tensor(centre), scale
        self.device = torch.device("cpu")  # used by `compute_embeddings`
        self.cached_indices: dict[str, int] = {}  # the row of each training caption in `cached_embeddings`
        self.cached_embeddings = np.zeros(0)

    @classmethod
    def fit(cls, name: str, max_tokens: int | None, captions: Sequence[str]) -> Self:
        """Pin the encoder `name`, limit prompts to `max_tokens`, and fit the standardization on `captions`."""
        text = cls(*pin_component(name, "text_encoder"), 0, max_tokens or DEFAULT_MAX_TOKENS)
        text.max_tokens = min(text.max_tokens, text.tokenizer.model_max_length)
        embedded = text.compute_embeddings(
            [caption[:MAX_CHARACTERS] for caption in dict.fromkeys(captions)][:MAX_FITTED_CAPTIONS]
        )
        means = embedded[..., :-1].sum(1) / embedded[..., -1:].sum(1)
        std = max((means - means.mean(0)).square().mean().sqrt(), means.square().mean().sqrt() / 10)
        # Rounding makes the values independent of the thread count, so a resumed run reproduces them.
        text.width, text.center, text.scale = embedded.shape[2], means.mean(0).round(decimals=2), float(f"{std:.2g}")
        return text

    def validate_network(self, name: str) -> None:
        """Raise if the registered network `name` cannot take this encoder's embeddings."""
        if name == "pipeline":
            raise FlowzooError(
                f"network.name=pipeline requires the pipeline's text encoders, got {self.source}. "
                "Remove data.text_encoder."
            )

    @property
    def embedding_config(self) -> dict[str, Any]:
        """The settings that determine the result of `compute_embeddings`."""
        return {"source": self.source, "weights": self.weights, "width": self.width, "tokens": self.max_tokens}

    def get_config(self) -> dict[str, Any]:
        """Return the constructor arguments."""
        return self.embedding_config | {
            "centre": [round(value, 2) for value in self.center.tolist()],
            "scale": self.scale,
        }

    @cached_property
    def tokenizer(self) -> Any:
        """The Hugging Face tokenizer that determines token counts."""
        return load_tokenizer(self.source, "tokenizer")

    @cached_property
    def net(self) -> Any:
        """The frozen encoder, in float32."""
        model_class = import_transformers("Text").AutoModelForTextEncoding
        return load_component(model_class, self.source, "text_encoder", self.weights, trust_remote_code=False).float()

    def count_tokens(self, prompts: Sequence[str]) -> list[int]:
        """Return the token count of each prompt before truncation."""
        if (length := max(map(len, prompts))) > MAX_CHARACTERS:
            raise FlowzooError(f"A caption or prompt must have at most {MAX_CHARACTERS:,} characters, got {length:,}.")
        return [len(ids) for ids in self.tokenizer(list(prompts), verbose=False)["input_ids"]]

    def log_truncations(self, prompts: Sequence[str], names: Sequence[str]) -> int:
        """Log the `names` of truncated prompts, and return the maximum token count after truncation."""
        token_counts = self.count_tokens(prompts)
        log_truncated_prompts(names, token_counts, self.max_tokens)
        return min(max(token_counts), self.max_tokens)

    def compute_embeddings(self, prompts: Sequence[str], token_count: int | None = None) -> Tensor:
        """Return raw embeddings (len(prompts), token_count, width), padded to `token_count` or the longest prompt."""
        sizes = {"padding": "max_length" if token_count else True, "max_length": token_count or self.max_tokens}
        inputs = self.tokenizer(list(prompts), truncation=True, return_tensors="pt", **sizes).to(self.device)
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            hidden_states = self.net.to(self.device)(inputs["input_ids"], attention_mask=inputs["attention_mask"])[0]
        return (functional.pad(hidden_states, (0, 1), value=1) * inputs["attention_mask"][..., None]).cpu()

    @cached_property
    def embed_cached_prompt(self) -> Any:
        """A memoized function that embeds one prompt."""
        return lru_cache(256)(lambda prompt: self.compute_embeddings([prompt])[0])

    def cache_embeddings(self, prompts: Sequence[str], embeddings: np.ndarray) -> None:
        """Cache the `embeddings` of `prompts`, and release the encoder, which training no longer needs."""
        self.cached_indices = {prompt: index for index, prompt in enumerate(prompts)}
        self.cached_embeddings = embeddings
        self.__dict__.pop("net", None)

    def encode(self, prompts: Sequence[str]) -> Tensor:
        """Return standardized embeddings of shape (len(prompts), token_count, width)."""
        if all(prompt in self.cached_indices for prompt in prompts):
            text = torch.from_numpy(self.cached_embeddings[[self.cached_indices[prompt] for prompt in prompts]]).float()
        else:
            text = pad_sequence([self.embed_cached_prompt(prompt) for prompt in prompts], batch_first=True)
        if len(self.center):
            text[..., :-1].sub_(self.center).mul_(text[..., -1:] / self.scale)
        return text

    def build_null_embeddings(self, batch_size: int, device: torch.device | None) -> Tensor:
        """Return the null embeddings of `batch_size` examples."""
        return torch.zeros(batch_size, 1, self.width, device=device)


class PipelineTextEncoder(TextEncoder):
    """The encoders of a Stable Diffusion 3 or FLUX pipeline. A prompt's last row is its pooled embedding."""

    kind = "pipeline"
    embed_batch_size = 8

    def validate_network(self, name: str) -> None:
        if name != "pipeline":
            raise FlowzooError(
                f"The text encoders of the pipeline {self.source} require network.name=pipeline, "
                f"got network.name={name}. Remove data.text_encoder."
            )

    @classmethod
    def fit(cls, name: str, max_tokens: int | None, captions: Sequence[str] = ()) -> Self:
        text = cls(*pin_component(name, "text_encoder"), 0, 0)
        family = text.family
        text.width = family.read_config("transformer")["joint_attention_dim"]
        text.max_tokens = max_tokens or (
            family.max_token_count if family.has_component(family.t5_tokenizer_name) else DEFAULT_MAX_TOKENS
        )
        return text

    @cached_property
    def family(self) -> PipelineFamily:
        """The pipeline's model family."""
        family = find_pipeline_family(self.source)
        assert family is not None
        return family

    @cached_property
    def tokenizer(self) -> Any:
        """The Hugging Face tokenizer that determines token counts."""
        t5_name = self.family.t5_tokenizer_name
        return load_tokenizer(self.source, t5_name if self.family.has_component(t5_name) else "tokenizer")

    @cached_property
    def net(self) -> Any:
        """The pipeline, with only its text encoders loaded."""
        transformers, family = import_transformers("A text-to-image pipeline"), self.family
        import diffusers

        components: dict[str, Any] = dict.fromkeys(("transformer", "vae", "scheduler"))
        for suffix, class_name in family.encoder_class_names.items():
            encoder, tokenizer = f"text_encoder{suffix}", f"tokenizer{suffix}"
            components[encoder] = components[tokenizer] = None
            if family.has_component(encoder):
                weights = "" if suffix else self.weights
                components[encoder] = load_component(
                    getattr(transformers, class_name), self.source, encoder, weights, dtype="auto"
                )
                components[tokenizer] = load_tokenizer(self.source, tokenizer)
        diffusers.logging.set_verbosity_error()  # diffusers warns for each caption that CLIP truncates.
        pipeline = getattr(diffusers, family.pipeline_class_name)(**components)
        if family.pipeline_class_name == "StableDiffusion3Pipeline":
            # Without T5, this pipeline reads the embedding width from its transformer.
            pipeline.__dict__["transformer"] = SimpleNamespace(
                config=SimpleNamespace(joint_attention_dim=self.width), dtype=components["text_encoder"].dtype
            )
        return pipeline

    def compute_embeddings(self, prompts: Sequence[str], token_count: int | None = None) -> Tensor:
        pipeline, prompts = self.net, list(prompts)
        for name in ("text_encoder", "text_encoder_2", "text_encoder_3"):
            if (encoder := getattr(pipeline, name, None)) is not None:
                encoder.to(self.device)
        options = {"prompt": prompts, "prompt_2": None, "device": self.device, "max_sequence_length": self.max_tokens}
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            if hasattr(pipeline, "text_encoder_3"):
                token_embeddings, _, pooled, _ = pipeline.encode_prompt(
                    **options, prompt_3=None, do_classifier_free_guidance=False
                )
            else:
                token_embeddings, pooled, _ = pipeline.encode_prompt(**options)
        pooled = functional.pad(pooled, (0, self.width - pooled.shape[1]))
        return torch.cat([token_embeddings.float(), pooled.float()[:, None]], dim=1).cpu()

    @cached_property
    def empty_embedding(self) -> Tensor:
        """The embeddings of the empty prompt, of shape (1, token_count, width)."""
        return self.encode([""])

    def build_null_embeddings(self, batch_size: int, device: torch.device | None) -> Tensor:
        """Return the embeddings of the empty prompt, which is the null condition of these models."""
        if device is not None:
            self.empty_embedding = self.empty_embedding.to(device)
        return self.empty_embedding.expand(batch_size, -1, -1)


def fit_text_encoder(name: str, max_tokens: int | None, captions: Sequence[str]) -> TextEncoder:
    """Fit the text encoder or pipeline `name` to `captions`, with at most `max_tokens` tokens in a prompt."""
    return (PipelineTextEncoder if find_pipeline_family(name) else TextEncoder).fit(name, max_tokens, captions)


def build_text_encoder(kind: str, **config: Any) -> TextEncoder:
    """Rebuild a text encoder from its stored `kind` and `config`."""
    return {encoder.kind: encoder for encoder in (TextEncoder, PipelineTextEncoder)}[kind](**config)
