"""Exports an image generator, with all solver steps unrolled, as one ONNX graph from noise to uint8 pixels."""

import copy
import json
import logging
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from flowzoo.codecs.pixels import Pixels
from flowzoo.models.sampling.sampler import Sampler
from flowzoo.nets.experts import MixtureOfExperts
from flowzoo.utils.errors import FlowzooError, require_extra, summarize_exception
from flowzoo.utils.files import write_atomically

MAX_STEPS = 100


class SamplingGraph(nn.Module):
    """Maps noise and optional labels to uint8 images of shape (batch, height, width, channels)."""

    def __init__(self, model: Sampler) -> None:
        super().__init__()
        self.generator, self.sampling = copy.deepcopy(model.generator.require_generator()).cpu(), model.sampling
        self.null = model.space.build_null_condition(1)

    def forward(self, noise: Tensor, label: Tensor | None = None) -> Tensor:
        x = self.generator.generate(noise, {} if label is None else {"label": label}, self.null, self.sampling)
        return ((x + 1) * 127.5).round().clamp(0, 255).to(torch.uint8).permute(0, 2, 3, 1)


def require_exportable(model: Sampler) -> None:
    """Raise FlowzooError if `model` cannot be exported to ONNX."""
    model.generator.require_generator()
    model.space.require_codec(Pixels, "ONNX export")
    if model.space.takes_vectors:
        raise FlowzooError("ONNX export supports class labels, but no prompts or continuous conditions.")
    if model.sampling.is_adaptive or model.sampling.steps > MAX_STEPS:
        raise FlowzooError(
            f"ONNX export requires a fixed-step solver with at most {MAX_STEPS} steps, got {model.sampling.solver} "
            f"with {model.sampling.steps}. Set `steps`, or distill the model first: flowzoo train distill teacher=MODEL"
        )
    if any(isinstance(layer, MixtureOfExperts) for layer in model.generator.modules()):
        raise FlowzooError("A mixture of experts cannot be exported to ONNX: its shapes depend on the data.")
    require_extra("onnx", "ONNX export", "onnx", "onnxscript")


def write_onnx(model: Sampler, path: Path) -> None:
    """Write `model` to the ONNX file `path`, with a dynamic batch size."""
    require_exportable(model)
    from onnxscript import optimizer

    inputs = {"noise": torch.zeros(2, *model.noise_shape)} | model.space.build_null_condition(2)
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    try:
        with warnings.catch_warnings(action="ignore"):  # The warnings and logs concern torch's internals.
            logger.setLevel(logging.ERROR)
            program = torch.onnx.export(
                SamplingGraph(model).eval(),
                tuple(inputs.values()),
                input_names=list(inputs),
                output_names=["images"],
                dynamic_shapes={name: {0: "batch"} for name in inputs},
                optimize=False,  # Its pattern search takes twice as long as the export, with no benefit here.
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise FlowzooError(
            f"torch cannot export this network: {summarize_exception(error.__cause__ or error)}"
        ) from error
    finally:
        logger.setLevel(level)
    assert program is not None
    optimizer.fold_constants(program.model)  # This halves the load time of the file.
    optimizer.remove_unused_nodes(program.model)
    graph = program.model.graph
    if any(isinstance(value.shape[0], int) for value in graph.inputs if value.shape):
        raise FlowzooError("This network fixes the batch size when it is traced. Replace len(x) by x.shape[0] in it.")
    for node in graph.all_nodes():
        node.metadata_props.clear()  # They contain stack traces with local paths.
    program.model.metadata_props["labels"] = json.dumps(model.labels)
    program.model.metadata_props["training_features"] = json.dumps(model.metadata.training_features)
    with write_atomically(path) as partial:
        program.save(partial, external_data=False)
