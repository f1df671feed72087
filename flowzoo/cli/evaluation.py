"""`flowzoo eval` and `flowzoo check`."""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from flowzoo.cli.options import (
    GuidanceOption,
    ModelArgument,
    OverwriteOption,
    PluginsOption,
    ScorerOption,
    SeedOption,
    SolverOption,
    StepsOption,
)
from flowzoo.cli.output import print_result
from flowzoo.utils.errors import FlowzooError
from flowzoo.utils.logs import logger
from flowzoo.utils.text import format_table

FAILED_TEST_EXIT_STATUS = 3


def parse_step_counts(values: list[str]) -> list[int]:
    """Return the integers in the comma-separated values of --steps."""
    texts = [text.strip() for value in values for text in value.split(",")]
    if not all(text.isdecimal() for text in texts):
        raise FlowzooError(f"`steps` must be integers, such as 16 or 1,4,16, got {','.join(values)!r}.")
    return [int(text) for text in texts]


def evaluate_sources(
    sources: Annotated[list[str], Argument(help="Models, or samples: directories, zip files, .npz files or tables.")],
    data: Annotated[str | None, Option(help="Real data, a dataset name, or an .npz file with mu and sigma.")] = None,
    holdout: Annotated[str | None, Option(help="Real data not used in training, for the memorization check.")] = None,
    target: Annotated[str | None, Option(help="Tables: the column to predict, for the utility score.")] = None,
    paper: Annotated[bool, Option("--paper", help="Tables: add the utility protocol of the IT-GAN paper.")] = False,
    n: Annotated[int | None, Option("-n", help="Number of samples per source.")] = None,
    features: Annotated[str | None, Option(help="inception, dinov2, pixels, or a timm name [@SIZE].")] = None,
    weights: Annotated[Path | None, Option(help="A file with the weights of the feature extractor.")] = None,
    k: Annotated[int, Option("-k", min=1, help="Neighbor count for precision, recall, density and coverage.")] = 3,
    all_checkpoints: Annotated[bool, Option("--all-checkpoints", help="Rank the checkpoints of each run.")] = False,
    devices: Annotated[int, Option(min=1, help="Number of devices to evaluate on.")] = 1,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object per source.")] = False,
    report: Annotated[Path | None, Option(help="The HTML report. Default for one run: in its directory.")] = None,
    seed: SeedOption = 0,
    steps: Annotated[list[str] | None, Option(help="Number of solver steps. A list, as 1,4,16, adds a plot.")] = None,
    solver: SolverOption = None,
    guidance: GuidanceOption = None,
    scorer: ScorerOption = None,
    overwrite: OverwriteOption = False,
    plugins: PluginsOption = None,
) -> None:
    """Evaluate models or samples against real data."""
    step_counts = parse_step_counts(steps or [])
    logger.info("Preparing the evaluation.")
    from flowzoo.evaluation.request import EvaluationOptions
    from flowzoo.runs.evaluate import get_default_report_path, run_evaluation

    has_figures = len(sources) > 1 or len(step_counts) > 1 or bool(holdout)
    options = EvaluationOptions(
        data=data,
        holdout=holdout,
        target=target,
        paper=paper,
        n=n,
        features=features,
        weights=weights,
        k=k,
        seed=seed,
        steps=step_counts or None,
        solver=solver,
        guidance=guidance,
        all_checkpoints=all_checkpoints,
        devices=devices,
        scorer=scorer,
        overwrite=overwrite,
        report=report or get_default_report_path(sources, has_figures),
    )
    output = run_evaluation(sources, options)
    if as_json:
        print_result(*map(json.dumps, output.rows))
    else:
        print_result(*format_table(output.table), "", *output.notes)


def check_model(
    model: ModelArgument,
    suite: Annotated[Path, Argument(help="A YAML file of behavioral tests.")],
    scorer: ScorerOption = None,
    report: Annotated[Path, Option(help="The HTML report.")] = Path("flowzoo-check.html"),
    seed: SeedOption = 0,
    steps: StepsOption = None,
    guidance: GuidanceOption = None,
    overwrite: OverwriteOption = False,
    plugins: PluginsOption = None,
) -> None:
    """Test how a generator follows its prompts or labels. The exit status is 3 if a test fails."""
    from flowzoo.tools.check_suite import load_suite

    load_suite(suite)  # Report an invalid suite before the slow imports.
    logger.info("Preparing the tests.")
    from flowzoo.tools.check import build_results_table, check
    from flowzoo.zoo.resolve import load

    sampler = load(model).with_sampling_config(None, steps, guidance)
    rows = check(sampler, suite, scorer=scorer, seed=seed, report=report, overwrite=overwrite)
    print_result(*format_table(build_results_table(rows)))
    raise typer.Exit(0 if all(row["passed"] for row in rows) else FAILED_TEST_EXIT_STATUS)
