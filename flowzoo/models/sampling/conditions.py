"""Validation of the prompts and continuous conditions of a sampling request."""

from collections.abc import Sequence

import numpy as np

from flowzoo.codecs.space import Space
from flowzoo.codecs.text import normalize_text, quote_prompts
from flowzoo.utils.errors import FlowzooError


def parse_prompts(prompt: str | Sequence[str]) -> np.ndarray:
    """Return one or more prompts as an object array of normalized strings."""
    prompts = [prompt] if isinstance(prompt, str) else list(prompt)
    invalid = [text for text in prompts if not (isinstance(text, str) and text.strip())]
    if invalid or not prompts:
        raise FlowzooError(f"`prompt` must be non-empty text, got {invalid[0] if invalid else prompts!r}.")
    return np.array([normalize_text(text) for text in prompts], dtype=object)


def parse_condition(
    space: Space, condition: np.ndarray | None, prompt: str | Sequence[str] | None, n: int, is_required: bool
) -> np.ndarray | None:
    """Return the prompts or continuous conditions of `n` samples, with one in each row, or None for neither."""
    codec, text = space.vector_codec, space.text
    if prompt is not None and not text:
        raise FlowzooError("This model was trained without captions, so `prompt` requires `scorer`.")
    if text and condition is None:
        if prompt is None and is_required:
            raise FlowzooError("This model needs a prompt: pass `prompt`.")
        if prompt is None:
            return None
        prompts = parse_prompts(prompt)
        unique_prompts = list(dict.fromkeys(prompts))
        text.log_truncations(unique_prompts, quote_prompts(unique_prompts))
        return prompts
    if condition is None:
        if codec and is_required:
            raise FlowzooError(f"This model needs a condition of shape {codec.shape}: pass `condition`.")
        return None
    if codec is None:
        raise FlowzooError("`condition` is set, but this model was trained without continuous conditions.")
    vectors = np.asarray(condition)
    if vectors.dtype.kind not in "fiub":
        raise FlowzooError(f"`condition` must contain finite numbers, got dtype {vectors.dtype}.")
    if not np.isfinite(vectors).all():
        raise FlowzooError(f"`condition` must contain finite numbers, got {vectors[~np.isfinite(vectors)][0]}.")
    shape = codec.shape
    if vectors.shape not in [shape, (1, *shape), (n, *shape), *([(), (n,)] if shape == (1,) else [])]:
        raise FlowzooError(f"`condition` has shape {vectors.shape}, expected {shape} or {(n, *shape)}.")
    return vectors.reshape(-1, *shape)
