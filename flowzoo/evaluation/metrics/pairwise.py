"""Computations over all pairs of points: nearest neighbors and KID's kernel.

Both use one pass over blocks of inner products, so memory does not grow quadratically with the number of points.
Within one set, only the blocks on and above the diagonal are computed.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from flowzoo.utils.progress import track_progress

BLOCK_SIZE = 2048
MIN_WIDTH_FOR_TOLERANCE, DUPLICATE_TOLERANCE = 32, 1e-4  # The tolerance is relative to the typical distance.


@dataclass(frozen=True)
class Block:
    """The inner products between a slice of row points, `left`, and a slice of column points, `right`."""

    rows: slice
    columns: slice
    products: Tensor  # inner products after centering, which keeps float32 distances accurate
    left: Tensor
    right: Tensor
    center: Tensor

    def compute_kernel(self) -> Tensor:
        """Return (x·y/d + 1)³ for the points as they were before centering."""
        width, half_center_norm = len(self.center), self.center.square().sum() / 2
        left, right = ((points @ self.center + half_center_norm) / width + 0.5 for points in (self.left, self.right))
        return torch.add(left[:, None], self.products, alpha=1 / width).add_(right).pow_(3)

    def compute_squared_distances(self) -> Tensor:
        """Return squared distances. This overwrites the products."""
        left, right = (points.square().sum(1) for points in (self.left, self.right))
        return torch.add(left[:, None], self.products, alpha=-2, out=self.products).add_(right)


def iterate_blocks(points: Tensor, other_points: Tensor | None, device: torch.device) -> Iterator[Block]:
    """Yield the blocks of `points` against `other_points`, or the upper triangle of `points` against itself."""
    is_symmetric, column_points = other_points is None, points if other_points is None else other_points
    center = column_points.mean(0).to(device)
    origins = [
        (row, column)
        for row in range(0, len(points), BLOCK_SIZE)
        for column in range(row if is_symmetric else 0, len(column_points), BLOCK_SIZE)
    ]
    for row, column in track_progress(origins, len(origins), "Comparing features"):
        rows, columns = slice(row, row + BLOCK_SIZE), slice(column, column + BLOCK_SIZE)
        left, right = points[rows].to(device) - center, column_points[columns].to(device) - center
        yield Block(rows, columns, left @ right.T, left, right, center)


def sum_kernel_over_subsets(kernel: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Sum the kernel over each subset. `left` and `right` are masks of shape (point_count, subset_count)."""
    return ((kernel @ right).double() * left).sum(0)


