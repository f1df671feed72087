"""Downloading models from the Hugging Face Hub, and uploading them."""

import tempfile
from pathlib import Path

from flowzoo.interop.from_diffusers import WEIGHTS_STEM, get_component_directory, read_configs
from flowzoo.models.directory import CONFIG_FILE, WEIGHTS_FILE, write_model_directory
from flowzoo.models.redaction import redact_local_paths
from flowzoo.models.sampling.sampler import Sampler
from flowzoo.models.serialization import get_model_state, require_format
from flowzoo.utils.errors import FlowzooError
from flowzoo.utils.pipeline_families import find_pipeline_family
from flowzoo.utils.pretrained import (
    HUB_PREFIX,
    PIPELINE_INDEX,
    download_snapshot,
    parse_hub_name,
    read_json,
    translate_hub_errors,
)

CONFIG_FILES = [
    PIPELINE_INDEX,
    CONFIG_FILE,
    "scheduler_config.json",
    "unet/config.json",
    "scheduler/scheduler_config.json",
]
PIPELINE_WEIGHT_SUFFIXES = (
    [".safetensors*", "-*.safetensors"],
    [".bin"],
    [".fp16.safetensors"],
)  # in order of preference


def download_model(name: str) -> Path:
    """Return the model's directory in the Hub cache. The configs are validated before the weights are downloaded."""
    directory = download_snapshot(name, CONFIG_FILES)
    commit = directory.name  # The branch may advance between two requests.
    if find_pipeline_family(str(directory)):
        return directory  # Its components are downloaded on first use.
    if (directory / PIPELINE_INDEX).is_file():
        read_configs(directory, name)
        stem = (get_component_directory(directory, "unet") / WEIGHTS_STEM).relative_to(directory).as_posix()
        for suffixes in PIPELINE_WEIGHT_SUFFIXES:
            if any(download_snapshot(name, [stem + suffix for suffix in suffixes], commit).glob(f"{stem}*")):
                return directory
        raise FlowzooError(f"{name} has no weights for its U-Net. Choose another revision, or another model.")
    if not (directory / CONFIG_FILE).is_file() or "generator" not in (
        config := read_json(directory / CONFIG_FILE, name)
    ):
        raise FlowzooError(f"{name} contains neither a flowzoo model nor a diffusers pipeline. Choose another model.")
    require_format(config.get("format"), name)
    return download_snapshot(name, [CONFIG_FILE, WEIGHTS_FILE], commit)


def upload_model(model: Sampler, name: str, public: bool, update: bool) -> str:
    """Upload a model's files in one commit, and return the name that loads them."""
    import huggingface_hub

    repository, revision = parse_hub_name(name)
    if revision:
        raise FlowzooError(f"`out` must not name a revision, got @{revision}: models are uploaded to the main branch.")
    if local := [source for source in model.space.pretrained_sources.values() if not source.startswith(HUB_PREFIX)]:
        raise FlowzooError(
            f"The model refers to the local directory {local[0]}. Train it with an encoder from the Hub."
        )
    remedy = "Check the name and the connection, and log in with `hf auth login` and a token with write access."
    with tempfile.TemporaryDirectory() as temporary_directory:
        write_model_directory(redact_local_paths(get_model_state(model)), Path(temporary_directory))
        with translate_hub_errors(f"The upload to {repository} failed", remedy):
            api = huggingface_hub.HfApi()
            api.create_repo(repository, private=not public, exist_ok=True)
            repository_info = api.model_info(repository)  # An existing repository keeps its visibility.
            if not (public or repository_info.private):
                raise FlowzooError(f"{repository} exists and is public. Pass `public`, or choose another name.")
            if public and repository_info.private:
                raise FlowzooError(f"{repository} exists and is private. Omit `public`, or change its settings.")
            if not update and any(file.rfilename != ".gitattributes" for file in repository_info.siblings or ()):
                raise FlowzooError(f"{repository} already contains files. Pass `update` to overwrite them.")
            commit = api.upload_folder(
                repo_id=repository, folder_path=temporary_directory, commit_message="Upload a flowzoo model"
            )
    return f"{HUB_PREFIX}{repository}@{commit.oid}"
