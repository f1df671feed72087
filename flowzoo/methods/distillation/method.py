"""One-step distillation: regression on a teacher's ODE, then distribution matching."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

import torch
from annotated_types import Interval
from torch import Tensor, nn
from torch.nn import functional

from flowzoo.config.schema import PositiveFloat, PositiveInt, ProperFraction, Train, UnitInterval
from flowzoo.data.base import get_example_data
from flowzoo.data.batches import Batch
from flowzoo.flow.timesteps import TimeDistribution, transform_uniform_to_time
from flowzoo.generators.base import Condition
from flowzoo.generators.one_step import OneStepGenerator
from flowzoo.methods.base import load_default_settings
from flowzoo.methods.compatibility import require_supported_modality
from flowzoo.methods.distillation.candidate_averages import CandidateAverages
from flowzoo.methods.distillation.feature_maps import build_feature_map
from flowzoo.methods.distillation.feature_matching import FeatureMatching, SampleGradient
from flowzoo.methods.distillation.instance_noise import (
    SATURATION_THRESHOLD,
    InstanceNoise,
    compute_high_frequency_energy,
)
from flowzoo.methods.distillation.objectives.base import Play
from flowzoo.methods.distillation.objectives.combination import (
    Term,
    build_terms,
    combine_field_terms,
    find_discriminator,
)
from flowzoo.methods.distillation.objectives.discriminator import Discriminator
from flowzoo.methods.distillation.objectives.feature_objective import FeatureObjective
from flowzoo.methods.teacher_student import Teacher, TeacherStudentMethod
from flowzoo.methods.updater import freeze_parameters
from flowzoo.models.sampling.sampler import Sampler
from flowzoo.training.rng import BatchRNG
from flowzoo.utils.errors import FlowzooError
from flowzoo.utils.logs import logger
from flowzoo.utils.progress import ProgressTask
from flowzoo.utils.registry import training_methods

GENERATOR, FAKE = 0, 1  # optimizer indices
HUBER_WIDTH = 0.03
ENERGY_SAMPLE_COUNT, SAMPLES_PER_MODE = 256, 12
ROUTER_LOSS_WEIGHT = 0.01  # The router shares no weights with the network, so this only limits its effect on clipping.


@training_methods.register("distillation")
class Distillation(TeacherStudentMethod):
    """Distills `teacher` into a generator that needs one function evaluation.

    The warm start regresses the generator on the endpoints of the teacher's ODE. Distribution matching then alternates
    between a fake field, which learns the flow of the generator's samples, and the generator. The objectives `frechet`
    and `sinkhorn` compare features with those of real data instead, and need no fake field.

    Args:
        teacher: A flow, as returned by `flowzoo.load`.
        objective: The distribution-matching objective: a name, a dict of `name` and options, or an `Objective`.
            A list of these is their weighted sum, and a dict in it may have a `weight`.
        fake_steps: Updates of the fake field for each update of the generator.
        fake_lr: The fake field's learning rate.
        fake_init: The fake field's initial weights: `teacher` or `random`.
        clamp: Whether to clamp generated pixels to their range before the objectives receive them.
        times: The distribution of times in distribution matching.
        time_mean: The mean of logit(t), for `logit-normal` times.
        time_std: The standard deviation of logit(t), for `logit-normal` times.
        warm_start: The fraction of the budget for the warm start.
        warm_start_lr: The generator's learning rate in the warm start. `train.lr` applies afterwards.
        teacher_steps: The teacher's number of function evaluations for each pair.
        reuse: Steps between new batches of pairs.
        grain: The maximum standard deviation of the instance noise for images. 0 disables it.
        modes: The number of clusters that the noise of unconditional images is routed to. 0 disables routing.
        guidance: The guidance scale to distill. By default it is the teacher's.
        latent: The dimension of the generator's noise, if it is not that of an example.
        features: What `frechet` and `sinkhorn` compare: a timm name with an optional `@SIZE`, `teacher` (its
            activations) or `pixels` (the raw values). By default `resnet18.a1_in1k@48`, or `teacher` for arrays,
            latents and images under 16 pixels.
        feature_weights: A local file with the weights of the timm model.
        real_count: The maximum number of training examples whose features are cached.
        ema_decays: Decays of further EMAs in distribution matching. Each evaluation scores all, and keeps the best.
    """

    generator: OneStepGenerator
    initial_projection: Tensor
    discriminator: Discriminator | None
    checkpoint_keys: ClassVar[dict[str, str]] = {
        "initial_projection": "lift",
        "instance_noise.noise_std": "grain.level",
        "instance_noise.target_energy": "grain.wanted",
    }

    def __init__(
        self,
        teacher: Sampler,
        *,
        objective: Any = "sid",
        fake_steps: PositiveInt = 1,
        fake_lr: PositiveFloat = 6e-4,
        fake_init: Literal["teacher", "random"] = "teacher",
        clamp: bool = True,
        times: TimeDistribution = "logit-normal",
        time_mean: float = 1.0,
        time_std: PositiveFloat = 1.2,
        warm_start: UnitInterval = 0.75,
        warm_start_lr: PositiveFloat = 4e-3,
        teacher_steps: PositiveInt = 10,
        reuse: PositiveInt = 3,
        grain: UnitInterval = 0.1,
        modes: Annotated[int, Interval(ge=0, le=1024)] = 256,
        guidance: float | None = None,
        latent: PositiveInt | None = None,
        features: str | None = None,
        feature_weights: str | None = None,
        real_count: PositiveInt = 10_000,
        ema_decays: list[ProperFraction] | None = None,
        train: Train | None = None,
        seed: int = 0,
    ) -> None:
        space = teacher.space
        require_supported_modality(type(self), space)
        frozen_teacher = Teacher(teacher, guidance, teacher_steps)
        field = frozen_teacher.field
        # The router, instance noise and saturation handling need images with values in [-1, 1].
        self.generates_pixels = space.codec.value_range == (-1, 1) and len(space.shape) == 3
        mode_count = modes if self.generates_pixels and not (space.is_conditional or latent) else 0
        net = frozen_teacher.copy_network()
        generator = OneStepGenerator(
            net, field.path_spec, field.prediction, latent, space.shape, mode_count, field.min_stable_time
        )
        super().__init__(generator, frozen_teacher, reuse, train or load_default_settings("distill"), seed)
        if latent:
            self.register_buffer("initial_projection", generator.input.weight.detach().clone())
        terms = build_terms(objective)
        self.objectives, self.objective = [term.objective for term in terms], combine_field_terms(terms)
        self.discriminator, self.discriminator_weight = find_discriminator(terms) or (None, 0.0)
        self.fake = (
            frozen_teacher.build_trainable_field(fake_init == "random")
            if self.objective or self.discriminator
            else None
        )
        if self.discriminator:
            self.discriminator.create_head(field.net, space)
        self.clamp, self.candidates = clamp, CandidateAverages(generator, ema_decays or ())
        self.feature_matching = self.build_feature_matching(terms, features, feature_weights, real_count)
        has_instance_noise = grain and self.objective and self.generates_pixels and min(space.shape[1:]) > 1
        self.instance_noise = InstanceNoise(grain) if has_instance_noise else None
        self.fake_steps, self.fake_lr, self.time_distribution = fake_steps, fake_lr, (times, time_mean, time_std)
        self.warm_start, self.warm_start_lr, self.is_matching_distribution = warm_start, warm_start_lr, False
        if field.coupling != "independent" and self.objective and warm_start < 1:
            # A fake field is compared with the field E[v | x_t] of independent pairs.
            logger.info(f"The teacher was trained on {field.coupling} pairs, so it is distilled by regression alone.")
            self.warm_start = 1.0
        self.uses_real_batch = bool(self.discriminator or (self.objective and self.objective.needs_data))
        self.needs_data |= (self.uses_real_batch or bool(self.feature_matching)) and self.warm_start < 1
        # Evaluation is scheduled in the first phase, from that phase's cost.
        matching_pass_count = 3 + (4 * fake_steps + 4 if self.fake else 0) + (3 if self.feature_matching else 0)
        self.forward_pass_count = 3 + teacher_steps / reuse if self.warm_start else matching_pass_count

    def build_feature_matching(
        self, terms: list[Term], features: str | None, feature_weights: str | None, real_count: int
    ) -> FeatureMatching | None:
        """Load the feature map if any of `terms` uses one, and record it in the metadata."""
        terms = [term for term in terms if isinstance(term.objective, FeatureObjective)]
        if not terms:
            if features or feature_weights:
                raise FlowzooError(
                    f"`features`={features!r} and `feature_weights`={feature_weights!r} need 'frechet' or 'sinkhorn' "
                    "in `objective`."
                )
            return None
        if self.space.takes_vectors:
            raise FlowzooError(
                f"{type(terms[0].objective).__name__} compares examples within a label, but the teacher takes prompts "
                "or continuous conditions. Use 'sid' as `objective`."
            )
        feature_map = build_feature_map(
            features, feature_weights, self.teacher.field, self.space, self.generates_pixels
        )
        self.feature_objectives = nn.ModuleList(term.objective for term in terms)  # Checkpoints store their buffers.
        self.metadata.training_features |= feature_map.pretrained_networks
        return FeatureMatching(self, terms, feature_map, real_count)

    def train_on(self, batch: Batch, rng: BatchRNG) -> None:
        """Run one regression update, or `fake_steps` updates of the fake field and one of the generator."""
        if not self.is_matching_distribution:
            pairs = batch.noise, batch.x, batch.condition
            self.update(self.compute_regression_loss, batch, *pairs, name="regression_loss")
            return
        real_examples = [batch.x] if self.uses_real_batch else []
        for _ in range(self.fake_steps if self.fake else 0):
            inputs = *self.sample_loss_inputs(rng, batch.condition), *real_examples
            self.update(self.compute_fake_loss, batch, *inputs, optimizer_index=FAKE, name="fake_loss")
        inputs = self.prepare_generator_inputs(batch, rng)
        with freeze_parameters(self.collect_fake_modules()):
            self.update(self.compute_generator_loss, batch, *inputs, name="generator_loss")
        self.candidates.update_weights()
        if self.instance_noise:
            self.instance_noise.update_noise_std(self.all_reduce_sum, batch.total)

    def compute_regression_loss(self, noise: Tensor, target: Tensor, condition: Condition) -> Tensor:
        """Return the pseudo-Huber loss, which blurs ambiguous targets less than the squared error does."""
        router = self.generator.router
        mode = router.find_nearest_clusters(target) if router else None
        sample = self.generator(noise, condition, mode)
        if self.generates_pixels:
            # Decoding clamps pixels, so overshooting a saturated target is not an error. This keeps backgrounds clean.
            saturated_target = target.sign() * (sample.detach() * target.sign()).clamp_min(1)
            target = torch.where(target.abs() > SATURATION_THRESHOLD, saturated_target, target)
        loss = ((sample - target).square() + HUBER_WIDTH**2).sqrt().reshape(len(target), -1).mean(1)
        if router and mode is not None:
            loss = loss + ROUTER_LOSS_WEIGHT * functional.cross_entropy(
                router.compute_logits(noise), mode, reduction="none"
            )
        return loss

    def compute_fake_loss(
        self, z: Tensor, x0: Tensor, t: Tensor, condition: Condition, noise: Tensor, x1: Tensor | None = None
    ) -> Tensor:
        """Return the fake field's loss on the samples G(z), and on the real examples `x1` if they are given."""
        with torch.no_grad():
            sample = self.generate_samples(z, condition)
        losses = []
        if self.objective:
            play = self.build_play(sample, x0, t, condition, noise, x1 if self.objective.needs_data else None)
            losses.append(self.teacher.field.compute_loss_weight(t) * self.objective.fake_loss(play))
        if self.discriminator:
            logits = (self.discriminator(self.fake, x0, examples, t, condition) for examples in (sample, x1))
            losses.append(self.discriminator_weight * self.discriminator.compute_fake_loss(*logits))
        return sum(losses[1:], losses[0])

    def compute_generator_loss(
        self,
        z: Tensor,
        x0: Tensor,
        t: Tensor,
        condition: Condition,
        noise: Tensor,
        features: SampleGradient | None = None,
    ) -> Tensor:
        """Return the loss of each sample G(z). `features` is the result of the feature objectives for the same z."""
        sample = features.sample if features and features.sample.requires_grad else self.generate_samples(z, condition)
        if self.instance_noise:
            self.instance_noise.record_energy(sample)
        losses = [features.attach_loss(sample)] if features else []
        if self.objective:
            play = self.build_play(sample, x0, t, condition, noise)
            losses.append(self.teacher.field.compute_loss_weight(t) * self.objective.generator_loss(play))
        if self.discriminator:
            logits = self.discriminator(self.fake, x0, sample, t, condition)
            losses.append(self.discriminator_weight * self.discriminator.compute_generator_loss(logits))
        return sum(losses[1:], losses[0])

    def prepare_generator_inputs(self, batch: Batch, rng: BatchRNG) -> tuple[Any, ...]:
        """Return the arguments of `compute_generator_loss`."""
        if not self.feature_matching:
            return self.sample_loss_inputs(rng, batch.condition)
        labels, condition = self.feature_matching.sample_labels(batch, rng)
        inputs = self.sample_loss_inputs(rng, condition)
        return *inputs, self.feature_matching.compute_gradient(batch, rng, inputs[0], labels, condition)

    def sample_loss_inputs(self, rng: BatchRNG, condition: Condition) -> tuple[Any, ...]:
        """Return (z, x0, t, condition, instance noise). The path's noise x0 is independent of the generator's z."""
        z, x0, t = rng.sample_normal(self.noise_shape), rng.sample_normal(self.space.shape), self.draw_times(rng)
        return z, x0, t, condition, rng.sample_normal(self.space.shape if self.instance_noise else (0,))

    def draw_times(self, rng: BatchRNG) -> Tensor:
        """Return a time in the teacher's interval for each example, shape (batch_size,)."""
        return self.teacher.field.map_to_interval(
            transform_uniform_to_time(rng.sample_uniform(), *self.time_distribution)
        )

    def generate_samples(self, z: Tensor, condition: Condition) -> Tensor:
        """Return G(z). With `clamp`, it is clamped to the codec's value range as in decoding."""
        sample: Tensor = self.generator(z, condition)
        return self.space.codec.clamp_to_range(sample) if self.clamp else sample

    def build_play(
        self, sample: Tensor, x0: Tensor, t: Tensor, condition: Condition, noise: Tensor, x1: Tensor | None = None
    ) -> Play:
        """Interpolate `sample` along the teacher's path, and bind both fields to `condition`."""
        assert self.fake is not None
        sample = self.instance_noise(sample, noise) if self.instance_noise else sample
        path, fake = self.fake.path, partial(self.fake, condition=condition)
        real = None if x1 is None else path.interpolate(x0, x1, t)
        return Play(sample, *path.interpolate(x0, sample, t), t, self.teacher.bind_velocity(condition), fake, real)

    def get_teacher_noise(self, noise: Tensor, rng: BatchRNG) -> Tensor:
        """Project a latent of another dimension to the teacher's shape, with the generator's initial input layer."""
        if not self.generator.latent:
            return noise
        return (noise @ self.initial_projection.T).float().view(-1, *self.space.shape)

    def prepare_batch(self, batch: Batch, rng: BatchRNG) -> Batch:
        """Select the phase. Return teacher pairs in the warm start, and only a condition afterwards."""
        # A larger budget can return a resumed run to the warm start.
        if self.is_matching_distribution != (self.progress.fraction >= self.warm_start):
            self.switch_phase()
        if not self.is_matching_distribution:
            return super().prepare_batch(batch, rng)
        if self.feature_matching and (data := get_example_data(self.trainer)):
            self.feature_matching.prepare_step(data, self.progress.step)
        return batch._replace(condition=self.sample_condition(batch, rng))

    def switch_phase(self) -> None:
        """Switch between the warm start and distribution matching, and reset the state that depends on the loss."""
        self.is_matching_distribution = not self.is_matching_distribution
        self.pair_cache.clear()
        self.candidates.reset_weights()
        self.progress.restart_warmup()
        self.trainer.optimizers[GENERATOR].state.clear()
        if self.step_graph:
            self.step_graph.function.reset()
        if self.instance_noise and self.is_matching_distribution:
            energies = map(compute_high_frequency_energy, self.iterate_teacher_samples(ENERGY_SAMPLE_COUNT))
            self.instance_noise.set_target_energy(torch.cat(list(energies)).mean())

    def configure_optimizers(self) -> Any:
        """Return the optimizers of the generator and, if there is one, the fake field."""
        return self.build_optimizers(self.generator, *([self.collect_fake_modules()] if self.fake else []))

    def collect_fake_modules(self) -> nn.Module:
        """Return what the fake field's update trains: that field and the discriminator, as far as they exist."""
        return nn.ModuleList(module for module in (self.fake, self.discriminator) if module)

    def list_candidate_models(self) -> list[Sampler]:
        """Add the averages of `ema_decays` in distribution matching."""
        model = self.sampler()
        return [model, *(self.candidates.iterate_models(model) if self.is_matching_distribution else ())]

    def compute_learning_rate(self, optimizer_index: int) -> float:
        """Give each phase its own warmup and decay."""
        warmup = self.settings.warmup
        if not self.is_matching_distribution:
            return self.warm_start_lr * self.progress.compute_lr_factor(warmup, decay=0.5, end=self.warm_start)
        peak_lr = self.fake_lr if optimizer_index == FAKE else self.settings.lr
        return peak_lr * self.progress.compute_lr_factor(warmup, self.settings.decay)

    def on_train_start(self) -> None:
        """Initialize the router's cluster centers by k-means on the teacher's samples."""
        self.candidates.track_generator(self.generator)
        if self.feature_matching:
            self.feature_matching.real = None  # An earlier `fit` may have used other data or another device.
        router = self.generator.router
        if router and not router.centres.any():  # A resumed run, or one with `init`, has them already.
            from sklearn.cluster import KMeans

            sample_count, thumbnails = SAMPLES_PER_MODE * len(router.centres), list[Tensor]()
            with ProgressTask("Clustering the teacher's samples") as bar:
                for samples in self.iterate_teacher_samples(sample_count):
                    thumbnails.append(router.compute_thumbnails(samples))
                    bar.update_progress(sum(map(len, thumbnails)) / sample_count)
            centers = KMeans(len(router.centres), random_state=0).fit(torch.cat(thumbnails).numpy()).cluster_centers_
            router.initialize_clusters(torch.tensor(self.trainer.strategy.broadcast(centers), device=self.device))
        super().on_train_start()

    def iterate_teacher_samples(self, sample_count: int) -> Iterator[Tensor]:
        """Yield batches of the teacher's samples, encoded, on the CPU."""
        data = get_example_data(self.trainer)
        vectors = data.train_dataset.subsample_vectors(sample_count) if data and self.space.takes_vectors else None
        batches = self.teacher.model.generate_batches(
            range(sample_count), self.seed, None, vectors, self.settings.micro_batch
        )
        return (self.space.codec.encode(batch.values) for batch in batches)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Add the phase."""
        super().on_save_checkpoint(checkpoint)
        checkpoint["flowzoo"]["in_game"] = self.is_matching_distribution

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Restore the phase."""
        super().on_load_checkpoint(checkpoint)
        self.is_matching_distribution = checkpoint["flowzoo"]["in_game"]
