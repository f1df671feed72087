"""The interface of image–text scorers, and their use in sampling: GLIDE guidance (arXiv 2112.10741) and best-of-n."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flowzoo.codecs.pixels import Pixels
from flowzoo.codecs.text import log_truncated_prompts, quote_prompts
from flowzoo.models.sampling.samples import Samples

EMBED_BATCH_SIZE = 64
GUIDANCE_LOGIT_SCALE = 10.0  # log p(prompt | image) is modeled as this multiple of the cosine similarity.


class ImageTextScorer(ABC):
    """Maps images and prompts to unit vectors, whose inner product is their agreement."""

    name: str
    net: Any
    tokenizer: Any
    max_tokens: int

    @abstractmethod
    def embed_pixels(self, x: Tensor) -> Tensor:
        """Differentiably embed `x`, of shape (batch_size, channels, height, width) with values in [-1, 1]."""

    @abstractmethod
    def embed_prompt_batch(self, prompts: Sequence[str], device: torch.device) -> Tensor:
        """Embed `prompts` as one batch."""

    def log_truncations(self, prompts: Sequence[str]) -> None:
        """Log the prompts that exceed `max_tokens`."""
        unique_prompts = list(dict.fromkeys(prompts))
        token_counts = [len(ids) for ids in self.tokenizer(unique_prompts, verbose=False)["input_ids"]]
        names = [f"for the scorer, {name}" for name in quote_prompts(unique_prompts)]
        log_truncated_prompts(names, token_counts, self.max_tokens)

    @torch.no_grad()
    def embed_images(self, images: Any, device: torch.device) -> Tensor:
        """Embed an array or an iterable of uint8 images, each of shape (height, width, channels)."""
        self.net.to(device)
        if isinstance(images, np.ndarray):
            batches = (images[start : start + EMBED_BATCH_SIZE] for start in range(0, len(images), EMBED_BATCH_SIZE))
        else:  # The sizes may differ.
            batches = (image[None] for image in images)
        return torch.cat([self.embed_pixels(Pixels(()).encode(batch).to(device)) for batch in batches])

    @torch.no_grad()
    def embed_prompts(self, prompts: Sequence[str], device: torch.device) -> Tensor:
        """Embed `prompts`, evaluating each distinct prompt once."""
        self.net.to(device)
        unique_prompts = list(dict.fromkeys(prompts))
        indices = {prompt: index for index, prompt in enumerate(unique_prompts)}
        embeddings = [
            self.embed_prompt_batch(unique_prompts[start : start + EMBED_BATCH_SIZE], device)
            for start in range(0, len(unique_prompts), EMBED_BATCH_SIZE)
        ]
        return torch.cat(embeddings)[[indices[prompt] for prompt in prompts]]

    def compute_agreement(self, images: Any, prompts: Sequence[str], device: torch.device) -> Tensor:
        """Return the cosine similarity of each image and its prompt."""
        return (self.embed_images(images, device) * self.embed_prompts(prompts, device)).sum(1).cpu()

    def build_similarity_function(self, prompts: Sequence[str], device: torch.device) -> Callable[[Tensor], Tensor]:
        """Return a differentiable map from encoded images to their cosine similarities with `prompts`."""
        targets = self.embed_prompts(prompts, device)
        return lambda x: (self.embed_pixels(x.clamp(-1, 1)) * targets).sum(1)

    def select_best(self, candidates: Samples, group_size: int, device: torch.device) -> Samples:
        """From each `group_size` consecutive candidates, keep the one that agrees most with its prompt."""
        assert candidates.prompts is not None
        scores = self.compute_agreement(candidates.values, candidates.prompts.tolist(), device)
        best = scores.view(-1, group_size).argmax(1).numpy()
        return candidates.select_rows(best + group_size * np.arange(len(best)))
