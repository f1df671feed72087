"""A plugin that saves each rank's full gradients, and the number of gradient elements that it stores locally."""

GRADIENT_RECORDER_PLUGIN = """
import torch, flowzoo
from torch.distributed.tensor import DTensor

def record_gradients(self, optimizer):
    gradients = [p.grad for group in optimizer.param_groups for p in group["params"]]
    local_element_count = sum((g.to_local() if isinstance(g, DTensor) else g).numel() for g in gradients)
    full_gradients = [g.full_tensor() if isinstance(g, DTensor) else g for g in gradients]
    torch.save((full_gradients, local_element_count), f"gradient-{self.global_rank}.pt")

flowzoo.Method.on_before_optimizer_step = record_gradients
"""
