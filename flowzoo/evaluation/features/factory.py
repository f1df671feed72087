"""Builds a feature extractor from its name or from a user's module."""

from pathlib import Path

import torch
from torch import nn

from flowzoo.codecs.base import Codec
from flowzoo.evaluation.features.base import (
    CustomFeatureExtractor,
    CustomImageFeatureExtractor,
    FeatureExtractor,
    IdentityFeatureExtractor,
)
from flowzoo.utils.errors import FlowzooError


def build_feature_extractor(features: str | nn.Module, weights: str | Path | None, codec: Codec) -> FeatureExtractor:
    """Return the extractor `features` for the examples of `codec`. An unavailable one raises, with no fallback."""
    weights_path = Path(weights).expanduser() if weights else None
    if weights_path and (features == "pixels" or isinstance(features, nn.Module)):
        raise FlowzooError(f"The feature weights {weights_path} need 'inception' or a timm name as the features.")
    if features == "pixels":
        return IdentityFeatureExtractor(codec)
    if codec.kind == "pixels":
        return build_image_feature_extractor(features, weights_path)
    if isinstance(features, nn.Module):
        return CustomFeatureExtractor(features)
    raise FlowzooError(f"The features '{features}' are for images. For arrays use 'pixels', the raw values.")


def build_image_feature_extractor(features: str | nn.Module, weights_path: Path | None) -> FeatureExtractor:
    """Return the extractor for a module, 'inception' or a timm name. Only the library that it needs is imported."""
    if isinstance(features, nn.Module):
        return CustomImageFeatureExtractor(features)
    with torch.random.fork_rng(devices=[]):  # Weight initialization advances the global RNG.
        if features == "inception":
            from flowzoo.evaluation.features.inception import InceptionFeatureExtractor

            return InceptionFeatureExtractor(weights_path)
        from flowzoo.evaluation.features.timm import TimmFeatureExtractor

        return TimmFeatureExtractor(features, weights_path)
