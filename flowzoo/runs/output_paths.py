"""The arguments of the output guard: the input paths of a command, and the detection of reports."""

import os
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from flowzoo.modalities.image.readers.files import is_hidden
from flowzoo.modalities.image.readers.idx import find_idx_file
from flowzoo.models.directory import ADAPTERS_FILE, CARD_FILE, CONFIG_FILE, WEIGHTS_FILE
from flowzoo.models.run_layout import RUN_FILES, is_run_directory
from flowzoo.models.sampling.sampler import Sampler
from flowzoo.utils.errors import FlowzooError
from flowzoo.utils.outputs import find_containing_input, get_file_status, guard_output_file, resolve_path
from flowzoo.zoo.lookup import TORCHCFM_SUFFIXES

ENCODER_KEYS = ("vae", "text_encoder")
MODEL_FILES = (CONFIG_FILE, WEIGHTS_FILE, ADAPTERS_FILE, CARD_FILE)
PUBLIC_SUBDIRECTORIES = ("cifar-10-batches-py", "celeba/img_align_celeba", "img_align_celeba")
REPORT_STYLE = b"<style>\nbody { font: 15px/1.5 system-ui, sans-serif; color: #1c2430;"


def list_data_files(path: str) -> list[object]:
    """Return the files that are read at `path`. The directory of a public data set may contain unrelated files."""
    if not os.path.isdir(path):  # noqa: PTH112 (Path.is_dir can raise PermissionError)
        return [path]
    idx_files = (find_idx_file(Path(path), content) for content in ("images", "labels"))
    subdirectories = (Path(path, name) for name in PUBLIC_SUBDIRECTORIES)
    return [part for part in (*idx_files, *subdirectories) if part and get_file_status(part)] or [path]


def get_data_paths(*models: Sampler) -> list[object]:
    """Return the paths of the data that `models` were trained on."""
    # A run stores its input paths as absolute paths. Importing the schema to list them would slow down sampling.
    values = [value for model in models for key, value in model.data_section.items() if key not in ENCODER_KEYS]
    paths = [value for value in values if isinstance(value, str) and Path(value).is_absolute()]
    return [file for path in paths for file in list_data_files(path)]


def get_model_inputs(*models: Sampler) -> list[object]:
    """Return the data, the encoders and the feature weights that `models` refer to."""
    encoders = [model.data_section.get(key) for model in models for key in ENCODER_KEYS]
    feature_weights = [model.metadata.features.get("weights") for model in models]
    return [*get_data_paths(*models), *encoders, *feature_weights]


def list_model_files(directory: Path) -> list[Path]:
    """Return the paths that belong to a run or a model directory. The list is empty for any other path."""
    names = RUN_FILES if is_run_directory(directory) else MODEL_FILES if (directory / WEIGHTS_FILE).is_file() else ()
    return [directory / name for name in names]


def list_protected_paths(out: Path, inputs: Iterable[object]) -> list[object]:
    """Return `inputs` and the files of any model at `out`. Other files in a model's directory are not protected."""
    target = resolve_path(out)
    paths = [
        Path(path).expanduser() for path in inputs if isinstance(path, str | Path) and path and get_file_status(path)
    ]
    return [
        *(file for path in paths for file in list_model_files(path) or [path]),
        *(file for parent in target.parents[:3] for file in list_model_files(parent)),
        *[target] * (target.suffix in (".ckpt", ".safetensors", *TORCHCFM_SUFFIXES)),
    ]


def require_outside_images(out: Path, data_paths: Iterable[object]) -> None:
    """Reject an `out` whose images would be read as part of a data set."""
    target = resolve_path(out)
    directory = find_containing_input(target, data_paths)
    if directory is None or not directory.is_dir():
        return
    for path in (target, *target.parents):
        if path.exists() and path.samefile(directory):
            raise FlowzooError(
                f"{out} is inside {directory}, the model's training data, where samples would be read as examples. "
                "Choose another `out`."
            )
        if is_hidden(path.name) or is_run_directory(path):
            return


def is_report(path: Path) -> bool:
    """Recognize a report by the template's text. A report that a browser or an editor rewrote does not match."""
    if path.suffix.lower() not in (".html", ".htm"):
        return False
    content = path.read_bytes().replace(b"\r\n", b"\n")
    return (
        content.startswith(b"<!doctype html>\n") and REPORT_STYLE in content and content.endswith(b"</body>\n</html>")
    )


def guard_report(
    report: str | Path | None, inputs: Iterable[object], overwrite: bool | None = None, parameter_name: str = "report"
) -> AbstractContextManager[Path | None]:
    """Guard the output file `report`, if it is set. `option` is the parameter name in error messages."""
    if not report:
        return nullcontext()
    return guard_output_file(
        Path(report),
        "report",
        list_protected_paths(Path(report), inputs),
        parameter=parameter_name,
        overwrite=overwrite,
        is_unrecorded_output=is_report,
    )
