"""The options that an evaluator without a feature extractor would ignore."""

import pytest

from flowzoo.evaluation.validator import ValidationOptions
from flowzoo.utils.errors import FlowzooError


@pytest.mark.parametrize(("name", "value"), [("features", "pixels"), ("precision", "bf16")])
def test_ignored_option_is_rejected(name, value):
    ValidationOptions(precision="32").reject_features("A table is scored on its columns")
    with pytest.raises(FlowzooError, match=f"`{name}` .* must not be set"):
        ValidationOptions(**{name: value}).reject_features("A table is scored on its columns")
