"""`flowzoo data cluster`: labels from self-supervised features, PCA and k-means (arXiv 2008.10312)."""

from pathlib import Path
from typing import Any

import numpy as np
from torch.nn import functional

from flowzoo.codecs.pixels import Pixels
from flowzoo.data.datasets import ArrayDataset
from flowzoo.evaluation.extraction import get_or_extract_features
from flowzoo.evaluation.features.factory import build_feature_extractor
from flowzoo.evaluation.metrics.pairwise import project_onto_principal_components
from flowzoo.modalities.image.readers.decoding import resize_image
from flowzoo.modalities.image.readers.sets import open_images, resize_dataset
from flowzoo.modalities.in_memory import resolve_data_path
from flowzoo.modalities.table.readers.label_files import require_new_csv, write_column
from flowzoo.models.sampling.sampler import get_default_device
from flowzoo.utils.errors import FlowzooError
from flowzoo.utils.files import write_atomically
from flowzoo.utils.images import make_image_grid, to_pil_image
from flowzoo.utils.logs import logger
from flowzoo.utils.memory import DATA_REMEDY, translate_memory_errors
from flowzoo.utils.outputs import find_containing_input, require_new_path, resolve_path
from flowzoo.utils.progress import ProgressTask, track_progress

DEFAULT_FEATURES, COMPONENT_COUNT = "vit_small_patch14_dinov2.lvd142m@224", 64
MIN_INIT_COUNT, MAX_INIT_COUNT = 10, 100
MAX_IMAGES_PER_GRID, MAX_TILE_SIZE = 64, 96


def score_clustering(predicted_labels: np.ndarray, true_labels: np.ndarray) -> dict[str, float]:
    """Return the ARI, the AMI, and the accuracy under the optimal one-to-one assignment of clusters to labels."""
    from scipy.optimize import linear_sum_assignment
    from sklearn import metrics

    table = metrics.cluster.contingency_matrix(true_labels, predicted_labels)
    return {
        "accuracy": float(table[linear_sum_assignment(table, maximize=True)].sum() / len(true_labels)),
        "ARI": float(metrics.adjusted_rand_score(true_labels, predicted_labels)),
        "AMI": float(metrics.adjusted_mutual_info_score(true_labels, predicted_labels)),
    }


def write_cluster_grids(directory: Path, images: ArrayDataset, members: dict[str, np.ndarray]) -> None:
    """Write one grid per cluster, of evenly spaced entries of its `members`."""
    directory.mkdir()
    for label, indices in track_progress(members.items(), len(members), "Writing the image grids"):
        positions = np.linspace(0, len(indices) - 1, min(len(indices), MAX_IMAGES_PER_GRID)).astype(int)
        tiles = images.get_examples(indices[positions])[0]
        size = min(max(max(tile.shape[:2]) for tile in tiles), MAX_TILE_SIZE)
        make_image_grid([resize_image(to_pil_image(tile), (size, size, 3), "pad") for tile in tiles]).save(
            directory / f"{label}.png"
        )


def embed_images(images: ArrayDataset, features: str | None) -> np.ndarray:
    """Return the normalized principal components of the images' features, shape (images, components)."""
    dataset = resize_dataset(images, None, "crop") if features == "pixels" else images
    extractor = build_feature_extractor(features or DEFAULT_FEATURES, None, Pixels(()))
    extractor.allow_bfloat16 = True
    embeddings = functional.normalize(get_or_extract_features(extractor, dataset, get_default_device()), dim=1)
    return functional.normalize(project_onto_principal_components(embeddings, COMPONENT_COUNT), dim=1).numpy()


def run_kmeans(points: np.ndarray, cluster_count: int, seed: int) -> dict[str, np.ndarray]:
    """Return the indices in each cluster, by increasing distance to its centroid. The largest cluster is first."""
    from sklearn.cluster import KMeans

    # With few clusters, a poor initialization misassigns many points, and more initializations are cheap.
    init_count = int(np.clip(2000 // cluster_count, MIN_INIT_COUNT, MAX_INIT_COUNT))
    kmeans = KMeans(cluster_count, n_init=init_count, random_state=seed % 2**32).fit(points)
    distances = np.linalg.norm(points - kmeans.cluster_centers_[kmeans.labels_], axis=1)
    groups = [np.flatnonzero(kmeans.labels_ == label) for label in np.unique(kmeans.labels_)]
    return {
        f"c{rank:0{len(str(cluster_count - 1))}}": indices[distances[indices].argsort()]
        for rank, indices in enumerate(sorted(groups, key=len, reverse=True))
    }


@ProgressTask("Clustering")
@translate_memory_errors("clustering", DATA_REMEDY)
def cluster(
    data: Any, clusters: int, *, out: str | Path | None = None, features: str | None = None, seed: int = 0
) -> dict[str, Any]:
    """Label images by clustering their features.

    Args:
        data: A path of images, a uint8 array of shape (n, height, width[, channels]), or (images, labels).
        clusters: The number of clusters.
        out: A new `NAME.csv` file for the labels. One image grid per cluster is written to `NAME-sheets/`.
        features: "pixels" or a timm name. Defaults to DINOv2-small.
        seed: The random seed of the k-means initialization.

    Returns:
        A dict with `labels` by file name or index, the `counts` by label, and `scores` against any existing labels.
    """
    path = require_new_csv(out) if out else None
    if grid_directory := path and path.with_name(f"{path.stem}-sheets"):
        require_new_path(grid_directory)
    if path:
        require_new_path(path)
    source = resolve_data_path(data)
    if path and find_containing_input(resolve_path(path), [source]):
        raise FlowzooError(f"{path} is inside {source}, where its grids would be read as data. Choose another `out`.")
    images = open_images(source, labels=None)
    if not 2 <= clusters <= len(images):
        raise FlowzooError(f"`clusters` must be between 2 and the image count, {len(images):,}, got {clusters:,}.")
    points = embed_images(images, features)
    if (unique_count := len(np.unique(points.round(5), axis=0))) < clusters:
        raise FlowzooError(f"`clusters` must not exceed the {unique_count:,} distinct images, got {clusters:,}.")
    members = run_kmeans(points, clusters, seed)
    label_by_index = {index: label for label, indices in members.items() for index in indices.tolist()}
    predicted_labels = [label_by_index[index] for index in range(len(images))]
    labels = {images.get_item_name(index): label for index, label in enumerate(predicted_labels)}
    if path and grid_directory:
        with write_atomically(grid_directory) as partial:
            write_cluster_grids(partial, images, members)
            require_new_path(path)
            write_column(path, "label", labels)
        logger.info(
            f"Wrote {path}, and image grids in {grid_directory}. To train on the labels, add data.labels={path}"
        )
    scores = {}
    if images.labels is not None and len(images.label_names) > 1:
        scores = score_clustering(np.array(predicted_labels), images.labels)
    return {"labels": labels, "counts": {label: len(indices) for label, indices in members.items()}, "scores": scores}
