"""Ranks the runs of a finished sweep."""

import json
import shlex
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path

from flowzoo.evaluation.request import load_without_weights
from flowzoo.modalities.lookup import get_modality
from flowzoo.models.run_layout import REPORT, get_sample_grid_path
from flowzoo.models.sampling.sampler import Sampler
from flowzoo.reporting.html import Section, write_report
from flowzoo.reporting.metric_tables import format_number
from flowzoo.tools.model_selector import ModelSelector, NoValidationDataError, can_be_averaged
from flowzoo.utils.errors import FlowzooError
from flowzoo.utils.files import write_text
from flowzoo.utils.logs import logger
from flowzoo.utils.outputs import guard_output_file
from flowzoo.utils.progress import ProgressTask
from flowzoo.utils.text import format_table
from flowzoo.zoo.resolve import load

RANKING_FILE_NAME, MAX_PREVIEW_COUNT = "sweep.json", 6


def is_ranking(path: Path) -> bool:
    """Return whether `path` has the keys of a ranking file."""
    try:
        return set(json.loads(path.read_bytes())) == {"criterion", "runs", "diverged"}
    except (ValueError, TypeError):
        return False


def guard_ranking(sweep_directory: Path) -> AbstractContextManager[Path]:
    """Return the output guard of a sweep's ranking file."""
    return guard_output_file(sweep_directory / RANKING_FILE_NAME, "ranking", is_unrecorded_output=is_ranking)


def build_preview_sections(models: Mapping[str, Sampler], sweep_directory: Path) -> list[Section]:
    """Return a report section with the sample preview of each model, if any has one."""
    paths = {
        title: get_sample_grid_path(sweep_directory / title, model.metadata.step) for title, model in models.items()
    }
    figures = {title: path.read_bytes() for title, path in paths.items() if path.exists()}
    is_pixelated = all(get_modality(model.space).get_reporter_class().has_pixel_previews for model in models.values())
    return [Section("Samples of the best runs", figures=figures, captions=True, pixels=is_pixelated)] if figures else []


@ProgressTask("Ranking the runs")
def rank_runs(sweep_directory: Path, runs: list[Path], diverged: list[str]) -> None:
    """Score the finished `runs` on validation data, and write the ranking file and the report."""
    models, scores, quoted_directory = (
        [load_without_weights(run) for run in runs],
        {},
        shlex.quote(str(sweep_directory)),
    )
    try:
        selector = ModelSelector(models)
        scores = {run.name: selector(load(run)) for run in runs}
    except FlowzooError as error:
        cause = error.cause if isinstance(error, NoValidationDataError) else error  # A sweep has no `data` to set.
        logger.info(f"The runs are finished, but not ranked. {cause} Compare them with `flowzoo eval --data`.")
    ranked_titles = sorted(scores, key=scores.__getitem__) or [run.name for run in runs]
    rows = [{"run": title, "score": scores.get(title)} for title in ranked_titles]
    write_text(
        sweep_directory / RANKING_FILE_NAME,
        json.dumps({"criterion": selector.criterion if scores else None, "runs": rows, "diverged": diverged}, indent=2),
    )
    if scores:
        table = [
            ["rank", "run", selector.title],
            *([str(rank), title, format_number(scores[title])] for rank, title in enumerate(ranked_titles, 1)),
        ]
        table += [["", title, "diverged"] for title in diverged]
        best_models = {
            title: models[runs.index(sweep_directory / title)] for title in ranked_titles[:MAX_PREVIEW_COUNT]
        }
        sections = [
            Section("Ranking", table, [selector.describe_criterion()]),
            *build_preview_sections(best_models, sweep_directory),
        ]
        write_report(
            sweep_directory / REPORT, sweep_directory.resolve().name, f"A sweep of {len(table) - 1} runs.", sections
        )
        logger.info("\n".join([*format_table(table), selector.describe_criterion()]))
    if len(runs) > 1 and models[0].metadata.init and can_be_averaged(models[0]):
        logger.info(f"Next:\n  flowzoo soup {quoted_directory} --out {shlex.quote(str(sweep_directory / 'soup'))}")


def expand_sweep_directory(model: str | Path) -> list[str | Path]:
    """Return the runs of a sweep directory, best first, or `[model]` for any other path."""
    if not (ranking := Path(model).expanduser() / RANKING_FILE_NAME).is_file():
        return [model]
    try:
        return [ranking.parent / row["run"] for row in json.loads(ranking.read_bytes())["runs"]]
    except (ValueError, KeyError, TypeError) as error:
        raise FlowzooError(f"{ranking} is corrupt. Remove it, and run the sweep's command again.") from error
