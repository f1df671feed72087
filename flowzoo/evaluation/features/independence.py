"""Keeps a network that a model was trained against from scoring it: such a score overstates the quality."""

from collections.abc import Iterable

from flowzoo.evaluation.features.base import FeatureExtractor
from flowzoo.models.metadata import ModelMetadata

ARCHITECTURE_ALIASES = {"dinov2": "vit_large_patch14_dinov2", "inception": "inception_v3"}


def get_architecture(features: str) -> str:
    """Return the name `features` without its input size and the tag of its weights."""
    architecture = features.partition("@")[0].partition(".")[0]
    return ARCHITECTURE_ALIASES.get(architecture, architecture)


def is_trained_against(features: str | FeatureExtractor | None, models: Iterable[ModelMetadata]) -> bool:
    """Return whether any of `models` was trained against the architecture of `features`, or against its weights."""
    name, weights = (features.name, features.weights_hash) if isinstance(features, FeatureExtractor) else (features, "")
    return any(
        get_architecture(trained_name) == get_architecture(name or "") or trained_weights == weights
        for metadata in models
        for trained_name, trained_weights in metadata.training_features.items()
    )
