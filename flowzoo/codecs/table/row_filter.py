"""Conditional sampling with `where`: a token mask for the generator, and a rejection test for decoded rows."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from flowzoo.codecs.table.columns import PIIColumn
from flowzoo.utils.errors import FlowzooError

if TYPE_CHECKING:  # `flowzoo data inspect` reads a table without torch.
    from torch import Tensor

    from flowzoo.codecs.table.codec import TableCodec


class RowFilter:
    """Selects the rows that satisfy the codec's constraints and have the values in `where`.

    Attributes:
        targets: The required value of each column in `where`, by column index.
        token_masks: For each tokenizer, the tokens that can decode to the required values.
    """

    def __init__(self, codec: "TableCodec", where: Mapping[Any, Any]) -> None:
        if not isinstance(where, Mapping) or not all(map(pd.api.types.is_scalar, where.values())):
            raise FlowzooError(
                f"`where` must map each column to one value, as in {{'country': 'Peru'}}, got {where!r}."
            )
        self.codec = codec
        self.targets: dict[int, float] = {}
        self.token_masks = [np.ones(len(entry["counts"]), bool) for entry in codec.vocabulary]
        for name, cell in where.items():
            self._add_target(name, cell)

    def _add_target(self, name: object, cell: object) -> None:
        codec, index = self.codec, self.codec.get_column_index(name)
        column = codec.columns[index]
        if isinstance(column, PIIColumn):
            raise FlowzooError(f"`where` cannot filter by '{name}': the column is PII ({column.kind}).")
        if codec.get_derived_column(index):
            raise FlowzooError(f"`where` cannot filter by '{name}': the column is computed from other columns.")
        self.targets[index] = column.parse_scalar(cell)
        values = column.to_variables(np.array([self.targets[index]]))
        for variable, value in enumerate(values, start=codec.variable_columns.index(index)):
            tokenizer, mask = next(
                pair for pair in zip(codec.tokenizers, self.token_masks, strict=True) if variable in pair[0].variables
            )
            if not (matching_tokens := tokenizer.match_tokens(variable, value[0])).any():
                raise FlowzooError(
                    f"Too few rows of the training data had {name}={cell} (see data.min_count). "
                    "`where` accepts a category, or a frequent number."
                )
            mask &= matching_tokens
            if not mask.any():
                raise FlowzooError(f"{name}={cell} never occurs together with the other values in `where`.")

    @property
    def condition(self) -> "dict[str, Tensor]":
        """The generator's condition: a mask over the tokens of all tokenizers, or nothing if `where` is empty."""
        import torch

        return {"allowed": torch.from_numpy(np.concatenate(self.token_masks))} if self.targets else {}

    def match_rows(self, values: np.ndarray) -> np.ndarray:
        """Return a mask of the rows to keep, for decoded `values` of shape (rows, columns)."""
        is_match = self.codec.mark_valid_rows(values)
        for index, target in self.targets.items():
            is_match &= np.isnan(values[:, index]) if np.isnan(target) else values[:, index] == target
        return is_match
