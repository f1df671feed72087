"""The sections of a run's report that do not depend on the modality."""

from collections.abc import Mapping, Sequence

from flowzoo.evaluation.evaluator import Evaluator
from flowzoo.evaluation.memorization import is_copying
from flowzoo.evaluation.metric_specs import get_metric_spec, group_metrics_by_chart
from flowzoo.evaluation.schedule import MIN_SAMPLE_COUNT, SAMPLE_COUNT_MULTIPLE, EvaluationSchedule
from flowzoo.models.metadata import ModelMetadata
from flowzoo.models.sampling.sampler import Sampler
from flowzoo.reporting.html import Section
from flowzoo.reporting.metric_tables import build_ranked_table, format_number, format_protocol, list_metrics
from flowzoo.reporting.plots import plot_curves
from flowzoo.reporting.result_sections import plot_metrics_against_nfe

TEACHER_STEP_COUNTS = (1, 4, 16, 100)
History = Sequence[Mapping[str, float]]


def describe_selection(criterion: str | None) -> str:
    """Return the rule by which `criterion` selected the saved model, as a phrase."""
    if criterion is None:
        return "the last that was checked for copies"
    if criterion == "kid":
        return "the last with a KID within noise of the best"
    return f"with {'about ' * (criterion == 'image_to_text')}the best {get_metric_spec(criterion).title}"


def build_scores_sections(metadata: ModelMetadata, criterion: str | None, history: History) -> list[Section]:
    """Return the section with the saved model's metrics, or none if it was not evaluated."""
    if not (scores := metadata.scores):
        return []
    if is_copying(scores):
        notes = [f"Every checked model copied the training set. The saved one is from step {metadata.step:,}."]
    else:
        notes = [f"The saved model is from step {metadata.step:,}, {describe_selection(criterion)}."]
        if any(map(is_copying, history)):
            notes.append("Models that were found to copy the training set were skipped.")
    if metadata.protocol:
        notes.append(f"Protocol: {format_protocol(metadata.protocol)}.")
    specs = list_metrics(scores)
    return [
        Section("Scores", [[spec.title for spec in specs], [format_number(scores[spec.key]) for spec in specs]], notes)
    ]


def build_curves_section(history: History) -> Section:
    """Return the charts of the registered metrics that were logged at two or more steps."""
    figures = {}
    for title, specs in group_metrics_by_chart().items():
        series = {spec.title: [(row["step"], row[spec.key]) for row in history if spec.key in row] for spec in specs}
        if series := {name: points for name, points in series.items() if len(points) > 1}:
            figures[title] = plot_curves(title, series, "step")
    return Section("Training", figures=figures)


def compare_with_teacher(
    model: Sampler, teacher: Sampler, evaluator: Evaluator, schedule: EvaluationSchedule
) -> list[Section]:
    """Evaluate a student and its teacher under one protocol, at several step counts. All ranks must call it."""
    student_step_counts = TEACHER_STEP_COUNTS[:3] if "steps" in model.generator.sampling_options else (1,)
    total_nfe = sum(TEACHER_STEP_COUNTS) * (1 if teacher.sampling.guidance == 1 else 2) + sum(student_step_counts)
    cost_per_sample = total_nfe + (len(TEACHER_STEP_COUNTS) + len(student_step_counts)) * schedule.feature_cost
    max_count = int(schedule.teacher_budget / cost_per_sample) // SAMPLE_COUNT_MULTIPLE * SAMPLE_COUNT_MULTIPLE
    sample_count = min(max(max_count, MIN_SAMPLE_COUNT), schedule.sample_count)
    results = {
        name: [
            evaluator.evaluate_model(sampler.with_sampling_config(steps=step_count), sample_count)
            for step_count in step_counts
        ]
        for name, sampler, step_counts in (
            ("teacher", teacher.with_sampling_config("euler"), TEACHER_STEP_COUNTS),
            ("generator", model, student_step_counts),
        )
    }
    table, notes = build_ranked_table([result.to_row(name) for name in results for result in results[name]])
    return [Section("Quality against NFE", table, notes, plot_metrics_against_nfe(results))]
