"""The reporting that images and arrays have in common."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import torch

from flowzoo.evaluation.result import EvaluationResult
from flowzoo.models.sampling.sampler import Sampler
from flowzoo.reporting.html import Section
from flowzoo.reporting.reporter import ReportContext, Reporter
from flowzoo.training.distributed.context import DistributedContext

MAX_REFERENCE_EXAMPLES = 1000
MEMORIZATION_NOTE = (
    "A sample's distance to its nearest training example is divided by its distance to the next nearest ones. "
    "Near copies have a lower ratio than 95% of real examples, so up to 5% is normal. Novelty is the samples' "
    "median ratio over that of real examples: about 1 for new samples, and 0 for copies."
)


class ExampleReporter(Reporter):
    """Previews samples under the training set's conditions, and adds the memorization check to the final report."""

    @cached_property
    def conditions(self) -> np.ndarray | None:
        """Captions or continuous conditions from the training set."""
        return self.train_dataset.subsample_vectors(MAX_REFERENCE_EXAMPLES) if self.train_dataset else None

    def generate_samples(
        self, model: Sampler, indices: range, conditions: np.ndarray | None, label: str | None = None
    ) -> np.ndarray:
        """Return the samples at `indices` of seed 0."""
        checked = self.memorization_check.get_checked_samples(model) if self.memorization_check else None
        if checked is not None and label is None and conditions is None and indices.stop <= len(checked):
            return checked[indices]
        with torch.autocast(model.device.type, torch.bfloat16, enabled=self.use_bfloat16):
            return np.concatenate([batch.values for batch in model.generate_batches(indices, 0, label, conditions)])

    def build_report_sections(self, context: ReportContext) -> list[Section]:
        sections, model = super().build_report_sections(context), context.model
        if context.is_final and (check := context.memorization_check):
            if not (result := check.results.get(model.metadata.step)):  # The model was checked before the run resumed.
                sample_count = model.metadata.protocol.get("n_samples") or check.choose_sample_count(model)
                result = check.check_model(model, sample_count, DistributedContext())
            sections.append(self.build_memorization_section({f"step {model.metadata.step:,}": result}))
        return sections

    @staticmethod
    def render_nearest_pairs(pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> bytes | None:
        """Return a PNG of samples above their nearest training examples, or None if they cannot be displayed."""
        return None

    @classmethod
    def build_memorization_section(cls, results: Mapping[str, EvaluationResult]) -> Section:
        """Return the section on the memorization check of each source in `results`."""
        table = [["source", "novelty", "near copies"]]
        for name, result in results.items():
            table.append([name, f"{result.scores['novelty']:.2f}", f"{result.scores['near_copies']:.1%}"])
        figures = {name: png for name, result in results.items() if (png := cls.render_nearest_pairs(result.pairs))}
        notes = [MEMORIZATION_NOTE]
        if fraction := next(iter(results.values())).scores.get("point_mass_fraction"):
            notes.append(f"{fraction:.0%} of the real examples are point masses, which a correct model repeats too.")
        if figures:
            notes.append("The nearest pairs: samples above, training images below.")
        return Section("Memorization", table, notes, figures, captions=len(figures) > 1, pixels=True)
