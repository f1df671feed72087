"""A linear layer whose inference on a CPU runs in oneDNN."""

import torch
from torch import Tensor, nn


class OneDNNLinear(nn.Linear):
    """`nn.Linear` without MKL, which has half of oneDNN's throughput on AMD's processors with AVX-512."""

    def forward(self, x: Tensor) -> Tensor:
        is_inference = not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
        # FLOPs are counted on a single row, and `FlopCounterMode` has no formula for the oneDNN operator.
        is_supported = x.is_cpu and x.dtype == torch.float32 and len(x) > 1 and torch.backends.mkldnn.is_available()
        if not (is_inference and is_supported):
            return super().forward(x)
        output: Tensor = torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, "none", [], "")
        return output
