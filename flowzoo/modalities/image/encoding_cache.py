"""A VAE's latents and a text encoder's embeddings, computed once and memory-mapped."""

from collections.abc import Iterator, Mapping

import numpy as np

from flowzoo.codecs.latents import LatentCodec
from flowzoo.codecs.text import TextEncoder
from flowzoo.data.cached_arrays import get_or_compute_rows, hash_rows
from flowzoo.data.datasets import ArrayDataset, get_chunk_size
from flowzoo.utils.files import hash_values
from flowzoo.utils.progress import track_progress


def iterate_batches(indices: list[int], batch_size: int, title: str) -> Iterator[list[int]]:
    """Yield `indices` in batches, with a progress bar."""
    starts = range(0, len(indices), batch_size)
    return (indices[start : start + batch_size] for start in track_progress(starts, len(starts), title))


def get_or_compute_latents(codec: LatentCodec, dataset: ArrayDataset, is_flipped: bool) -> np.ndarray:
    """Return the latents of `dataset`. Flipped images are encoded separately: a VAE is not flip-equivariant."""

    def encode_images(indices: list[int]) -> Iterator[np.ndarray]:
        for batch in iterate_batches(indices, 2 if codec.device.type == "cpu" else 32, "Encoding images"):
            images = dataset.values[dataset.rows[batch]]
            yield codec.encode(images[:, :, ::-1] if is_flipped else images).numpy()

    digests = hash_rows(dataset.iterate_chunks(get_chunk_size(dataset)))
    return get_or_compute_rows("latents", (codec.get_config(), dataset.shape, is_flipped), digests, encode_images)


def cache_caption_embeddings(text: TextEncoder, image_names: Mapping[str, str]) -> None:
    """Register cached embeddings with `text`. `image_names` maps each caption to an image, for messages."""
    captions = sorted({*image_names, ""})
    token_count = text.log_truncations(captions, [image_names.get(caption, "") for caption in captions])

    def embed_captions(indices: list[int]) -> Iterator[np.ndarray]:
        for batch in iterate_batches(indices, text.embed_batch_size, "Encoding captions"):
            yield text.compute_embeddings([captions[index] for index in batch], token_count).half().numpy()

    digests = [bytes.fromhex(hash_values(caption)) for caption in captions]
    text.cache_embeddings(
        captions, get_or_compute_rows("captions", (text.embedding_config, token_count), digests, embed_captions)
    )