def compute_knn_radii(points: Tensor, subset_masks: Tensor, k: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return each point's squared distance to its k-th neighbor, and each subset's sum of k(x, y), x ≠ y."""
    nearest = torch.full((len(points), k), torch.inf, device=device)
    subset_masks, sums = subset_masks.to(device), torch.zeros(subset_masks.shape[1], dtype=torch.float64, device=device)

    def merge_nearest(rows: slice, distances: Tensor) -> None:
        block_nearest = distances.topk(min(k, distances.shape[1]), largest=False).values
        nearest[rows] = torch.cat([nearest[rows], block_nearest], dim=1).topk(k, largest=False).values

    for block in iterate_blocks(points, None, device):
        kernel, distances = block.compute_kernel(), block.compute_squared_distances()
        if is_diagonal := block.rows == block.columns:
            kernel.fill_diagonal_(0)
            distances.fill_diagonal_(torch.inf)
        else:
            merge_nearest(block.columns, distances.T.contiguous())
        merge_nearest(block.rows, distances)
        sums += (1 if is_diagonal else 2) * sum_kernel_over_subsets(
            kernel, subset_masks[block.rows], subset_masks[block.columns]
        )
    return nearest[:, -1].cpu().contiguous(), sums.cpu()


def compute_manifold_overlap(
    points: tuple[Tensor, Tensor],
    subset_masks: tuple[Tensor, Tensor],
    radii: tuple[Tensor, Tensor],
    device: torch.device,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Compare generated with real points; each tuple is (generated, real).

    Returns:
        The number of real k-NN neighborhoods that contain each generated point, whether each real point is in a
        generated neighborhood, whether each real neighborhood contains a generated point, and the subsets' kernel sums.
    """
    (left, right), (generated_radii, real_radii) = (
        [tensor.to(device) for tensor in pair] for pair in (subset_masks, radii)
    )
    neighborhood_counts = torch.zeros(len(left), device=device)
    is_recalled, is_covered = torch.zeros(2, len(right), dtype=torch.bool, device=device)
    sums = torch.zeros(left.shape[1], dtype=torch.float64, device=device)
    for block in iterate_blocks(*points, device):
        sums += sum_kernel_over_subsets(block.compute_kernel(), left[block.rows], right[block.columns])
        distances = block.compute_squared_distances()
        is_recalled[block.columns] |= (distances - generated_radii[block.rows, None]).amin(0) <= 0
        is_inside = distances.le_(real_radii[block.columns])
        neighborhood_counts[block.rows] += is_inside.sum(1)
        is_covered[block.columns] |= is_inside.amax(0) > 0
    return neighborhood_counts.cpu(), is_recalled.cpu(), is_covered.cpu(), sums.cpu()


def find_nearest_points(queries: Tensor, points: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return each query's distance to its nearest point, and that point's index."""
    min_distances = torch.full((len(queries),), torch.inf, device=device)
    index = torch.zeros(len(queries), dtype=torch.int64, device=device)
    for block in iterate_blocks(queries, points, device):
        distance, column = block.compute_squared_distances().min(1)
        index[block.rows] = torch.where(
            distance < min_distances[block.rows], column + block.columns.start, index[block.rows]
        )
        min_distances[block.rows] = torch.minimum(distance, min_distances[block.rows])
    index = index.cpu()
    # Recomputed from differences, so that an exact copy has distance 0 without rounding error.
    pairs = zip(queries.split(BLOCK_SIZE), index.split(BLOCK_SIZE), strict=True)
    return torch.cat([(chunk - points[nearest_indices]).norm(dim=1) for chunk, nearest_indices in pairs]), index


def find_nearest_neighbors(
    queries: Tensor, points: Tensor, count: int, device: torch.device, excluded: Tensor | None = None
) -> Tensor:
    """Return the indices of each query's `count` nearest points, nearest first. Query i skips `excluded[i]`."""
    min_distances = torch.full((len(queries), count), torch.inf, device=device)
    indices = torch.zeros(len(queries), count, dtype=torch.int64, device=device)
    for block in iterate_blocks(queries, points, device):
        distances, offset = block.compute_squared_distances(), block.columns.start
        if excluded is not None:
            columns = torch.arange(offset, offset + distances.shape[1], device=device)
            distances.masked_fill_(excluded[block.rows, None].to(device) == columns, torch.inf)
        nearest = distances.topk(min(count, distances.shape[1]), largest=False)
        min_distances[block.rows], order = torch.cat([min_distances[block.rows], nearest.values], dim=1).topk(
            count, largest=False
        )
        indices[block.rows] = torch.cat([indices[block.rows], nearest.indices + offset], dim=1).gather(1, order)
    return indices.cpu()


def find_distinct_points(points: Tensor) -> Tensor:
    """Return the ascending indices of one point from each group of duplicates.

    A network's features of one input differ by rounding between batches, so high-dimensional points get a tolerance.
    """
    if points.shape[1] < MIN_WIDTH_FOR_TOLERANCE:
        return torch.from_numpy(np.sort(np.unique(points.numpy(), axis=0, return_index=True)[1]))
    # Equal points are adjacent when sorted by a random projection.
    direction = torch.from_numpy(np.random.RandomState(0).randn(points.shape[1]))
    order = torch.cat([chunk.double() @ direction for chunk in points.split(BLOCK_SIZE)]).argsort(stable=True)
    pairs = zip(order[1:].split(BLOCK_SIZE), order[:-1].split(BLOCK_SIZE), strict=True)
    adjacent_distances = torch.cat([(points[current] - points[previous]).norm(dim=1) for current, previous in pairs])
    typical_distance = points[order[:: max(len(points) // BLOCK_SIZE, 1)]].std(0).norm()
    return (
        order[torch.cat([torch.tensor([True]), adjacent_distances > DUPLICATE_TOLERANCE * typical_distance])]
        .sort()
        .values
    )


def project_onto_principal_components(points: Tensor, count: int) -> Tensor:
    """Project `points`, of shape (point_count, width), onto their first `count` principal components."""
    from sklearn.decomposition import PCA

    with np.errstate(invalid="ignore", divide="ignore"):  # Identical points have zero total variance.
        return torch.from_numpy(PCA(min(count, *points.shape), random_state=0).fit_transform(points.numpy()))
