"""Describes the columns of a fitted codec for `flowzoo data inspect`, without any value that the codec omits."""

import numpy as np

from flowzoo.codecs.table.codec import TableCodec
from flowzoo.codecs.table.columns import CategoricalColumn, PIIColumn
from flowzoo.codecs.table.entity_counts import Entities
from flowzoo.codecs.table.rounding import compute_safe_bounds, infer_step
from flowzoo.modalities.table.schema.profile import join_notes
from flowzoo.utils.errors import format_list


def truncate_text(text: str, max_length: int = 24) -> str:
    """Truncate `text` to `max_length` characters, including an ellipsis."""
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def describe_relations(codec: TableCodec) -> dict[int, str]:
    """Return a note on each column that depends on other columns, by column index."""
    names, notes = codec.column_names, dict[int, str]()
    for tokenizer in codec.tokenizers:
        first, *others = (codec.variable_columns[variable] for variable in tokenizer.variables)
        notes |= {index: f"grouped with {names[first]}" for index in others if index != first}
    notes |= {binned.target: f"binned from {names[binned.source]}" for binned in codec.binned_columns}
    notes |= {upper: f"never before {names[lower]}" for lower, upper in codec.inequality_constraints}
    for derived in codec.derived_columns:
        sources = format_list(names[index] for index in derived.sources)
        comparison = "before" if codec.columns[derived.target].kind == "date" else "below"
        notes[derived.target] = f"never {comparison} {sources}" if derived.has_residual else f"computed from {sources}"
    return notes


def describe_entity_role(codec: TableCodec, name: str) -> str | None:
    """Return a note on the column `name` if it is part of the entity key."""
    key = codec.entity_key
    if name == key.id_column:
        return "identifies the entity"
    if name in key.static_columns:
        return "part of the entity key" if key.id_column is None else "constant per entity"
    return None


def describe_columns(codec: TableCodec, values: np.ndarray, min_count: int, entities: Entities) -> list[list[str]]:
    """Return a header row, and a row for each column."""
    rows, relations = [["column", "kind", "missing", "values"]], describe_relations(codec)
    for index, column in enumerate(codec.columns):
        column_values, kind = values[:, index], str(column.kind)
        if isinstance(column, PIIColumn):
            description = f"private, written as {column.format_values(np.zeros(1))[0]!r}"
        elif isinstance(column, CategoricalColumn):
            description = format_list((truncate_text(str(level)) for level in column.levels), 3)
        else:
            sentinels = np.array(codec.get_sentinels(index))
            non_sentinel_values = np.where(np.isin(column_values, sentinels), np.nan, column_values)
            low, high = column.format_values(
                np.array(compute_safe_bounds(non_sentinel_values, min_count, infer_step(non_sentinel_values), entities))
            )
            description = low if low == high else f"{low} to {high}"
            description += f", and exactly {format_list(column.format_values(sentinels), 3)}" if len(sentinels) else ""
            kind = "constant" if description == low else kind
        role = describe_entity_role(codec, str(column.name)) if entities is not None else None
        missing_fraction = np.isnan(column_values).mean()
        notes = join_notes(description, column.note, relations.get(index), role)
        rows.append([str(column.name), kind, f"{missing_fraction:.1%}" if missing_fraction else "", notes])
    return [["".join(char if char.isprintable() else " " for char in cell) for cell in row] for row in rows]
