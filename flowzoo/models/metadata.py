"""The provenance and metrics that are stored with a model."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self


@dataclass
class ModelMetadata:
    """Provenance and metrics of a model. Each field name is a top-level key of `config.json`.

    Attributes:
        network: The network's registry name and options. Empty for an unregistered network.
        step: The number of training steps. 0 for an imported model or a soup.
        minutes: The training time.
        batch_size: The global training batch size.
        ema_decay: The decay of these EMA weights, if they were selected from several.
        data: The `data` section of the training recipe.
        data_version: The version of the preprocessing and splitting rules.
        training_rows: A hash of the training examples.
        validation_rows: A hash of the validation examples.
        init: The `model` name and `weights` hash that fine-tuning started from.
        teacher: The source of a distilled model's teacher.
        distilled_guidance: The guidance scale that was distilled into the weights.
        source: The pinned Hub name or pipeline that the model was loaded from.
        features: The `name` and `weights` of the feature extractor that evaluated the model in training.
        training_features: The name and the weights hash of each pretrained network that this model or one of its
            ancestors was trained against. None of them may score it.
        scores: The model's metrics.
        real_scores: The same metrics for real data.
        protocol: The settings under which `scores` were computed.
        soup: The method and ingredients of a weight average.
        credit: The attribution of the training data.
        licence: The license of the data or weights.
        recipe: The command or paper that produced the model.
        extra: Stored keys that this version does not define. They are written back unchanged.
    """

    network: dict[str, Any] = field(default_factory=dict)
    step: int = 0
    minutes: float = 0.0
    batch_size: int | None = None
    data: dict[str, Any] = field(default_factory=dict)
    data_version: int | None = None
    training_rows: str | None = None
    validation_rows: str | None = None
    init: dict[str, Any] = field(default_factory=dict)
    teacher: str | None = None
    distilled_guidance: float | None = None
    source: str | None = None
    features: dict[str, Any] = field(default_factory=dict)
    training_features: dict[str, str] = field(default_factory=dict)
    scores: dict[str, float] = field(default_factory=dict)
    real_scores: dict[str, float] = field(default_factory=dict)
    protocol: dict[str, Any] = field(default_factory=dict)
    soup: dict[str, Any] = field(default_factory=dict)
    credit: str | None = None
    licence: str | None = None
    recipe: str | None = None
    ema_decay: float | None = None
    extra: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Parse stored keys. A null value selects the default, and unknown keys go to `extra`."""
        known = {key: value for key, value in stored.items() if key in STORED_KEYS and value is not None}
        if "training_rows" in stored:  # Version 1 stored this key, possibly as null, but no `data_version`.
            known.setdefault("data_version", 1)
        return cls(**known, extra={key: value for key, value in stored.items() if key not in STORED_KEYS})

    def to_dict(self) -> dict[str, Any]:
        """Return the keys to store, omitting fields that are None or empty."""
        values = {key: getattr(self, key) for key in STORED_KEYS}
        return self.extra | {key: value for key, value in values.items() if value not in (None, {})}

    def inherit_training_features(self, *parents: "ModelMetadata") -> None:
        """Add the training features of the models that this one is derived from."""
        for parent in parents:
            self.training_features = parent.training_features | self.training_features

    def merge_stored_keys(self, stored: Mapping[str, Any]) -> Self:
        """Return a copy in which the keys of `stored` replace the current values."""
        return self.from_dict({**self.to_dict(), **stored})


STORED_KEYS = tuple(definition.name for definition in fields(ModelMetadata) if definition.name != "extra")
