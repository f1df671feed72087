"""The feature metrics as one torchmetrics metric, for images from any source."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from flowzoo.codecs.pixels import Pixels
from flowzoo.evaluation.features.factory import build_feature_extractor
from flowzoo.evaluation.metrics.scores import ReferenceFeatures, compute_feature_metrics
from flowzoo.utils.errors import FlowzooError


class ImageScores(Metric):
    """FID, KID, Inception Score, precision, recall, density and coverage from one pass over the images.

    Args:
        features: "inception", "dinov2", "pixels", a timm name, or a module. A module receives images in [0, 1] with
            shape (batch_size, channels, height, width).
        weights: A weights file for the named network, in place of a download.
        k: The number of neighbors for precision, recall, density and coverage.
        reset_real_features: If False, `reset` keeps the real images' features for the next evaluation.
        **metric_options: Passed to `torchmetrics.Metric`.
    """

    is_differentiable, full_state_update = False, False
    real: list[Tensor]
    generated: list[Tensor]

    def __init__(
        self,
        features: str | nn.Module = "inception",
        weights: str | Path | None = None,
        k: int = 3,
        reset_real_features: bool = True,
        **metric_options: Any,
    ) -> None:
        super().__init__(**metric_options)
        self.features = build_feature_extractor(features, weights, Pixels(()))
        self.k, self.reset_real_features = k, reset_real_features
        for name in ("real", "generated"):
            self.add_state(name, [], dist_reduce_fx="cat")

    def update(self, images: Tensor, real: bool) -> None:
        """Add a batch of images.

        Args:
            images: uint8, with shape (batch_size, 1 or 3, height, width).
            real: Whether the images are real, as opposed to generated.
        """
        if images.dtype != torch.uint8 or images.ndim != 4 or images.shape[1] not in (1, 3):
            raise FlowzooError(
                f"`images` must be uint8 of shape (batch, 1 or 3, height, width), got {images.dtype} of shape "
                f"{tuple(images.shape)}. From [0, 1], use (x * 255).round().clamp(0, 255).byte()."
            )
        features = self.features(images.permute(0, 2, 3, 1).cpu().numpy(), self.device)
        (self.real if real else self.generated).append(features.to(self.device))

    def compute(self) -> dict[str, Tensor]:
        """Return each metric as a scalar tensor, by key."""
        real, generated = (
            dim_zero_cat(state).cpu() if len(state) else torch.empty(0, 0) for state in (self.real, self.generated)
        )
        scores = compute_feature_metrics(generated, ReferenceFeatures(real), self.features, self.k, self.device)
        return {name: torch.tensor(value, device=self.device) for name, value in scores.items()}

    def reset(self) -> None:
        """Clear the generated features, and the real ones if `reset_real_features` is set."""
        retained_features = [] if self.reset_real_features else list(self.real)
        super().reset()
        self.real = retained_features
