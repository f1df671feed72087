"""Frozen networks that a model references instead of storing: a directory, or `hf:OWNER/NAME[@REVISION]`."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from flowzoo.utils.errors import FlowzooError, summarize_exception
from flowzoo.utils.files import hash_file, hash_values

HUB_PREFIX, PIPELINE_INDEX = "hf:", "model_index.json"


def parse_hub_name(name: str) -> tuple[str, str | None]:
    """Return the repository and the revision of `hf:OWNER/NAME[@REVISION]`."""
    if not (match := re.fullmatch(r"(\w[\w.-]*/\w[\w.-]*)(?:@(\S+))?", name.removeprefix(HUB_PREFIX))):
        raise FlowzooError(f"'{name}' is not a Hub repository. Expected OWNER/NAME, as in hf:google/ddpm-cifar10-32.")
    return match[1], match[2]


@contextmanager
def translate_hub_errors(problem: str, remedy: str) -> Iterator[None]:
    """Raise FlowzooError with `problem` and `remedy` for an I/O, HTTP or Hub client error in the block."""
    try:
        yield
    except Exception as error:
        # The client propagates the errors of its HTTP library, which depends on the client's version.
        if not (isinstance(error, OSError) or type(error).__module__.startswith(("huggingface_hub", "http"))):
            raise
        raise FlowzooError(f"{problem}: {summarize_exception(error)}\n{remedy}") from error


def download_snapshot(
    name: str, patterns: Sequence[str], revision: str | None = None, ignore_patterns: Sequence[str] = ()
) -> Path:
    """Download the files that match `patterns`. Return their directory in the Hub cache, whose name is the commit."""
    import huggingface_hub
    from huggingface_hub.utils import tqdm

    class DelayedProgressBar(tqdm):
        """Stays hidden during a cache lookup, which takes under two seconds."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"delay": 2})

    repository, named_revision = parse_hub_name(name)
    remedy = "Check the name and the connection. A private model requires `hf auth login`."
    with translate_hub_errors(f"{name} cannot be downloaded", remedy):
        try:
            snapshot = huggingface_hub.snapshot_download(
                repository,
                revision=revision or named_revision,
                allow_patterns=list(patterns),
                ignore_patterns=list(ignore_patterns) or None,
                tqdm_class=DelayedProgressBar,
            )
        except huggingface_hub.errors.GatedRepoError as error:
            login = ", and log in with `hf auth login`" if error.response.status_code == 401 else ""
            raise FlowzooError(
                f"{name} is gated. Accept its license or request access at "
                f"{huggingface_hub.constants.ENDPOINT}/{repository}{login}."
            ) from error
    return Path(snapshot)


def format_pinned_name(name: str, snapshot_directory: Path) -> str:
    """Return `name` with the commit of `snapshot_directory` as its revision."""
    return f"{HUB_PREFIX}{parse_hub_name(name)[0]}@{snapshot_directory.name}"


@cache
def download_config_files(name: str) -> Path:
    """Download a repository's top-level configuration once per process, so that all components use one commit."""
    return download_snapshot(name, [PIPELINE_INDEX, "config.json"])


def fetch_config_directory(name: str) -> Path:
    """Return the directory with the top-level configuration files of `name`. It may contain no weights."""
    return download_config_files(name) if name.startswith(HUB_PREFIX) else Path(name).expanduser()


@cache
def download_component(name: str, component: str) -> Path:
    """Download a model, or one `component` of a pipeline, and return the snapshot directory."""
    snapshot_directory = download_config_files(name)
    prefix = f"{component}/" if (snapshot_directory / PIPELINE_INDEX).exists() else ""
    patterns = [f"{prefix}*.{suffix}" for suffix in ("json", "txt", "model", "safetensors")]
    return download_snapshot(name, patterns, snapshot_directory.name, ["*.fp16*", "onnx/*", "openvino/*"])


def locate_component(name: str, component: str) -> tuple[str, Path]:
    """Return the pinned name and the directory of a model, or of the `component` of a pipeline."""
    root = download_component(name, component) if name.startswith(HUB_PREFIX) else Path(name).expanduser().resolve()
    directory = root / component if (root / PIPELINE_INDEX).exists() else root
    if not directory.is_dir():
        raise FlowzooError(f"{directory} does not exist. Expected a directory, or hf:OWNER/NAME for a Hub model.")
    return format_pinned_name(name, root) if name.startswith(HUB_PREFIX) else str(root), directory


@cache
def hash_file_version(path: Path, mtime_ns: int) -> str:
    """Return the hash of a file. `mtime_ns` invalidates the cached value."""
    return hash_file(path)


def pin_component(name: str, component: str) -> tuple[str, str]:
    """Return the pinned name of a network, and the hash of its weights if it is local, or else an empty string."""
    source, directory = locate_component(name, component)
    paths = [] if name.startswith(HUB_PREFIX) else sorted(directory.glob("*.safetensors"))
    return source, hash_values(*(hash_file_version(path, path.stat().st_mtime_ns) for path in paths))[
        :16
    ] if paths else ""


def load_component(model_class: Any, name: str, component: str, weights_hash: str, **options: Any) -> Any:
    """Load a network that `pin_component` identified, as a frozen diffusers or transformers `model_class`."""
    if weights_hash and pin_component(name, component)[1] != weights_hash:
        raise FlowzooError(f"The weights in {name} are not those that the model was trained with. Restore them.")
    problem = f"{name} cannot be read as {model_class.__name__}"
    try:
        network, loading_info = model_class.from_pretrained(
            locate_component(name, component)[1], use_safetensors=True, output_loading_info=True, **options
        )
    except (OSError, ValueError, RuntimeError, TypeError) as error:
        raise FlowzooError(f"{problem}: {summarize_exception(error)}") from error
    # `from_pretrained` initializes missing weights randomly.
    if missing_keys := [key for key in loading_info["missing_keys"] if "pooler" not in key]:
        raise FlowzooError(f"{problem}: it lacks weights, such as {missing_keys[0]}.")
    return network.eval().requires_grad_(False)


def read_json(path: Path, source: object) -> dict[str, Any]:
    """Return the JSON object in `path`. Errors name the model `source`."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise FlowzooError(f"The {path.name} of {source} cannot be read: {summarize_exception(error)}") from error
