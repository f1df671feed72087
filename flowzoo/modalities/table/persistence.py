"""Stores a DataFrame that a run trains on."""

from pathlib import Path

import pandas as pd

from flowzoo.codecs.space import Space
from flowzoo.codecs.table.codec import TableCodec
from flowzoo.config.schema import DataConfig
from flowzoo.modalities.in_memory import persist_data
from flowzoo.modalities.table.redaction import redact_frame


def persist_redacted_frame(frame: pd.DataFrame, config: DataConfig, parent_space: Space | None) -> Path:
    """Write `frame` without the values of its PII columns. A parent model's codec determines those columns."""
    codec = parent_space.codec if parent_space and isinstance(parent_space.codec, TableCodec) else None
    return persist_data(redact_frame(frame, config.model_dump(exclude_none=True), codec))
