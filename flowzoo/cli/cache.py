"""`flowzoo cache info` and `flowzoo cache prune`."""

import json
from typing import Annotated

from typer import Option

from flowzoo.cli.output import print_result
from flowzoo.utils.text import format_table


def format_bytes(byte_count: int) -> str:
    """Return `byte_count` in decimal GB or MB."""
    return f"{byte_count / 1e9:,.1f} GB" if byte_count >= 1e9 else f"{byte_count / 1e6:,.1f} MB"


def show_cache_info(as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False) -> None:
    """Show the cache's directory, size limit and contents."""
    from flowzoo.utils.cache import summarize_cache

    summary = summarize_cache()
    if as_json:
        return print_result(json.dumps(summary))
    rows = [[kind, f"{row['entries']:,}", format_bytes(row["bytes"])] for kind, row in summary["kinds"].items()]
    usage = f"{format_bytes(summary['bytes'])} used, limit {format_bytes(summary['limit_bytes'])} (FLOWZOO_CACHE_GB)"
    print_result(summary["directory"], usage, *format_table([["kind", "entries", "size"], *rows] if rows else []))


def prune_cache_entries(
    keep_gb: Annotated[float, Option(min=0, max=1e9, help="Keep this many GB of the most recently used entries.")] = 0,
) -> None:
    """Remove the cache entries that can be rebuilt and that no running command has mapped."""
    from flowzoo.utils.cache import prune_cache, summarize_cache

    removed = prune_cache(keep_gb * 1e9)
    freed, remaining = (
        format_bytes(sum(entry.byte_count for entry in removed)),
        format_bytes(summarize_cache()["bytes"]),
    )
    print_result(f"Removed {len(removed):,} entries ({freed}). {remaining} remain.")
