"""`Sampler`: the interface of a trained model for sampling and evaluation, independent of its training method."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from flowzoo.codecs.base import SampleFilter
from flowzoo.codecs.pixels import Pixels
from flowzoo.codecs.space import Space
from flowzoo.generators.base import Condition, SamplingConfig, StoredModule
from flowzoo.models.metadata import ModelMetadata
from flowzoo.models.sampling.conditions import parse_condition, parse_prompts
from flowzoo.models.sampling.densities import compute_log_likelihood
from flowzoo.models.sampling.noise import NOISE_BLOCK_SIZE, sample_noise
from flowzoo.models.sampling.rejection import sample_with_rejection
from flowzoo.models.sampling.samples import Samples, track_progress
from flowzoo.models.sampling.scorer import GUIDANCE_LOGIT_SCALE, ImageTextScorer
from flowzoo.utils.errors import FlowzooError
from flowzoo.utils.memory import SAMPLING_REMEDY, translate_memory_errors
from flowzoo.utils.progress import ProgressTask


def get_default_device() -> torch.device:
    """Return the available accelerator, or else the CPU."""
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def require_at_least(minimum: int, **arguments: int | None) -> None:
    """Raise if one of the named `arguments` is less than `minimum`. None is accepted."""
    for name, value in arguments.items():
        if value is not None and value < minimum:
            raise FlowzooError(f"`{name}` must be >= {minimum}, got {value}.")


@dataclass(frozen=True)
class Sampler:
    """A trained model, as returned by `flowzoo.load`.

    Attributes:
        generator: The trained module. That of a contrastive model is not a `Generator`, so sampling raises.
        space: The codec and the conditions.
        sampling: The default solver, step count and guidance scale.
        supports_null_condition: Whether the model was also trained with the null condition.
        metadata: The provenance and metrics.
        load_scorer: Resolves a `scorer` argument that is a name or path.
        precision: "32", or "bf16" to run the network in mixed bfloat16.
    """

    generator: StoredModule
    space: Space
    sampling: SamplingConfig
    supports_null_condition: bool = True
    metadata: ModelMetadata = field(default_factory=ModelMetadata)
    load_scorer: Callable[[str | Path], ImageTextScorer] | None = None
    precision: str = "32"

    @property
    def device(self) -> torch.device:
        """The device of the weights."""
        return next(self.generator.parameters(), torch.empty(0)).device

    @property
    def labels(self) -> tuple[str, ...]:
        """The class names."""
        return self.space.labels

    @property
    def data_section(self) -> dict[str, Any]:
        """A copy of the `data` section of the training recipe."""
        return dict(self.metadata.data)

    @property
    def noise_shape(self) -> tuple[int, ...]:
        """The shape of the noise for one sample."""
        return self.generator.latent_shape or self.space.shape

    def with_sampling_config(
        self, solver: str | None = None, steps: int | None = None, guidance: float | None = None
    ) -> Self:
        """Return this model with other sampling settings. Raises if the generator would ignore one."""
        requested: dict[str, Any] = {"solver": solver, "steps": steps, "guidance": guidance}
        overrides = {name: value for name, value in requested.items() if value is not None}
        for name, value in overrides.items():
            if name not in self.generator.sampling_options and value != getattr(self.sampling, name):
                raise FlowzooError(f"This {self.generator.kind} model has no {name} to set, but `{name}` is {value}.")
        sampling = replace(self.sampling, **overrides)
        if sampling.is_adaptive and steps is not None:
            raise FlowzooError(f"`steps` is {steps}, but {sampling.solver} is adaptive. Omit it, or set `solver`.")
        require_at_least(1, steps=sampling.steps)
        if not math.isfinite(sampling.guidance):
            raise FlowzooError(f"`guidance` must be finite, got {sampling.guidance}.")
        if sampling.guidance != 1 and not (self.space.is_conditional and self.supports_null_condition):
            raise FlowzooError(
                f"Guidance needs a model trained with labels or conditions and method.condition_dropout > 0, "
                f"but `guidance` is {sampling.guidance}."
            )
        return replace(self, sampling=sampling)

    def with_precision(self, precision: str | int | None) -> Self:
        """Return this model with the network in `precision`: 32 or "bf16". None keeps the current one."""
        if str(precision := precision or self.precision) not in ("32", "bf16"):
            raise FlowzooError(f"`precision` must be 32 or bf16, got {precision!r}.")
        return replace(self, precision=str(precision))

    @translate_memory_errors("sampling", SAMPLING_REMEDY)
    def sample(
        self,
        n: int,
        *,
        seed: int = 0,
        steps: int | None = None,
        solver: str | None = None,
        guidance: float | None = None,
        label: str | int | None = None,
        condition: np.ndarray | None = None,
        where: Mapping[Any, Any] | None = None,
        batch_size: int | None = None,
        prompt: str | Sequence[str] | None = None,
        scorer: str | Path | ImageTextScorer | None = None,
        steer: float | None = None,
        best_of: int | None = None,
        precision: str | int | None = None,
    ) -> Any:
        """Generate samples. Sample i depends only on `seed` and i.

        Args:
            n: The number of samples.
            seed: The noise seed.
            steps: The number of solver steps. This and the next two default to the model's settings.
            solver: A name in `flowzoo.solvers`.
            guidance: The classifier-free guidance scale.
            label: The class of all samples. By default, classes have their training frequencies.
            condition: One continuous condition, or `n` of them.
            where: For a table, the value that each named column must have.
            batch_size: The number of samples on the device at once.
            prompt: One prompt, or several that are used cyclically.
            scorer: A contrastive model or a CLIP model, for `steer` and `best_of`.
            steer: The strength of guidance by the scorer's gradient.
            best_of: The number of candidates from which the scorer selects each sample.
            precision: 32 (the default), or "bf16" to run the network in mixed bfloat16.

        Returns:
            uint8 images (n, height, width, channels), an array (n, ...) in the data's units, or a DataFrame.
        """
        require_at_least(1, n=n)
        model = self.with_sampling_config(solver, steps, guidance).with_precision(precision)
        batches = model.stream_samples(n, seed, label, condition, where, batch_size, prompt, scorer, steer, best_of)
        return self.space.codec.format_samples(np.concatenate([batch.values for batch in track_progress(batches, n)]))

    def stream_samples(
        self,
        n: int,
        seed: int = 0,
        label: str | int | None = None,
        condition: np.ndarray | None = None,
        where: Mapping[Any, Any] | None = None,
        batch_size: int | None = None,
        prompt: str | Sequence[str] | None = None,
        scorer: str | Path | ImageTextScorer | None = None,
        steer: float | None = None,
        best_of: int | None = None,
    ) -> Iterator[Samples]:
        """Validate the arguments of `sample`, and return an iterator over batches of the samples."""
        self.generator.require_generator()
        require_at_least(0, seed=seed)
        require_at_least(1, batch_size=batch_size, best_of=best_of)
        sample_filter = self.space.codec.build_sample_filter(where)
        if scorer is not None or steer is not None or best_of is not None:
            if condition is not None:
                raise FlowzooError("`scorer` takes `prompt`, and cannot be combined with `condition`.")
            return self._stream_scored_samples(n, seed, label, prompt, scorer, steer, best_of, batch_size)
        vectors = self.parse_condition(condition, n, prompt)
        if sample_filter is None:
            return self.generate_batches(range(n), seed, label, vectors, batch_size)
        if vectors is not None:  # Rejection would break the correspondence between conditions and samples.
            raise FlowzooError("This model uses rejection sampling, so it takes no `condition` or `prompt`.")
        if label is not None and not self.labels:
            raise FlowzooError(f"This model takes no label, but `label` is '{label}'. Select rows with `where`.")
        return self._stream_filtered_samples(n, seed, label, sample_filter, bool(where), batch_size)

    def parse_condition(
        self, condition: np.ndarray | None, n: int, prompt: str | Sequence[str] | None = None
    ) -> np.ndarray | None:
        """Validate the continuous conditions or prompts of `n` samples, and return them with one in each row."""
        return parse_condition(self.space, condition, prompt, n, is_required=not self.supports_null_condition)

    def generate_batches(
        self,
        indices: range,
        seed: int = 0,
        label: str | int | None = None,
        vectors: np.ndarray | None = None,
        batch_size: int | None = None,
        steering: tuple[ImageTextScorer, float] | None = None,
    ) -> Iterator[Samples]:
        """Yield the samples with the given `indices`, without rejection. Sample i takes `vectors[i % len(vectors)]`."""
        require_at_least(0, seed=seed)
        require_at_least(1, batch_size=batch_size)
        if self.space.text:
            self.space.text.device = self.device
        # The step sizes of an adaptive solver depend on the batch, so its batches are aligned noise blocks.
        is_aligned = self.sampling.is_adaptive
        size = NOISE_BLOCK_SIZE if is_aligned else batch_size or self.space.codec.get_default_batch_size(self.device)
        for start in range(indices.start - indices.start % size if is_aligned else indices.start, indices.stop, size):
            stop = start + size if is_aligned else min(start + size, indices.stop)
            noise, labels = self._sample_inputs(range(start, stop), seed, label)
            batch_vectors = None if vectors is None else vectors[np.arange(start, stop) % len(vectors)]
            prompts = batch_vectors if batch_vectors is not None and batch_vectors.dtype == object else None
            x, nfe = self.generate_encoded(
                noise, self.space.encode_condition(len(noise), labels, batch_vectors), prompts, steering
            )
            requested = slice(max(indices.start - start, 0), indices.stop - start)
            values = self.space.codec.decode(x[requested])
            labels, prompts = (None if array is None else array[requested] for array in (labels, prompts))
            yield Samples(values, labels, nfe * len(values), prompts)

    def generate_encoded(
        self,
        noise: Tensor,
        condition: Condition,
        prompts: Any = None,
        steering: tuple[ImageTextScorer, float] | None = None,
    ) -> tuple[Tensor, int]:
        """Return encoded samples and the NFE of each. `steering` is a scorer and its strength toward `prompts`."""
        generator = self.generator.require_generator()
        input_sizes: list[int] = []
        condition = {name: value.to(self.device) for name, value in condition.items()}
        inputs = (
            noise.to(self.device),
            condition,
            self.space.build_null_condition(len(noise), self.device),
            self.sampling,
        )
        with (
            generator.net.register_forward_pre_hook(lambda _, arguments: input_sizes.append(len(arguments[0]))),
            torch.no_grad(),
            torch.autocast(self.device.type, torch.bfloat16) if self.precision == "bf16" else nullcontext(),
        ):
            if steering:
                scorer, strength = steering
                similarity = scorer.build_similarity_function(prompts.tolist(), self.device)
                x = generator.generate_steered(*inputs, similarity, strength * GUIDANCE_LOGIT_SCALE)
            else:
                x = generator.generate(*inputs)
        if not x.isfinite().all():
            raise FlowzooError(
                "The model generated non-finite samples (NaN or infinity). "
                "Its training may have diverged: use an earlier checkpoint, or a lower `guidance`."
            )
        return x, sum(input_sizes) // len(noise)

    @ProgressTask("Computing likelihoods")
    @translate_memory_errors("computing likelihoods", "Pass fewer examples as data, or exact=False.")
    def log_likelihood(
        self,
        data: np.ndarray,
        *,
        label: str | int | None = None,
        condition: np.ndarray | None = None,
        solver: str = "dopri5",
        steps: int | None = None,
        exact: bool | None = None,
        seed: int = 0,
    ) -> np.ndarray:
        """Compute the log-density of examples under a flow of pixels or arrays.

        Images are dequantized uniformly, so their result estimates a lower bound on the log-probability.

        Args:
            data: Examples of shape (n, *example_shape), in the units of the samples.
            label: The class of all examples.
            condition: One continuous condition, or n of them.
            solver: A name in `flowzoo.solvers`.
            steps: The number of steps of a fixed-step solver.
            exact: Whether to compute the exact divergence instead of Hutchinson's unbiased estimate. By default,
                it is exact for examples of up to 16 values.
            seed: The seed of the probes and the dequantization noise.

        Returns:
            Log-densities of shape (n,), in nats and in the data's units.
        """
        generator, data = self.generator.require_generator(), np.asarray(data)
        if self.labels and label is None and not self.supports_null_condition:
            raise FlowzooError("This model has only conditional densities: pass `label`.")
        if data.shape[1:] != self.space.example_shape or not len(data):
            raise FlowzooError(f"`data` must contain examples of shape {self.space.example_shape}, got {data.shape}.")
        n, vectors = len(data), self.parse_condition(condition, len(data))
        labels = None if label is None else np.full(n, self.space.get_label_index(label))
        encoded = self.space.encode_condition(
            n, labels, None if vectors is None else vectors[np.arange(n) % len(vectors)]
        )
        sampling = (
            self.with_sampling_config(solver, steps).sampling
            if "solver" in generator.sampling_options
            else self.sampling
        )
        return compute_log_likelihood(generator, self.space.codec, data, encoded, sampling, exact, seed, self.device)

    def _sample_inputs(self, indices: range, seed: int, label: str | int | None) -> tuple[Tensor, np.ndarray | None]:
        """Return the noise and the label indices of the samples `indices`."""
        noise, quantiles = sample_noise(indices, self.noise_shape, seed)
        if label is not None:
            return noise, np.full(len(indices), self.space.get_label_index(label))
        return noise, self.space.transform_uniform_to_labels(quantiles).numpy() if self.labels else None

    def _stream_filtered_samples(
        self,
        n: int,
        seed: int,
        label: str | int | None,
        sample_filter: SampleFilter,
        has_where: bool,
        batch_size: int | None,
    ) -> Iterator[Samples]:
        size = batch_size or self.space.codec.get_default_batch_size(self.device)

        def generate_candidates(indices: range) -> Samples:
            encoded, label_batches = [], []
            for start in range(0, len(indices), size):
                noise, labels = self._sample_inputs(indices[start : start + size], seed, label)
                condition = self.space.encode_condition(len(noise), labels, None) | sample_filter.condition
                encoded.append(self.generate_encoded(noise, condition)[0])
                label_batches += [] if labels is None else [labels]
            values = self.space.codec.decode(torch.cat(encoded))  # One call amortizes the overhead per column.
            return Samples(values, np.concatenate(label_batches) if label_batches else None, 0)

        return sample_with_rejection(generate_candidates, sample_filter.accept, n, has_where)

    def _stream_scored_samples(
        self,
        n: int,
        seed: int,
        label: str | int | None,
        prompt: str | Sequence[str] | None,
        scorer: str | Path | ImageTextScorer | None,
        steer: float | None,
        best_of: int | None,
        batch_size: int | None,
    ) -> Iterator[Samples]:
        """Sample with a scorer. The model itself need not take prompts."""
        if scorer is None or prompt is None or (steer is None and best_of is None):
            arguments = {"scorer": scorer, "prompt": prompt, "steer": steer, "best_of": best_of}
            raise FlowzooError(
                "`scorer` must be combined with `prompt`, and with `steer`, `best_of` or both. "
                f"Got only {', '.join(f'`{name}`' for name, value in arguments.items() if value is not None)}."
            )
        if self.space.modality != Pixels.modality or self.space.vector_codec:
            raise FlowzooError("`scorer` requires an image model without continuous conditions.")
        if steer is not None:
            self.space.require_codec(Pixels, "`steer`")
            if not math.isfinite(steer):
                raise FlowzooError(f"`steer` must be finite, got {steer}.")
        prompts = self.parse_condition(None, n, prompt) if self.space.text else parse_prompts(prompt)
        assert prompts is not None
        if not isinstance(scorer, ImageTextScorer):
            if self.load_scorer is None:
                raise FlowzooError(f"Only a loaded or trained model can resolve the name in `scorer`, got {scorer}.")
            scorer = self.load_scorer(scorer)
        scorer.log_truncations(prompts.tolist())
        steering = (scorer, steer) if steer else None
        if not best_of:
            return self.generate_batches(range(n), seed, label, prompts, batch_size, steering)
        # Sample i is the best of the candidates i·best_of, ..., (i + 1)·best_of − 1.
        size = max((batch_size or self.space.codec.get_default_batch_size(self.device)) // best_of, 1)
        chunks = (range(start * best_of, min(start + size, n) * best_of) for start in range(0, n, size))
        candidate_prompts = prompts.repeat(best_of)
        candidates = (
            list(self.generate_batches(chunk, seed, label, candidate_prompts, batch_size, steering)) for chunk in chunks
        )
        return (
            scorer.select_best(Samples.concatenate_batches(batches), best_of, self.device) for batches in candidates
        )
