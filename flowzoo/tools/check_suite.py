"""The YAML file of `flowzoo check`: prompt templates that expand into test cases."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, ValidationError, model_validator

from flowzoo.config.schema import ConfigSection, PositiveInt, UnitInterval
from flowzoo.config.yaml_files import read_yaml
from flowzoo.utils.errors import FlowzooError

SLOT_PATTERN = re.compile(r"\{\s*([^{}]*?)\s*\}")
MAX_CASE_COUNT = 10_000
REQUIRED_KEYS = {"minimum": ("among",), "invariance": ("changed", "among"), "direction": ("changed", "towards")}


def fill_template(template: str, values: Mapping[str, str]) -> str:
    """Replace each `{slot}` in `template` by its entry in `values`."""
    return SLOT_PATTERN.sub(lambda match: values[match[1]], template)


class BehavioralTest(ConfigSection):
    """One entry of a suite's `tests`."""

    name: str
    kind: Literal["minimum", "invariance", "direction"]
    prompt: str
    changed: str | None = None
    among: str | None = None
    expect: str | None = None
    towards: str | None = None
    max_failures: UnitInterval | None = None

    @model_validator(mode="after")
    def validate_keys(self) -> Self:
        for key in ("changed", "among", "towards"):
            is_required = key in REQUIRED_KEYS[self.kind]
            if (getattr(self, key) is None) == is_required:
                raise ValueError(f"a test of the kind '{self.kind}' {'needs' if is_required else 'takes no'} '{key}'")
        if self.expect and self.is_directional:
            raise ValueError("a test of the kind 'direction' takes no 'expect'")
        if self.among and self.among not in SLOT_PATTERN.findall(self.expect or self.prompt):
            raise ValueError(f"'among' must name a slot of '{self.expect or self.prompt}', got '{self.among}'")
        return self

    @property
    def is_directional(self) -> bool:
        return self.towards is not None

    @property
    def slots(self) -> list[str]:
        templates = (self.prompt, self.changed, self.expect, self.towards)
        return list(dict.fromkeys(slot for template in templates for slot in SLOT_PATTERN.findall(template or "")))


class Suite(ConfigSection):
    """The content of a suite file."""

    scorer: str | None = None
    samples: Annotated[PositiveInt, Field(le=1024)] = 8
    max_failures: UnitInterval = 0.2
    slots: dict[str, Annotated[list[str], Field(min_length=1)]] = Field(default_factory=dict)
    tests: Annotated[list[BehavioralTest], Field(min_length=1)]

    @model_validator(mode="after")
    def validate_slots(self) -> Self:
        for test in self.tests:
            if unknown_slots := [slot for slot in test.slots if slot not in self.slots]:
                raise ValueError(f"the test '{test.name}' uses {{{unknown_slots[0]}}}, which 'slots' does not list")
            if test.among and len(set(self.slots[test.among])) < 2:
                raise ValueError(f"the test '{test.name}' chooses among '{test.among}', which needs two values or more")
            if (case_count := math.prod(len(self.slots[slot]) for slot in test.slots)) > MAX_CASE_COUNT:
                raise ValueError(f"the test '{test.name}' has {case_count:,} cases; the limit is {MAX_CASE_COUNT:,}")
        return self

    def iterate_cases(self, test: BehavioralTest) -> Iterator[dict[str, str]]:
        """Yield every combination of values of the slots that `test` uses."""
        for values in itertools.product(*(self.slots[slot] for slot in test.slots)):
            yield dict(zip(test.slots, values, strict=True))


def load_suite(path: Path) -> Suite:
    """Read and validate a suite file."""
    if not path.is_file():
        raise FlowzooError(f"The suite {path} does not exist.")
    try:
        return Suite.model_validate(read_yaml(path))
    except ValidationError as error:
        is_unquoted = any(detail["type"] == "string_type" for detail in error.errors())
        hint = ["Numbers, and text that starts with {, need quotes."] if is_unquoted else []
        lines = (
            f"{'.'.join(map(str, detail['loc'])) or 'the file'}: {detail['msg'].removeprefix('Value error, ')}"
            for detail in error.errors()[:5]
        )
        raise FlowzooError("\n  ".join([f"{path} is not a valid suite.", *lines, *hint])) from None
