"""Feature extraction for entire datasets, split over ranks and cached on disk."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save
from torch import Tensor

from flowzoo.data.datasets import ArrayDataset
from flowzoo.evaluation.features.base import FeatureExtractor, get_examples_per_chunk
from flowzoo.training.distributed.context import DistributedContext
from flowzoo.utils.cache import get_or_create_cache_entry, read_cache_entry
from flowzoo.utils.files import hash_values
from flowzoo.utils.progress import ProgressTask

FEATURES_VERSION = 1  # Increment this version when the output of any extractor changes, to invalidate the cache.
ACCELERATOR_CHUNK_SIZE = 256


def get_chunk_size(extractor: FeatureExtractor, device: torch.device) -> int:
    """Return the number of examples in one call of `extractor`."""
    return 4 * extractor.cpu_batch_size if device.type == "cpu" else ACCELERATOR_CHUNK_SIZE


def extract_features(
    extractor: FeatureExtractor, dataset: ArrayDataset, device: torch.device, ranks: DistributedContext, title: str
) -> Tensor:
    """Return the features of `dataset`, shape (len(dataset), d). `title` labels the progress bar."""
    chunk_size = min(get_examples_per_chunk(dataset.shape), get_chunk_size(extractor, device))

    def extract_shard(indices: range) -> list[Tensor]:
        chunks = []
        with ProgressTask(title) as bar:
            for chunk_index, chunk in enumerate(dataset.iterate_chunks(chunk_size, indices)):
                bar.update_progress(chunk_index * chunk_size / len(indices))
                chunks.append(extractor(chunk, device))
        return chunks

    return concatenate_chunks(ranks.map_shards(len(dataset), extract_shard))


def compute_cache_key(extractor: FeatureExtractor, dataset: ArrayDataset) -> str | None:
    """Return the cache key of the features of `dataset`, or None if `extractor` is not cacheable."""
    components = (dataset.key, extractor.name, extractor.weights_hash, extractor.resize_method, FEATURES_VERSION)
    return hash_values(*components, *["rough"] * extractor.allow_bfloat16) if extractor.is_cacheable else None


def get_or_extract_features(
    extractor: FeatureExtractor, dataset: ArrayDataset, device: torch.device, ranks: DistributedContext | None = None
) -> Tensor:
    """Return the features of `dataset` from the cache, if every rank has them. Otherwise extract and cache them."""
    ranks, key = ranks or DistributedContext(), compute_cache_key(extractor, dataset)
    entry_name = f"features/{key}.safetensors"
    entry = read_cache_entry(entry_name, load_file) if key else None
    if key and all(ranks.all_gather_results(lambda: entry is not None)) and entry is not None:
        return entry["features"]
    features = extract_features(extractor, dataset, device, ranks, "Features of the real data")
    if key:
        get_or_create_cache_entry(entry_name, lambda path: path.write_bytes(save({"features": features})), Path.stat)
    return features


def concatenate_chunks(chunks: list[Tensor]) -> Tensor:
    """Concatenate `chunks`, emptying the list in the process so that peak memory does not double."""
    result = torch.empty(sum(map(len, chunks)), chunks[0].shape[1])
    stop = len(result)
    while chunks:
        chunk = chunks.pop()
        result[stop - len(chunk) : stop] = chunk
        stop -= len(chunk)
    return result
