"""Scatter plots and trajectories for array models."""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np

from flowzoo.generators.velocity_field import VelocityField
from flowzoo.modalities.array.plots import plot_scatter, plot_velocity_field
from flowzoo.modalities.example_reporter import MAX_REFERENCE_EXAMPLES, ExampleReporter
from flowzoo.models.sampling.sampler import Sampler
from flowzoo.reporting.html import Section
from flowzoo.reporting.reporter import ReportContext

MAX_SMALL_EXAMPLE_SIZE, LARGE_EXAMPLE_SAMPLE_COUNT = 16, 128


class ArrayReporter(ExampleReporter):
    """Previews samples against real examples, and adds the trajectories of a 2-D flow to the report."""

    @cached_property
    def real_examples(self) -> np.ndarray | None:
        """The training examples that are plotted with the samples."""
        return (
            self.train_dataset.subsample(MAX_REFERENCE_EXAMPLES).get_examples(slice(None))[0]
            if self.train_dataset
            else None
        )

    def render_preview(self, model: Sampler) -> bytes:
        is_small = math.prod(model.space.shape) <= MAX_SMALL_EXAMPLE_SIZE
        indices = range(MAX_REFERENCE_EXAMPLES if is_small else LARGE_EXAMPLE_SAMPLE_COUNT)
        return plot_scatter(self.generate_samples(model, indices, self.conditions), self.real_examples)

    def build_sample_sections(self, context: ReportContext) -> list[Section]:
        sections, model = super().build_sample_sections(context), context.model
        if isinstance(model.generator, VelocityField) and model.space.shape == (2,):
            figures = plot_velocity_field(model, model.generator)
            return [replace(section, figures={**section.figures, **figures}) for section in sections]
        return sections
