"""`flowzoo check`: the three test types of CheckList (Ribeiro et al., ACL 2020), for a conditional image generator."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from flowzoo.codecs.pixels import Pixels
from flowzoo.codecs.space import Space
from flowzoo.models.sampling.sampler import Sampler
from flowzoo.models.sampling.scorer import ImageTextScorer
from flowzoo.reporting.html import Section, write_report
from flowzoo.runs.output_paths import get_model_inputs, guard_report
from flowzoo.tools.check_suite import BehavioralTest, Suite, fill_template, load_suite
from flowzoo.utils.errors import FlowzooError
from flowzoo.utils.images import encode_png, make_image_grid
from flowzoo.utils.logs import logger
from flowzoo.utils.memory import translate_memory_errors
from flowzoo.utils.progress import ProgressTask, track_progress
from flowzoo.zoo.catalog import is_model_name
from flowzoo.zoo.resolve import load
from flowzoo.zoo.scorers import load_scorer

BRIGHTNESS_SIGNS = {"brighter": 1, "darker": -1}  # The values of `towards` that need no scorer.
MAX_REPORTED_CASES, MAX_IMAGES_PER_CASE = 9, 4


@dataclass(frozen=True)
class SuiteRunner:
    """Runs the tests of `suite` on `model`."""

    model: Sampler
    suite: Suite
    scorer: Any
    seed: int

    def sample_images(self, prompt: str, case_index: int) -> np.ndarray:
        """Sample with noise that depends only on the case. For a model without text input, `prompt` is a label."""
        indices = range(case_index * self.suite.samples, (case_index + 1) * self.suite.samples)
        condition = (None, self.model.parse_condition(None, 1, prompt)) if self.model.space.text else (prompt, None)
        return np.concatenate([batch.values for batch in self.model.generate_batches(indices, self.seed, *condition)])

    def classify_images(self, images: np.ndarray, test: BehavioralTest, values: Mapping[str, str]) -> np.ndarray:
        """Return the value of the slot `test.among` with the highest similarity to each image."""
        slot, device = str(test.among), self.model.device
        choices = self.suite.slots[slot]
        prompts = [fill_template(test.expect or test.prompt, {**values, slot: choice}) for choice in choices]
        similarity = self.scorer.embed_images(images, device) @ self.scorer.embed_prompts(prompts, device).T
        return np.array(choices)[similarity.argmax(1).cpu().numpy()]

    def score_direction(self, images: np.ndarray, towards: str) -> np.ndarray:
        """Return each image's signed brightness, or its similarity to the text `towards`."""
        if towards in BRIGHTNESS_SIGNS:
            return BRIGHTNESS_SIGNS[towards] * images.mean((1, 2, 3))
        return self.scorer.compute_agreement(images, [towards] * len(images), self.model.device).numpy()

    def run_case(
        self, test: BehavioralTest, values: Mapping[str, str], case_index: int
    ) -> tuple[str, np.ndarray, list[np.ndarray]]:
        """Return a description, the mask of failed samples, and one batch of images per prompt."""
        prompts = [fill_template(template, values) for template in (test.prompt, test.changed) if template is not None]
        batches = [self.sample_images(prompt, case_index) for prompt in prompts]
        title = " → ".join(f"“{prompt}”" for prompt in prompts)
        if test.towards is not None:
            before, after = (self.score_direction(images, fill_template(test.towards, values)) for images in batches)
            return title, after <= before, batches
        predictions = [self.classify_images(images, test, values) for images in batches]
        failed = predictions[0] != (values[str(test.among)] if test.changed is None else predictions[1])
        descriptions = [" → ".join(row) for row in np.stack(predictions, axis=1)[failed][:MAX_IMAGES_PER_CASE]]
        return f"{title}, classified as {', '.join(descriptions)}", failed, batches

    def run_test(self, test: BehavioralTest) -> tuple[dict[str, Any], Section]:
        """Return the result of `test`, and a report section with the cases that fail most often."""
        cases, failure_count, worst_cases = list(self.suite.iterate_cases(test)), 0, []
        if self.scorer:
            template = test.towards or test.expect or test.prompt
            self.scorer.log_truncations([fill_template(template, values) for values in cases])
        for case_index, values in enumerate(track_progress(cases, len(cases), test.name)):
            title, failed, batches = self.run_case(test, values, case_index)
            failure_count += int(failed.sum())
            if failed.any():
                failed_images = np.concatenate([images[failed][:MAX_IMAGES_PER_CASE] for images in batches])
                png = encode_png(make_image_grid(failed_images, columns=len(failed_images) // len(batches)))
                worst_cases.append((failed.sum(), f"{failed.sum()} of {len(failed)} fail: {title}", png))
                worst_cases = sorted(worst_cases, key=lambda case: -case[0])[:MAX_REPORTED_CASES]
        sample_count = len(cases) * self.suite.samples
        limit = self.suite.max_failures if test.max_failures is None else test.max_failures
        result = {
            "name": test.name,
            "kind": test.kind,
            "samples": sample_count,
            "failure_rate": failure_count / sample_count,
            "limit": limit,
            "passed": failure_count / sample_count <= limit,
        }
        figures = {title: png for _, title, png in worst_cases}
        notes = ["The top row shows the first prompt, and the bottom row the second."] if test.changed else []
        return result, Section(f"Failures: {test.name}", notes=notes, figures=figures, captions=True, pixels=True)


@ProgressTask("Testing")
@translate_memory_errors("running the suite", "Reduce samples in the suite.")
def check(
    model: Sampler | str | Path,
    suite: str | Path,
    *,
    scorer: str | Path | ImageTextScorer | None = None,
    seed: int = 0,
    report: str | Path | None = None,
    overwrite: bool = False,
) -> list[dict[str, Any]]:
    """Run behavioral tests on an image generator that takes prompts or labels.

    Args:
        model: A loaded model, or anything that `flowzoo.load` accepts.
        suite: The YAML file of tests.
        scorer: A contrastive model or a CLIP. Defaults to the suite's `scorer`.
        seed: The random seed of the samples.
        report: The path of an HTML report to write.
        overwrite: Whether `report` may replace a file that flowzoo did not write.

    Returns:
        One dict per test, with `name`, `kind`, `samples`, `failure_rate`, `limit` and `passed`.
    """
    config = load_suite(path := Path(suite).expanduser())
    if scorer is None and config.scorer:
        scorer = config.scorer if is_model_name(config.scorer) else path.parent / Path(config.scorer).expanduser()
    if scorer is None and (names := [test.name for test in config.tests if test.towards not in BRIGHTNESS_SIGNS]):
        raise FlowzooError(f"The test '{names[0]}' requires `scorer`: a contrastive model or a CLIP.")
    sampler = model if isinstance(model, Sampler) else load(model)
    Space(sampler.space.example_codec).require_codec(Pixels, "A behavioral test")
    if not (sampler.space.text or sampler.labels):
        raise FlowzooError("A behavioral test requires a model that takes prompts or labels, got an unconditional one.")
    with guard_report(report, [model, path, scorer, *get_model_inputs(sampler)], overwrite) as report_path:
        runner = SuiteRunner(sampler, config, scorer and load_scorer(scorer), seed)
        results, sections = zip(*map(runner.run_test, config.tests), strict=True)
        if report_path:
            summary = f"{sum(result['passed'] for result in results)} of {len(results)} tests pass."
            failures = [section for section in sections if section.figures]
            write_report(report_path, path.stem, summary, [Section("Tests", build_results_table(results)), *failures])
            logger.info(f"Report: {report}")
    return list(results)


def build_results_table(results: Sequence[Mapping[str, Any]]) -> list[list[str]]:
    """Return the `results` of `check` as a table with a header row, for the report and the command line."""
    rows = (
        [
            result["name"],
            result["kind"],
            f"{result['samples']:,}",
            f"{result['failure_rate']:.1%}",
            f"{result['limit']:.0%}",
            "pass" if result["passed"] else "FAIL",
        ]
        for result in results
    )
    return [["test", "kind", "samples", "failures", "limit", ""], *rows]
