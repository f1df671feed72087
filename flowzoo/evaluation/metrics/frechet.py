"""The Fréchet distance between Gaussians: ‖μ₁ − μ₂‖² + tr Σ₁ + tr Σ₂ − 2 tr √(Σ₁Σ₂), in float64.

A Gaussian is stored as its mean and a factor F with Σ = FᵀF. Then tr √(Σ₁Σ₂) is the sum of the singular
values of F₁F₂ᵀ: no matrix square root is needed, and a set with few samples has a small factor.
"""

import numpy as np
import torch
from torch import Tensor

Gaussian = tuple[Tensor, Tensor]


def factorize_covariance(covariance: Tensor) -> Tensor:
    """Return F with `covariance` = FᵀF."""
    lower, error_code = torch.linalg.cholesky_ex(covariance)
    if not error_code:
        return lower.T.contiguous()
    eigenvalues, eigenvectors = torch.linalg.eigh(covariance)  # singular, as when a feature is constant
    return (eigenvectors * eigenvalues.clamp_min(0).sqrt()).T.contiguous()


def fit_gaussian(features: Tensor) -> Gaussian:
    """Return the mean and the covariance factor of `features`, which has shape (sample_count, feature_count)."""
    sample_count, feature_count = features.shape
    chunks = features.cpu().split(4096)
    mean = torch.stack([chunk.sum(0, dtype=torch.float64) for chunk in chunks]).sum(0) / sample_count
    if sample_count <= feature_count:
        return mean, (features.cpu() - mean) / (sample_count - 1) ** 0.5
    scatter = np.zeros((feature_count, feature_count))
    for chunk in chunks:
        centered = (chunk - mean).numpy()
        scatter += centered.T @ centered  # NumPy uses a symmetric kernel, at half the FLOPs.
    return mean, factorize_covariance(torch.from_numpy(scatter) / (sample_count - 1))


def compute_frechet_distance(first: Gaussian, second: Gaussian) -> float:
    """Return the squared Fréchet distance, which FID reports."""
    (mean1, factor1), (mean2, factor2) = first, second
    product = factor1 @ factor2.T
    product = product if len(product) <= product.shape[1] else product.T
    root_trace = torch.linalg.eigvalsh(product @ product.T).clamp_min(0).sqrt().sum()
    distance = (mean1 - mean2).square().sum() + factor1.square().sum() + factor2.square().sum() - 2 * root_trace
    return max(float(distance), 0.0)
