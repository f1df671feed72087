"""The metrics of a contrastive model: retrieval accuracy in both directions, and zero-shot accuracy."""

import math
from collections.abc import Sequence
from contextlib import closing

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from flowzoo.data.datasets import ArrayDataset, get_fixed_permutation
from flowzoo.evaluation.schedule import MAX_REFERENCE_COUNT
from flowzoo.modalities.image.readers.captions import fill_template
from flowzoo.models.sampling.sampler import Sampler
from flowzoo.utils.progress import track_progress
from flowzoo.zoo.scorers import DualEncoderScorer

DEFAULT_TEMPLATE, CHUNK_SIZE, TOP_K = "a photo of a {label}", 256, 5


def compute_retrieval_metrics(
    model: Sampler, images: ArrayDataset, templates: Sequence[str] | None
) -> dict[str, float]:
    """Return retrieval accuracies if `images` have captions, and the zero-shot accuracy if they have labels.

    A class embedding is the mean embedding of the `templates`, filled with the class name.
    """
    scorer, device, (labels, captions) = DualEncoderScorer(model), model.device, images.get_conditions(slice(None))
    with closing(
        track_progress(images.iterate_chunks(CHUNK_SIZE), math.ceil(len(images) / CHUNK_SIZE), "Embedding images")
    ) as chunks:
        image_embeddings = torch.cat([scorer.embed_images(chunk, device) for chunk in chunks]).cpu()
    scores: dict[str, float] = {}
    if captions is not None:
        texts, first_indices, text_ids = np.unique(captions.astype(str), return_index=True, return_inverse=True)
        image_indices = get_fixed_permutation(len(text_ids))[:MAX_REFERENCE_COUNT]
        candidate_ids = np.unique(text_ids[image_indices])
        text_embeddings = scorer.embed_prompts(texts[candidate_ids].tolist(), device).cpu()
        similarity = image_embeddings[image_indices] @ text_embeddings.T
        is_match = text_ids[image_indices, None] == candidate_ids
        if labels is not None:  # Any caption of the image's class is also correct.
            is_match |= labels[image_indices, None] == labels[first_indices[candidate_ids]]
        scores |= compute_top_k_accuracies("image_to_text", similarity, torch.from_numpy(is_match))
        scores |= compute_top_k_accuracies("text_to_image", similarity.T, torch.from_numpy(is_match).T)
    if labels is not None:
        templates = [template for template in templates or () if "{label}" in template] or [DEFAULT_TEMPLATE]
        class_embeddings = [
            scorer.embed_prompts([fill_template(template, name) for template in templates], device).mean(0)
            for name in images.label_names
        ]
        logits = image_embeddings @ functional.normalize(torch.stack(class_embeddings), dim=1).cpu().T
        scores["zero_shot"] = float((logits.argmax(1).numpy() == labels).mean())
    return scores


def compute_top_k_accuracies(key: str, similarity: Tensor, is_match: Tensor) -> dict[str, float]:
    """Return the top-1 and top-5 accuracies. Both tensors have shape (query_count, candidate_count)."""
    is_hit = is_match.gather(1, similarity.topk(min(TOP_K, similarity.shape[1])).indices)
    return {key: float(is_hit[:, 0].double().mean()), f"{key}_{TOP_K}": float(is_hit.any(1).double().mean())}
