"""The `Reporter` base class: a modality's sample previews and report sections."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flowzoo.data.datasets import ArrayDataset
from flowzoo.evaluation.memorization_check import MemorizationCheck
from flowzoo.models.sampling.sampler import Sampler
from flowzoo.reporting.html import Section
from flowzoo.reporting.run_sections import build_curves_section, build_scores_sections
from flowzoo.utils.files import write_atomically

if TYPE_CHECKING:
    from flowzoo.data.base import ExampleData

TEACHER_PREVIEW_STEPS = 100


@dataclass(frozen=True)
class ReportContext:
    """The state of a run that its report describes.

    Attributes:
        model: The selected model, which the run saves.
        history: One mapping from metric name to value for each logged step.
        criterion: The metric that selected `model`, or None if it is the latest model.
        evaluator: The run's evaluator, or None if evaluation is disabled.
        data: The run's DataModule, or None if the method needs no data.
        memorization_check: The run's search for copies of training examples, if its modality has one.
        saved_preview: The PNG preview of `model`, if the run has already written one.
        teacher: The teacher of a distillation run. Set in the final report only.
        teacher_sections: The metrics of `model` and `teacher`, compared.
        is_final: Whether training has finished. Expensive sections belong in the final report only.
    """

    model: Sampler
    history: Sequence[Mapping[str, float]] = ()
    criterion: str | None = None
    evaluator: Any = None
    data: "ExampleData | None" = None
    memorization_check: MemorizationCheck | None = None
    saved_preview: bytes | None = None
    teacher: Sampler | None = None
    teacher_sections: Sequence[Section] = ()
    is_final: bool = False


class Reporter:
    """Renders the previews and report sections of one run, on rank 0.

    The base class renders no preview, and reports the metrics and the training curves.

    Args:
        model: A model with the architecture and conditions of those to be previewed.
        train_dataset: The training examples, or None if the method needs no data.
        use_bfloat16: Whether previews are sampled under bfloat16 autocast.
    """

    has_pixel_previews = False  # whether reports enlarge its previews without interpolation
    memorization_check: MemorizationCheck | None = None  # the run's check, whose samples a preview may reuse

    def __init__(self, model: Sampler, train_dataset: ArrayDataset | None = None, use_bfloat16: bool = False) -> None:
        self.model, self.train_dataset, self.use_bfloat16 = model, train_dataset, use_bfloat16

    def render_preview(self, model: Sampler) -> bytes | None:
        """Return a PNG of samples from `model`, generated from fixed noise, or None if there is no preview."""
        return None

    def write_preview(self, model: Sampler, path: Path) -> bytes | None:
        """Write a preview of `model` to the PNG file `path`, and return the image for the loggers, if any."""
        if (png := self.render_preview(model)) is not None:
            with write_atomically(path) as temporary_path:
                temporary_path.write_bytes(png)
        return png

    def build_report_sections(self, context: ReportContext) -> list[Section]:
        """Return the sections of the run's report, in order. The recipe is appended to them."""
        return [
            *build_scores_sections(context.model.metadata, context.criterion, context.history),
            *self.build_sample_sections(context),
            *context.teacher_sections,
            build_curves_section(context.history),
        ]

    def build_sample_sections(self, context: ReportContext) -> list[Section]:
        """Return the section with the previews of the model and its teacher, or none if there is no preview."""
        if not (png := context.saved_preview or self.render_preview(context.model)):
            return []
        figures = {"Generator": png}
        if context.teacher:
            teacher = context.teacher.with_sampling_config("euler", TEACHER_PREVIEW_STEPS)
            if png := type(self)(teacher, self.train_dataset, self.use_bfloat16).render_preview(teacher):
                figures[f"Teacher, {TEACHER_PREVIEW_STEPS} Euler steps"] = png
        return [Section("Samples", figures=figures, captions=len(figures) > 1)]
