"""CUDA graphs: one launch replays all the kernels of a function, so the host no longer limits a fast GPU."""

import gc
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

WARMUP_CALL_COUNT = 3  # for lazy state, compilation and cuDNN's autotuning


class GraphedFunction:
    """Calls `function` eagerly a few times, then captures it as a CUDA graph and replays that.

    Arguments and results are tensors in nested containers. Calls whose shapes or non-tensor arguments differ from the
    captured ones run eagerly, as do all calls of a function that synchronizes with the host. A replay runs no Python
    code of `function`. `generators` are the random generators that it uses besides the default one.
    """

    def __init__(
        self, function: Callable[..., Any], device: torch.device, generators: Sequence[torch.Generator] = ()
    ) -> None:
        self.function, self.generators, self.stream = function, generators, torch.cuda.Stream(device)
        self.reset()

    def reset(self) -> None:
        """Release the graph. Required whenever a tensor that `function` uses has been replaced."""
        self.graph: torch.cuda.CUDAGraph | None = None
        self.signature = self.static_inputs = self.static_outputs = None
        self.warmup_count, self.synchronizes = 0, False

    def __call__(self, *inputs: Any) -> Any:
        leaves, structure = tree_flatten(inputs)
        signature: Any = structure, [(leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        if self.graph is None and signature != self.signature:
            self.signature, self.warmup_count = signature, 0
        if self.synchronizes or signature != self.signature:
            return self.function(*inputs)
        if self.warmup_count < WARMUP_CALL_COUNT:
            return self.run_warmup_call(inputs)
        self.graph = self.graph or self.capture_graph(inputs)
        for static, leaf in zip(tree_leaves(self.static_inputs), leaves, strict=True):
            if isinstance(static, Tensor):
                static.copy_(leaf)
        self.graph.replay()
        return tree_map_only(Tensor, Tensor.clone, self.static_outputs)

    def run_warmup_call(self, inputs: tuple[Any, ...]) -> Any:
        """Run on the capture stream, which needs its own library workspaces."""
        self.warmup_count += 1
        caller_stream = torch.cuda.current_stream(self.stream.device)
        self.stream.wait_stream(caller_stream)
        with torch.cuda.stream(self.stream):
            is_last = self.warmup_count == WARMUP_CALL_COUNT
            outputs = self.detect_synchronization(inputs) if is_last else self.function(*inputs)
        caller_stream.wait_stream(self.stream)
        return outputs

    def detect_synchronization(self, inputs: tuple[Any, ...]) -> Any:
        """Call `function`, and record whether it synchronizes: a failed capture leaves CUDA's generators unusable."""
        previous_mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode(previous_mode or "warn")
            try:
                outputs = self.function(*inputs)
            finally:
                torch.cuda.set_sync_debug_mode(previous_mode)
        self.synchronizes = any("called a synchronizing" in str(warning.message) for warning in caught or ())
        return outputs

    def capture_graph(self, inputs: tuple[Any, ...]) -> torch.cuda.CUDAGraph:
        graph, self.static_inputs = torch.cuda.CUDAGraph(), tree_map_only(Tensor, Tensor.clone, inputs)
        for generator in self.generators:
            graph.register_generator_state(generator)
        gc.collect()  # Destroying an unreachable graph during a capture would invalidate the capture.
        with torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"):
            self.static_outputs = self.function(*self.static_inputs)
        return graph
