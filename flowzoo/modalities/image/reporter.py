"""Sample grids for image models."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from flowzoo.evaluation.schedule import MAX_PREVIEW_COUNT, choose_preview_count
from flowzoo.modalities.example_reporter import ExampleReporter
from flowzoo.modalities.image.readers.decoding import resize_image
from flowzoo.models.sampling.sampler import Sampler
from flowzoo.reporting.html import Section
from flowzoo.reporting.reporter import ReportContext
from flowzoo.utils.images import encode_png, make_image_grid, to_pil_image

MAX_LABEL_ROWS, LABEL_GRID_COLUMNS, MAX_PAIR_TILE_SIZE = 10, 8, 128


class ImageReporter(ExampleReporter):
    """Previews a grid of samples, with rows by prompt or by label where the model has few of them."""

    has_pixel_previews = True

    @cached_property
    def sample_count(self) -> int:
        """The number of images in a grid. Computing it counts the FLOPs of a forward pass."""
        return choose_preview_count(self.model)

    @cached_property
    def row_prompts(self) -> list[str]:
        """The prompt of each grid row. Empty unless the model is text-conditional."""
        if not self.model.space.text or self.conditions is None:
            return []
        return list(dict.fromkeys(self.conditions))[: math.isqrt(self.sample_count)]

    @property
    def row_labels(self) -> tuple[str, ...]:
        """The label of each group of grid rows. Empty if the labels do not fit."""
        return (
            self.model.labels
            if len(self.model.labels) <= MAX_LABEL_ROWS and self.sample_count == MAX_PREVIEW_COUNT
            else ()
        )

    def render_preview(self, model: Sampler) -> bytes:
        if self.row_prompts:
            column_count = math.isqrt(self.sample_count)
            prompts = np.array(self.row_prompts, dtype=object).repeat(column_count)
            return encode_png(make_image_grid(self.generate_samples(model, range(len(prompts)), prompts), column_count))
        if not self.row_labels:
            return encode_png(make_image_grid(self.generate_samples(model, range(self.sample_count), self.conditions)))
        per_label = max(MAX_PREVIEW_COUNT // len(self.row_labels) // LABEL_GRID_COLUMNS, 1) * LABEL_GRID_COLUMNS
        groups = [
            self.generate_samples(model, range(index * per_label, (index + 1) * per_label), self.conditions, label)
            for index, label in enumerate(self.row_labels)
        ]
        return encode_png(make_image_grid(np.concatenate(groups), LABEL_GRID_COLUMNS))

    @staticmethod
    def render_nearest_pairs(pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> bytes:
        shape = (*(min(size, MAX_PAIR_TILE_SIZE) for size in pairs[0][0].shape[:2]), 3)
        tiles = [resize_image(to_pil_image(image), shape, "pad") for row in zip(*pairs, strict=True) for image in row]
        return encode_png(make_image_grid(tiles, len(pairs)))

    def build_sample_sections(self, context: ReportContext) -> list[Section]:
        row_names = [f"“{prompt}”" for prompt in self.row_prompts] or self.row_labels
        notes = [f"From top to bottom: {', '.join(row_names)}."] if row_names else []
        return [
            replace(section, notes=notes, pixels=self.has_pixel_previews)
            for section in super().build_sample_sections(context)
        ]
