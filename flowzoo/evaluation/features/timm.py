"""The pooled features of any timm model, including DINOv2."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from flowzoo.evaluation.features.base import ExampleArrays, FeatureExtractor
from flowzoo.nets.timm_models import PUBLISHED_DINOV2, build_timm_model
from flowzoo.utils.images import to_pil_image

REMEDY = "Pass a weights file as `weights` or eval.weights, select the features 'pixels', or train with eval=null."
DGM_EVAL_NSAMPLE, DGM_EVAL_REDUCED_N = 50_000, 10_000  # the defaults of dgm-eval's --nsample and --reduced_n


class TimmFeatureExtractor(FeatureExtractor):
    """The model `NAME` or `NAME@SIZE`. The input size defaults to the pretrained one, and to 224 for DINOv2."""

    is_cacheable = True
    resizes_on_device = False

    def __init__(self, spec: str, weights_path: Path | None) -> None:
        self.network, self.name, self.weights_hash, self.input_size = build_timm_model(spec, weights_path, REMEDY)
        config = self.network.pretrained_cfg
        if spec.partition("@")[0] in ("dinov2", PUBLISHED_DINOV2):
            self.max_reference_count, self.max_neighbor_count = DGM_EVAL_NSAMPLE, DGM_EVAL_REDUCED_N
        self.resize_method = f"Pillow bicubic to {self.input_size}"
        self.cpu_batch_size = max(2**18 // self.input_size**2, 4)
        self.mean, self.std = (torch.tensor(config[key]).view(-1, 1, 1) for key in ("mean", "std"))

    def enable_fast_protocol(self) -> None:
        self.allow_bfloat16 = self.resizes_on_device = True
        self.resize_method = f"torch bicubic to {self.input_size}, bfloat16"

    def preprocess_examples(self, examples: ExampleArrays, device: torch.device) -> Tensor:
        size = (self.input_size, self.input_size)
        if self.resizes_on_device and isinstance(examples, np.ndarray):
            x = torch.tensor(examples, device=device).permute(0, 3, 1, 2).float()
            # With `antialias`, the filter is Pillow's.
            x = functional.interpolate(x, size, mode="bicubic", antialias=True).round_().clamp_(0, 255)
        else:
            images = (to_pil_image(image).resize(size, Image.Resampling.BICUBIC).convert("RGB") for image in examples)
            x = torch.from_numpy(np.stack([np.asarray(image) for image in images])).to(device).permute(0, 3, 1, 2)
        return (x / 255 - self.mean.to(device)) / self.std.to(device)
