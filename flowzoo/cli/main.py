"""The entry point of the command line. Commands import their implementation when they run, so `--help` is fast."""

import atexit
import gc
import io
import os
import sys
from collections.abc import Callable, Mapping

import typer

from flowzoo.cli import cache, catalog, data, evaluation, models, sampling, training
from flowzoo.cli.flags import FlagTranslatingCommand
from flowzoo.utils.console import escape_surrogates
from flowzoo.utils.errors import FlowzooError
from flowzoo.utils.memory import translate_memory_errors
from flowzoo.utils.progress import ProgressTask


def build_command_group(description: str, commands: Mapping[str, Callable[..., None]]) -> typer.Typer:
    """Return a Typer application with `commands` by name. A command's docstring is its help text."""
    group = typer.Typer(
        help=description,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for name, function in commands.items():
        group.command(name, cls=FlagTranslatingCommand)(function)
    return group


app = build_command_group(
    "Train, distill, sample and evaluate flow-matching models. Start with: flowzoo train quickstart",
    {
        "train": training.train_model,
        "sample": sampling.sample_model,
        "eval": evaluation.evaluate_sources,
        "soup": models.make_soup,
        "export": models.export_model,
        "check": evaluation.check_model,
        "list": catalog.list_names,
        "show": catalog.show_recipe_or_model,
    },
)
app.add_typer(
    build_command_group(
        "Inspect, cluster or value data before training.",
        {"cluster": data.cluster_data, "value": data.value_data, "inspect": data.inspect_data},
    ),
    name="data",
)
app.add_typer(
    build_command_group(
        "Inspect or prune the cache.", {"info": cache.show_cache_info, "prune": cache.prune_cache_entries}
    ),
    name="cache",
)


def skip_final_collection() -> None:
    """Skip the garbage collection at exit, which takes 0.5 s with torch. Triton would report its objects as leaks."""
    if "triton" not in sys.modules:
        gc.freeze()


def main() -> None:
    """Run the command in `sys.argv`, and print an error that the user can fix without a traceback."""
    atexit.register(skip_final_collection)
    gc.set_threshold(*gc.get_threshold()[:2], 1000)  # Full collections would take a sixth of the import time.
    if isinstance(sys.stdout, io.TextIOWrapper):
        # `flowzoo show NAME > FILE` must write UTF-8 in any locale. File names may contain undecodable bytes.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        with (
            ProgressTask("Working"),
            translate_memory_errors("reading the input", "Use less data, or a smaller data.size."),
        ):
            app(prog_name="flowzoo")
    except UnicodeEncodeError as error:  # Libraries written in C++ or Rust accept only UTF-8 paths.
        sys.exit(f"Error: {error.object[:300]!a} is not valid {error.encoding}. Rename that file or directory.")
    except (FlowzooError, OSError) as error:
        # One process per node reports the error, because a file may be missing on only that node.
        is_local_rank_zero = all(os.environ.get(name, "0") == "0" for name in ("LOCAL_RANK", "SLURM_LOCALID"))
        if is_local_rank_zero or isinstance(error, OSError):
            print(escape_surrogates(f"Error: {error}"), file=sys.stderr)
        sys.exit(1)
