"""The callback that writes a run's `report.html`."""

import time
from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Callback, Trainer

from flowzoo.callbacks.context import RunContext
from flowzoo.config.loading import dump_recipe
from flowzoo.models.run_layout import REPORT, get_sample_grid_path
from flowzoo.models.sampling.sampler import Sampler
from flowzoo.reporting.html import Section, write_report
from flowzoo.reporting.reporter import ReportContext
from flowzoo.reporting.run_sections import compare_with_teacher
from flowzoo.utils.progress import ProgressTask

MIN_REPORT_INTERVAL_SECONDS = 120


class ReportWriter(Callback):
    """Writes the report on rank 0 at the end, and after an evaluation if the previous report is old enough."""

    def __init__(self, context: RunContext) -> None:
        self.context, self.last_report_time = context, time.monotonic()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if self.context.method.progress.is_finished:
            self.write_final_report(trainer)
        elif (
            trainer.is_global_zero
            and self.context.is_preview_due
            and time.monotonic() - self.last_report_time > MIN_REPORT_INTERVAL_SECONDS
        ):
            self.write_report(self.context.get_selected_model())

    def write_final_report(self, trainer: Trainer) -> None:
        """Write the report of a finished run. All ranks must call it, because they evaluate the teacher together."""
        method, evaluation, model = self.context.method, self.context.evaluation, self.context.get_selected_model()
        teacher, teacher_sections = method.teacher_model, []
        if teacher and evaluation and evaluation.evaluator and evaluation.schedule and evaluation.schedule.sample_count:
            teacher_sections = compare_with_teacher(model, teacher, evaluation.evaluator, evaluation.schedule)
        if trainer.is_global_zero:
            self.write_report(model, teacher, teacher_sections)

    @ProgressTask("Writing the report")
    def write_report(
        self, model: Sampler, teacher: Sampler | None = None, teacher_sections: Sequence[Section] = ()
    ) -> None:
        """Write the report on `model`, the selected model."""
        context, evaluation, progress = self.context, self.context.evaluation, self.context.method.progress
        preview_path = get_sample_grid_path(context.directory, model.metadata.step)
        report_context = ReportContext(
            model=model,
            history=context.method.history,
            criterion=evaluation.best.criterion if evaluation else None,
            evaluator=evaluation.evaluator if evaluation else None,
            data=context.data,
            memorization_check=context.memorization_check,
            saved_preview=preview_path.read_bytes() if preview_path.exists() else None,
            teacher=teacher,
            teacher_sections=teacher_sections,
            is_final=progress.is_finished,
        )
        sections = context.reporter.build_report_sections(report_context)
        recipe_section = Section("Recipe", code=dump_recipe(context.recipe))
        parameter_count = sum(parameter.numel() for parameter in model.generator.parameters())
        status = "Finished" if progress.is_finished else f"{progress.fraction:.0%} done"
        summary = (
            f"{status}: {progress.step:,} steps in {progress.seconds / 60:.1f} minutes; {parameter_count:,} parameters."
        )
        write_report(context.directory / REPORT, context.directory.resolve().name, summary, [*sections, recipe_section])
        self.last_report_time = time.monotonic()
