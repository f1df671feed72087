"""Model soups (arXiv 2203.05482): weighted averages of models that were fine-tuned from one base model.

`load_vector(i)` returns the parameters of ingredient i as one vector. Uniform and greedy soups keep at most three
such vectors in memory.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

VectorLoader = Callable[[int], Tensor]
LEARNING_STEPS, LEARNING_RATE = 100, 0.1


def average_vectors(load_vector: VectorLoader, weights: Sequence[float]) -> Tensor:
    """Return the weighted sum of the ingredients. Those with weight 0 are not loaded."""
    total = torch.zeros(())
    for index, weight in enumerate(weights):
        total = total + weight * load_vector(index) if weight else total
    return total


def select_greedy_weights(
    load_vector: VectorLoader, costs: Sequence[float], compute_cost: Callable[[Tensor], float]
) -> list[float]:
    """Add ingredients in order of increasing `costs`, keeping those that do not increase the cost of the average."""
    best_index, *candidate_indices = sorted(range(len(costs)), key=costs.__getitem__)
    selected, average, best_cost = [best_index], load_vector(best_index), costs[best_index]
    for index in candidate_indices:
        candidate = average.lerp(load_vector(index), 1 / (len(selected) + 1))
        if (cost := compute_cost(candidate)) <= best_cost:
            selected, average, best_cost = [*selected, index], candidate, cost
    return [(index in selected) / len(selected) for index in range(len(costs))]


def optimize_weights(
    load_vector: VectorLoader, count: int, compute_gradient: Callable[[Tensor, int], Tensor]
) -> list[float]:
    """Fit the weights with Adam. `compute_gradient(parameters, step)` returns the gradient of the validation loss."""
    ingredients = torch.stack([load_vector(index) for index in range(count)])
    logits = torch.zeros(count, requires_grad=True)
    optimizer = torch.optim.Adam([logits], LEARNING_RATE)
    for step in range(LEARNING_STEPS):
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - step / LEARNING_STEPS)
        optimizer.zero_grad()
        parameters = logits.softmax(0) @ ingredients
        parameters.backward(compute_gradient(parameters.detach(), step))
        optimizer.step()
    return logits.softmax(0).tolist()


def compute_angles(load_vector: VectorLoader, count: int, base_vector: Tensor) -> list[list[float]]:
    """Return the pairwise angles, in degrees, between the ingredients' differences from `base_vector`."""
    degrees = torch.zeros(count, count)
    for row in range(1, count):
        direction = (load_vector(row) - base_vector).double()
        for column in range(row):
            cosine = torch.cosine_similarity(direction, (load_vector(column) - base_vector).double(), dim=0)
            degrees[row, column] = degrees[column, row] = cosine.clamp(-1, 1).acos().rad2deg()
    return degrees.tolist()
