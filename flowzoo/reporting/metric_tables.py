"""Metric tables as text. Only results with the same protocol are ranked against each other."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from flowzoo.evaluation.metric_specs import METRIC_SPECS, MetricSpec, get_metric_spec

RANKING_METRICS = ("fid", "fd", "image_to_text", "zero_shot")  # in order of preference
ResultRow = Mapping[str, Any]  # from `EvaluationResult.to_row`


def format_number(value: Any) -> str:
    """Format a float with four significant digits, None as an empty string, and any other value with `str`."""
    if not isinstance(value, float):
        return "" if value is None else str(value)
    return f"{value:.0f}" if abs(value) >= 1e4 else f"{value:.4g}"


def format_protocol(protocol: Mapping[str, Any]) -> str:
    """Format the entries that are not None as `name=value` pairs."""
    return ", ".join(f"{name}={format_number(value)}" for name, value in protocol.items() if value is not None)


def list_metrics(*rows: Mapping[str, Any]) -> list[MetricSpec]:
    """Return the specs of the metrics in `rows`: registered ones first, and without standard deviations."""
    keys = dict.fromkeys(key for row in rows for key, value in row.items() if isinstance(value, float | int))
    ordered_keys = {key: None for key in METRIC_SPECS if key in keys} | keys
    return [get_metric_spec(key) for key in ordered_keys if not key.endswith("_std")]


def get_protocol_key(protocol: Mapping[str, Any]) -> tuple[Any, ...]:
    """Return the protocol entries that two results must share to be ranked together."""
    # Guidance is the variable under comparison, and an adaptive solver's NFE depends on the model.
    ignored_names = {"guidance", "nfe"} if protocol.get("steps") is None else {"guidance"}
    return tuple((name, value) for name, value in protocol.items() if name not in ignored_names)


def compute_ranking_cost(row: ResultRow) -> float:
    """Return the row's first ranking metric, or else its first metric, with the sign for which lower is better."""
    specs = [*(get_metric_spec(key) for key in RANKING_METRICS if key in row), *list_metrics(row)]
    return specs[0].to_cost(row[specs[0].key]) if specs else 0.0


def build_ranked_table(rows: Sequence[ResultRow]) -> tuple[list[list[str]], list[str]]:
    """Return a header and rows of text, best first within each protocol, and notes that state the protocols."""
    groups: dict[tuple[Any, ...], list[ResultRow]] = defaultdict(list)
    for row in rows:
        groups[get_protocol_key(row["protocol"])].append(row)
    protocols = [row["protocol"] for row in rows]
    names = dict.fromkeys(name for protocol in protocols for name in protocol)
    varying_names = [name for name in names if len({protocol.get(name) for protocol in protocols}) > 1]
    specs = list_metrics(*rows)
    table = [["rank", "source", *varying_names, *(spec.title for spec in specs)]]
    for group in groups.values():
        for rank, row in enumerate(sorted(group, key=compute_ranking_cost), start=1):
            values = [*(row["protocol"].get(name) for name in varying_names), *(row.get(spec.key) for spec in specs)]
            table.append([str(rank) if len(group) > 1 else "", row["source"], *map(format_number, values)])
    common_protocol = {name: value for name, value in protocols[0].items() if name not in varying_names}
    notes = [f"Protocol: {format_protocol(common_protocol)}."]
    if len(groups) > 1:
        notes.append(
            f"Rows that differ in {', '.join(varying_names)} follow different protocols and are not ranked together."
        )
    if all(len(group) == 1 for group in groups.values()):
        table = [row[1:] for row in table]
    return table, notes
