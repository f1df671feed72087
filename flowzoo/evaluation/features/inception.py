"""The reference Inception network of FID: torch-fidelity's, with batch normalization fused."""

import io
from contextlib import redirect_stdout
from functools import lru_cache
from pathlib import Path
from sys import stderr

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_eval
from torch_fidelity.feature_extractor_inceptionv3 import URL_INCEPTION_V3, FeatureExtractorInceptionV3

from flowzoo.evaluation.features.base import ExampleArrays, FeatureExtractor
from flowzoo.nets.weights import hash_weights, read_weights
from flowzoo.utils.errors import FlowzooError
from flowzoo.utils.files import hash_file
from flowzoo.utils.logs import logger

INPUT_SIZE = 299
PUBLISHED_HASH = Path(URL_INCEPTION_V3).stem.rpartition("-")[2]


@lru_cache(maxsize=64)
def build_resize_matrix(size: int) -> Tensor:
    """Return TensorFlow 1's bilinear resize as a (299, size) matrix: no antialiasing, no half-pixel shift."""
    positions = torch.arange(INPUT_SIZE, dtype=torch.float32) * torch.tensor(size / INPUT_SIZE, dtype=torch.float32)
    lower = positions.long()
    upper, fraction = (lower + 1).clamp_max(size - 1), (positions - lower)[:, None]
    return functional.one_hot(lower, size) * (1 - fraction) + functional.one_hot(upper, size) * fraction


def download_published_weights() -> Path:
    """Return the weights file in torch's hub cache, as torch-fidelity and torchmetrics do. Download it if needed."""
    path = Path(torch.hub.get_dir(), "checkpoints", Path(URL_INCEPTION_V3).name)
    if not (path.exists() and hash_file(path).startswith(PUBLISHED_HASH)):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with redirect_stdout(stderr):
                torch.hub.download_url_to_file(URL_INCEPTION_V3, str(path), PUBLISHED_HASH)
        except (OSError, RuntimeError) as error:
            raise FlowzooError(
                f"The Inception weights cannot be downloaded ({error}). Download {URL_INCEPTION_V3} and pass it "
                "as `weights` or eval.weights, or select other features with `features` or eval.features."
            ) from error
    return path


class InceptionFeatureExtractor(FeatureExtractor):
    """The 2,048 pooled features of the FID Inception network, with the published weights if `path` is None."""

    name = "inception"
    distance_key = "fid"
    is_cacheable = True
    cpu_batch_size = 4
    resize_method = "TensorFlow 1 bilinear to 299"

    def __init__(self, path: Path | None) -> None:
        path = path or download_published_weights()
        weights, tensor_file = read_weights(path), io.BytesIO()
        torch.save(weights, tensor_file)  # torch-fidelity unpickles arbitrary objects, so it receives tensors only.
        tensor_file.seek(0)
        try:
            reference = FeatureExtractorInceptionV3("inception", ["2048"], tensor_file)
        except RuntimeError as error:
            raise FlowzooError(f"{path} does not contain the weights of the FID Inception network.") from error
        if not hash_file(path).startswith(PUBLISHED_HASH):
            logger.warning(f"{path.name} is not the published Inception file: its scores are not standard FID values.")
        for layer in list(reference.modules()):
            if hasattr(layer, "bn"):
                layer.conv, layer.bn = fuse_conv_bn_eval(layer.conv, layer.bn), nn.Identity()
        *body, classifier = reference.children()
        self.network = nn.Sequential(*body).to(memory_format=torch.channels_last)
        self.classifier_weight = classifier.weight.detach()
        self.weights_hash = hash_weights(weights)

    def preprocess_examples(self, examples: ExampleArrays, device: torch.device) -> Tensor:
        def resize_images(images: np.ndarray) -> Tensor:
            x = (torch.tensor(images, device=device).permute(0, 3, 1, 2) - 128.0) / 128
            row_matrix, column_matrix = (build_resize_matrix(size).to(device) for size in x.shape[2:])
            return (row_matrix @ (x @ column_matrix.T)).expand(-1, 3, -1, -1)

        groups = [examples] if isinstance(examples, np.ndarray) else [image[None] for image in examples]
        return torch.cat([resize_images(group) for group in groups]).contiguous(memory_format=torch.channels_last)

    def compute_logits(self, features: Tensor) -> Tensor:
        return features @ self.classifier_weight.T  # The published Inception Score omits the bias.
