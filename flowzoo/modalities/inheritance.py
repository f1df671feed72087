"""The `data` keys that a run inherits from its teacher or init model."""

from typing import Any

from flowzoo.config.fields import Inheritance
from flowzoo.config.schema import DataConfig
from flowzoo.modalities.lookup import get_modality
from flowzoo.models.sampling.sampler import Sampler
from flowzoo.utils.errors import FlowzooError


def select_inherited_keys(stored: dict[str, Any], schema: type[DataConfig], is_teacher: bool) -> dict[str, Any]:
    """Return the keys of a parent's `data` section that also apply to data at another path."""
    names = schema.list_annotated_keys(Inheritance.ALWAYS, Inheritance.FIXED)
    names += schema.list_annotated_keys(Inheritance.TEACHER) if is_teacher else []
    inherited = {name: stored[name] for name in names if name in stored}
    # A fraction reproduces the teacher's split if its data has only moved. A path may no longer exist.
    if isinstance(inherited.get("holdout"), str):
        del inherited["holdout"]
    return inherited


def inherit_data(config: DataConfig, model: Sampler, is_teacher: bool) -> DataConfig:
    """Return `config` with its unset keys taken from `model`, a teacher or an init model.

    If `config` names data, only the fields that are annotated with an `Inheritance` are taken.
    """
    modality, inherited = get_modality(model.space), dict(model.metadata.data)
    schema, overrides = modality.get_config_class(), config.model_dump(exclude_none=True)
    for name in schema.list_annotated_keys(Inheritance.NEVER):
        inherited.pop(name, None)
    if config.name or config.path:
        inherited = select_inherited_keys(inherited, schema, is_teacher)
        inherited |= {} if is_teacher else modality.get_finetuning_options(model.space)
    inherited |= model.space.pretrained_sources
    for name in schema.list_annotated_keys(Inheritance.FIXED):
        expected = inherited.get(name, schema.model_fields[name].default)
        if overrides.get(name, expected) != expected:
            raise FlowzooError(
                f"data.{name} cannot change: the {'teacher' if is_teacher else 'init model'} has {expected!r}, "
                f"got {overrides[name]!r}."
            )
    return DataConfig(**inherited | overrides)
