"""Plots of arrays and of 2-D velocity fields, as PNG bytes."""

from itertools import pairwise

import numpy as np
import torch

from flowzoo.flow.solvers import solve_ode
from flowzoo.generators.velocity_field import VelocityField
from flowzoo.models.sampling.noise import sample_noise
from flowzoo.models.sampling.sampler import Sampler
from flowzoo.reporting.plots import BLUE, ORANGE, create_axes, render_png


def plot_scatter(samples: np.ndarray, real: np.ndarray | None) -> bytes:
    """Plot 1-D examples as histograms, 2-D ones as points, and others on their first two principal components."""
    point_sets = {name: x.reshape(len(x), -1) for name, x in (("real", real), ("generated", samples)) if x is not None}
    reference = next(iter(point_sets.values())).astype(np.float64)
    title = "Samples"
    if reference.shape[1] > 2:
        mean, scale = reference.mean(0), np.where(reference.std(0) > 0, reference.std(0), 1)
        components = np.linalg.svd((reference[:500] - mean) / scale, full_matrices=False)[2][:2]
        point_sets = {name: (x - mean) / scale @ components.T for name, x in point_sets.items()}
        title += ", on two principal components"
    axes = create_axes(title, 4.0)
    for name, points in point_sets.items():
        color = BLUE if name == "generated" else ORANGE
        if points.shape[1] == 1:
            axes.hist(points[:, 0], bins=40, density=True, alpha=0.5, color=color, label=name)
        else:
            axes.scatter(points[:, 0], points[:, 1], s=5, alpha=0.5, linewidths=0, color=color, label=name)
    axes.legend(frameon=False, fontsize=9, markerscale=2)
    return render_png(axes)


@torch.no_grad()
def plot_velocity_field(model: Sampler, field: VelocityField) -> dict[str, bytes]:
    """Plot the trajectories and the velocity field of a 2-D flow, in standardized units. Returns PNGs by caption."""
    noise, quantiles = sample_noise(range(128), (2,), seed=0)
    labels = model.space.transform_uniform_to_labels(quantiles).numpy() if model.labels else None

    def compute_velocity(x: torch.Tensor, t: float, labels: np.ndarray | None = labels) -> torch.Tensor:
        condition = {name: v.to(model.device) for name, v in model.space.encode_condition(len(x), labels, None).items()}
        return field(x.to(model.device), torch.full((len(x),), t, device=model.device), condition).cpu()

    states = [noise]
    for start, end in pairwise(np.linspace(*field.interval, 41)):
        states.append(solve_ode(compute_velocity, states[-1], (start, end), "midpoint"))
    trajectories, axes = torch.stack(states).numpy(), create_axes("Trajectories, from noise to samples", 4.0)
    axes.plot(trajectories[..., 0], trajectories[..., 1], color="gray", linewidth=0.5, alpha=0.6)
    axes.scatter(trajectories[0, :, 0], trajectories[0, :, 1], s=6, color="black", zorder=2)
    axes.scatter(trajectories[-1, :, 0], trajectories[-1, :, 1], s=10, color=BLUE, zorder=3)
    figures = {"Trajectories": render_png(axes)}
    points = torch.cartesian_prod(*[torch.linspace(-2.5, 2.5, 17)] * 2)
    for t in (0.2, 0.8):
        axes = create_axes(title := f"The field at t = {t}", 4.0)
        axes.quiver(*points.T, *compute_velocity(points, t, None).T, color=BLUE, angles="xy")
        figures[title] = render_png(axes)
    return figures
