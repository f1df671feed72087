"""The Markdown card of a model.

`save` detects a user's edits by comparing a card with a regenerated one, so a change of the text marks older cards
as edited.
"""

from pathlib import Path
from typing import Any

from flowzoo.codecs.space import Space
from flowzoo.generators.base import StoredModule
from flowzoo.models.serialization import parse_metadata
from flowzoo.utils.registry import generator_types


def format_field(value: Any) -> str:
    """Format a value on one line. A dict becomes a list of `key=value`."""
    if isinstance(value, dict):
        items = ((key, f"{item:.4g}" if isinstance(item, float) else item) for key, item in value.items())
        value = ", ".join(f"{key}={item}" for key, item in items if item is not None)
    return " ".join(str(value or "").splitlines())


def format_card(state: dict[str, Any]) -> str:
    """Return the card of the model `state`."""
    space, metadata = Space.from_state(state["space"]), parse_metadata(state)
    module_class: type[StoredModule] = generator_types.get(state["generator"]["kind"])
    # The nested configuration of an imported network is too long to list.
    network = {key: value for key, value in metadata.network.items() if not isinstance(value, dict)}
    has_network = any(name.startswith("net.") for name in state["weights"])
    column_names = space.codec.column_names
    fields = {
        "generator": state["generator"],
        "network": network or ("the user's own" if has_network else None),
        "stored values": f"{sum(value.numel() for value in state['weights'].values()):,}",
        "step": metadata.step,
        "EMA decay": metadata.ema_decay,
        "text encoder": space.pretrained_sources.get("text_encoder"),
        "VAE": space.pretrained_sources.get("vae"),
        "fine-tuned from": metadata.init.get("model"),
        "teacher": metadata.teacher,
        "trained against": ", ".join(metadata.training_features),
        "soup": metadata.soup,
        "source": metadata.source,
        "data": Path(metadata.data["path"]).name if metadata.data.get("path") else metadata.data.get("name"),
        "credit": metadata.credit,
        "licence": metadata.licence,
        "recipe": metadata.recipe,
        "example shape": None if column_names else " × ".join(map(str, space.example_codec.shape)),
        "columns": ", ".join(column_names),
        "labels": ", ".join(space.labels),
        "sampling": state["sampling"] if module_class.sampling_options else None,
        "with guidance": metadata.distilled_guidance,
        "scores": metadata.scores,
        "protocol": metadata.protocol,
    }
    # An indented code block, so that labels and file names are not interpreted as Markdown.
    lines = [f"    {name + ':':<17}{text}" for name, value in fields.items() if (text := format_field(value))]
    usage = module_class.format_usage("MODEL", space)
    return "\n".join([f"# A flowzoo {module_class.kind} model", "", *lines, "", "To sample:", "", f"    {usage}", ""])
