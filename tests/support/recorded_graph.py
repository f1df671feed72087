"""A CPU substitute for a CUDA graph. Like a real one, it replays operators on fixed tensors and runs no Python code."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from flowzoo.methods import step_graph
from flowzoo.training.cuda_graph import GraphedFunction


class RecordedGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations, self.has_run = [], False

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        assert "_local_scalar" not in str(operator) and "nonzero" not in str(operator), "host synchronization"
        outputs = operator(*arguments, **options or {})
        if operator.namespace == "aten" and not operator.is_view and torch.Tag.inplace_view not in operator.tags:
            arguments, options, aliases = tree_map_only(torch.Tensor, torch.detach, (arguments, options or {}, outputs))
            self.operations.append((operator, arguments, options, aliases))
        return outputs

    def replay(self):
        if not self.has_run:  # Unlike a capture, recording has executed the operators.
            self.has_run = True
            return
        for operator, arguments, options, outputs in self.operations:
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                for output, result in zip(
                    tree_leaves(outputs), tree_leaves(operator(*arguments, **options)), strict=True
                ):
                    if isinstance(output, torch.Tensor) and not (
                        operator._schema.is_mutable or output._is_zerotensor()
                    ):
                        output.copy_(result)


def simulate_cuda_graphs(monkeypatch):
    def run_warmup_call(graphed, inputs):
        graphed.warmup_count += 1
        return graphed.function(*inputs)

    def capture_graph(graphed, inputs):
        graphed.static_inputs = tree_map_only(torch.Tensor, torch.clone, inputs)
        with RecordedGraph() as graph:
            graphed.static_outputs = graphed.function(*graphed.static_inputs)
        return graph

    monkeypatch.setattr(step_graph, "GRAPH_DEVICE_TYPE", "cpu")
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: None)
    monkeypatch.setattr(GraphedFunction, "run_warmup_call", run_warmup_call)
    monkeypatch.setattr(GraphedFunction, "capture_graph", capture_graph)
