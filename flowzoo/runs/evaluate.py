"""`flowzoo eval`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from flowzoo.evaluation.evaluator import Evaluator
from flowzoo.evaluation.request import (
    EvaluationOptions,
    EvaluationRequest,
    ModelSource,
    SampleSource,
    load_without_weights,
)
from flowzoo.modalities.evaluators import get_evaluator_class
from flowzoo.modalities.in_memory import find_sample_modality
from flowzoo.models.run_layout import is_run_directory
from flowzoo.models.sampling.sampler import Sampler
from flowzoo.reporting.html import Section, write_evaluation_report
from flowzoo.runs.devices import start_devices
from flowzoo.runs.output_paths import get_model_inputs, guard_report
from flowzoo.runs.sources import resolve_sources
from flowzoo.utils.errors import FlowzooError
from flowzoo.utils.memory import EVALUATION_REMEDY, translate_memory_errors
from flowzoo.utils.progress import ProgressTask

EVALUATOR_SPECIFIC_OPTIONS = ("holdout", "target", "paper", "features", "weights", "devices", "scorer")


@dataclass(frozen=True)
class EvaluationOutput:
    """The results of `flowzoo eval`: as JSON rows, and as a text table with notes."""

    rows: list[dict[str, Any]]
    table: list[list[str]]
    notes: list[str]


def evaluate(
    *sources: Any,
    data: Any = None,
    holdout: Any = None,
    target: str | None = None,
    paper: bool = False,
    n: int | None = None,
    features: str | nn.Module | None = None,
    weights: str | Path | None = None,
    k: int = 3,
    seed: int = 0,
    steps: int | Sequence[int] | None = None,
    solver: str | None = None,
    guidance: float | None = None,
    all_checkpoints: bool = False,
    devices: int = 1,
    report: str | Path | None = None,
    scorer: str | Path | None = None,
    overwrite: bool = False,
) -> Any:
    """Compute the metrics of models or sample sets against real data.

    Args:
        *sources: Paths, loaded models, arrays or DataFrames. Images are uint8, shape (n, height, width, channels).
        data: The real data: a path, a data set name, an array, a DataFrame, or an `.npz` file of `mu` and `sigma`.
            By default, the training data of the models.
        holdout: Real examples that no source was trained on.
        target: Tables: the column that the utility metric predicts.
        paper: Tables: whether to add the utility metrics of the IT-GAN paper.
        n: The number of samples from each source.
        features: The name of a feature extractor, or a module. By default, the one that the models were evaluated
            with in training, or Inception for image sets.
        weights: A state dict file for the named feature extractor.
        k: The number of neighbors in precision, recall, density and coverage.
        seed: The seed of the samples.
        steps: The number of solver steps, or several numbers to compare.
        solver: The ODE solver.
        guidance: The classifier-free guidance scale.
        all_checkpoints: Whether to evaluate every numbered checkpoint of each run directory.
        devices: The number of devices that sampling and feature extraction are split over.
        report: The path of an HTML report to write.
        scorer: An image-text model, which adds the agreement of samples with their prompts.
        overwrite: Whether `report` may replace an existing file that is not a report.

    Returns:
        A dict of the metrics and their `protocol`, or a list of such dicts for several sources, a sequence of `steps`
        or `all_checkpoints`.
    """
    arguments = dict(locals())
    rows = run_evaluation(arguments.pop("sources"), EvaluationOptions(**arguments)).rows
    return rows[0] if len(sources) == 1 and not all_checkpoints and not isinstance(steps, Sequence) else rows


@ProgressTask("Evaluating")
@translate_memory_errors("evaluating", EVALUATION_REMEDY)
def run_evaluation(sources: Sequence[Any], options: EvaluationOptions) -> EvaluationOutput:
    """Evaluate `sources` with one evaluator, and write the report if `options.report` is set."""
    resolved = resolve_sources(sources, options.all_checkpoints)
    if not resolved:
        raise FlowzooError("`sources` is empty. Pass a model or a sample set.")
    sample_sources = {name: source for name, source in resolved.items() if isinstance(source, SampleSource)}
    locations = {name: source for name, source in resolved.items() if not isinstance(source, SampleSource)}
    models = {name: load_without_weights(location) for name, location in locations.items()}
    overrides = resolve_sampling_overrides(models, options)
    evaluator_class = choose_evaluator_class(models, list(sample_sources.values()))
    validate_options(options, evaluator_class, list(models.values()))
    inputs = [*sources, options.data, options.holdout, options.weights, options.scorer]
    with guard_report(options.report, [*inputs, *get_model_inputs(*models.values())], options.overwrite) as report_path:
        request = EvaluationRequest(
            options,
            source_names=list(resolved),
            start_devices=partial(start_devices, options.devices),
            models={name: ModelSource(locations[name], models[name], overrides[name]) for name in models},
            sample_sets={name: evaluator_class.read_samples(source) for name, source in sample_sources.items()},
        )
        evaluator = evaluator_class.from_request(request)
        results = evaluator.evaluate_sources(request)
        rows = [result.to_row(name) for name, variants in results.items() for result in variants]
        table, notes = evaluator.format_results(rows)
        if report_path and evaluator.ranks.rank == 0:
            sections = [Section("Scores", table, notes), *evaluator.build_report_sections(results)]
            write_evaluation_report(report_path, results, sections)
    return EvaluationOutput(rows, table, notes)


def choose_evaluator_class(models: Mapping[str, Sampler], sample_sources: Sequence[SampleSource]) -> type[Evaluator]:
    """Return the evaluator class of the models, or without models that of the first sample set."""
    if not models:
        evaluator_class: type[Evaluator] = find_sample_modality(sample_sources[0].location).get_evaluator_class()
        return evaluator_class
    (first_name, first_class), *others = ((name, get_evaluator_class(model)) for name, model in models.items())
    for name, other_class in others:
        if other_class is not first_class:
            raise FlowzooError(
                f"{first_name} and {name} cannot be compared: "
                f"they are evaluated by {first_class.__name__} and {other_class.__name__}."
            )
    return first_class


def validate_options(options: EvaluationOptions, evaluator_class: type[Evaluator], models: Sequence[Sampler]) -> None:
    """Raise if an option does not apply to the sources, or if `data` is required and missing."""
    defaults = EvaluationOptions()
    for name in EVALUATOR_SPECIFIC_OPTIONS:
        value, default = getattr(options, name), getattr(defaults, name)
        is_set = value is not None if default is None else value != default
        if is_set and name not in evaluator_class.supported_options:
            raise FlowzooError(
                f"`{name}` does not apply to these sources, which {evaluator_class.__name__} evaluates. Got {value}."
            )
    if options.scorer and not any(model.space.text for model in models):
        raise FlowzooError("`scorer` compares samples with their prompts, but no source is a text-conditional model.")
    if options.data is None and not evaluator_class.is_training_data_equal(models):
        raise FlowzooError("The models were trained on different data. Pass one reference as `data`.")


def resolve_sampling_overrides(
    models: Mapping[str, Sampler], options: EvaluationOptions
) -> dict[str, list[dict[str, Any]]]:
    """Return the sampling configs of each model.

    With several models, each gets only the options that it supports, so that a teacher and its student can be compared.
    """
    step_counts = [options.steps] if options.steps is None or isinstance(options.steps, int) else list(options.steps)
    if not step_counts:
        raise FlowzooError(f"`steps` must not be empty, got {options.steps}.")
    requested: list[dict[str, Any]] = [
        {"steps": step_count, "solver": options.solver, "guidance": options.guidance} for step_count in step_counts
    ]
    used_keys, overrides = set(), {}
    for name, model in models.items():
        keys = model.generator.sampling_options if len(models) > 1 else tuple(requested[0])
        configs = [{key: config[key] for key in keys} for config in requested]
        for config in configs:
            model.with_sampling_config(**config)  # Reject an invalid value before any evaluation.
        overrides[name] = configs if "steps" in keys else configs[:1]
        used_keys |= set(keys)
    for key, value in requested[0].items():
        if value is not None and key not in used_keys:
            raise FlowzooError(f"`{key}` is {value!r}, but no source is a model that supports it.")
    return overrides


def get_default_report_path(sources: Sequence[str], has_figures: bool) -> Path | None:
    """Return `eval.html` in a single run's directory, or else `flowzoo-eval.html` if the report has figures."""
    directory = Path(sources[0])
    if len(sources) == 1 and is_run_directory(directory) and os.access(directory, os.W_OK):
        return directory / "eval.html"
    return Path("flowzoo-eval.html") if has_figures else None
