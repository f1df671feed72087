"""`flowzoo export`."""

from pathlib import Path

from flowzoo.interop.to_diffusers import write_pipeline
from flowzoo.interop.to_onnx import write_onnx
from flowzoo.models.sampling.sampler import Sampler
from flowzoo.utils.errors import FlowzooError, require_choice
from flowzoo.utils.outputs import require_new_path
from flowzoo.utils.progress import ProgressTask
from flowzoo.zoo.hub import upload_model
from flowzoo.zoo.lookup import format_model_name
from flowzoo.zoo.resolve import load

FORMATS = {"diffusers": ("label",), "onnx": (), "hub": ("public", "update")}  # the options specific to each format


@ProgressTask("Exporting")
def export(
    model: Sampler | str | Path,
    out: str | Path,
    *,
    format: str,
    steps: int | None = None,
    guidance: float | None = None,
    label: str | int | None = None,
    public: bool = False,
    update: bool = False,
) -> str:
    """Write a model as a diffusers pipeline or an ONNX file, or upload it to the Hugging Face Hub.

    Args:
        model: A loaded model, or any name that `load` accepts.
        out: A new path, or OWNER/NAME for the Hub.
        format: "diffusers", "onnx" or "hub".
        steps: Overrides the model's number of solver steps.
        guidance: Overrides the model's guidance scale.
        label: The one class that a diffusers pipeline generates.
        public: Create a public Hub repository instead of a private one.
        update: Allow a Hub repository that already contains files.

    Returns:
        The output path, or the pinned `hf:` name.
    """
    require_choice("format", format, FORMATS)
    for option, value in {"label": label, "public": public or None, "update": update or None}.items():
        if value is not None and option not in FORMATS[format]:
            raise FlowzooError(f"`{option}` does not apply to the format '{format}', got {value!r}.")
    path = Path(out).expanduser()
    if format != "hub":
        require_new_path(path)
    model = model if isinstance(model, Sampler) else load(model, device="cpu")
    solver = model.generator.default_sampling.solver if steps and model.sampling.is_adaptive else None
    model = model.with_sampling_config(solver, steps, guidance)
    if format == "hub":
        return upload_model(model, format_model_name(out), public, update)
    if format == "onnx":
        write_onnx(model, path)
    else:
        write_pipeline(model, path, label)
    return str(path)
