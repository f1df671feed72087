"""IT-GAN (arXiv 2202.03636): a Wasserstein GAN on an autoencoder's codes, with an invertible generator."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from flowzoo.codecs.space import Space
from flowzoo.config.schema import PositiveFloat, PositiveInt, ProperFraction, Train
from flowzoo.data.batches import Batch
from flowzoo.generators.neural_ode import NeuralODEGenerator, build_perceptron
from flowzoo.methods.base import Method, load_default_settings
from flowzoo.methods.compatibility import require_supported_modality
from flowzoo.methods.updater import freeze_parameters
from flowzoo.training.rng import BatchRNG
from flowzoo.utils.errors import FlowzooError
from flowzoo.utils.registry import training_methods

AUTOENCODER, GENERATOR, CRITIC = range(3)  # optimizer indices
GRADIENT_PENALTY_WEIGHT = 10


@training_methods.register("it-gan")
class ITGAN(Method):
    """Trains IT-GAN on a table with `data.numbers=modes`.

    Args:
        net: The network `gated`, which is the generator's ODE function.
        gamma: The weight of the real rows' negative log-density. Above 0 it moves samples toward the real rows, and
            below 0 away from them.
        critic_period: Steps between critic updates.
        generator_period: Steps between adversarial updates of the generator.
        density_period: Steps between updates on the density term.
        widths: The encoder's hidden widths, which the decoder mirrors.
        critic_widths: The critic's hidden widths.
        critic_dropout: The critic's dropout probability.
        ode_steps: The number of midpoint steps.
        adversarial_lr: The learning rate of the critic and the generator. `train.lr` is the autoencoder's.
        least_deviation: The minimum learned standard deviation of numeric columns. At the paper's 0.01, their loss
            dominates that of the categorical columns.
    """

    generator: NeuralODEGenerator
    modality_hint = "IT-GAN needs a table."
    supported_modalities = ("table",)
    table_generator_kind, selects_by_sample_metric = NeuralODEGenerator.kind, True
    checkpoint_keys: ClassVar[dict[str, str]] = {"numeric_std": "deviation"}
    token_offsets: Tensor
    is_numeric: Tensor

    def __init__(
        self,
        net: nn.Module,
        *,
        gamma: float = 0.0,
        critic_period: PositiveInt = 1,
        generator_period: PositiveInt = 1,
        density_period: PositiveInt = 6,
        widths: tuple[PositiveInt, ...] = (256, 128),
        critic_widths: tuple[PositiveInt, ...] = (256, 256),
        critic_dropout: ProperFraction = 0.5,
        ode_steps: PositiveInt = 3,
        adversarial_lr: PositiveFloat = 6e-4,
        least_deviation: PositiveFloat = 0.1,
        space: Space | None = None,
        train: Train | None = None,
        seed: int = 0,
    ) -> None:
        if space is None:
            raise FlowzooError("IT-GAN needs a table, got `space`=None. Pass `space=data.space`.")
        require_supported_modality(type(self), space)
        if not hasattr(net, "size"):
            raise FlowzooError(f"IT-GAN needs network.name=gated, got {type(net).__name__}.")
        vocabulary = space.codec.vocabulary
        token_counts = [len(slot["counts"]) for slot in vocabulary]
        generator = NeuralODEGenerator(net, token_counts, widths, ode_steps)
        super().__init__(generator, space, train or load_default_settings("itgan"), seed)
        self.encoder = build_perceptron([sum(token_counts) + len(token_counts), *widths, generator.size])
        self.critic = build_perceptron(
            [generator.size, *critic_widths, 1], lambda: [nn.LeakyReLU(0.2), nn.Dropout(critic_dropout)]
        )
        self.numeric_std = nn.Parameter(torch.full((len(token_counts),), 0.1))
        self.register_buffer("token_offsets", torch.tensor([0, *token_counts[:-1]]).cumsum(0), persistent=False)
        self.register_buffer("is_numeric", torch.tensor([any(slot["spans"]) for slot in vocabulary]), persistent=False)
        self.adversarial_lr, self.min_std = adversarial_lr, least_deviation
        self.gamma, self.periods = gamma, (critic_period, generator_period, density_period)

    def train_on(self, batch: Batch, rng: BatchRNG) -> None:
        """Update the autoencoder, and then the critic and the generator if their periods divide the step."""
        assert batch.x is not None
        is_critic_due, is_generator_due, is_density_due = (self.progress.step % period == 0 for period in self.periods)
        rows, noise = self.encode_one_hot(batch.x), rng.sample_normal((self.generator.size,))
        # All losses share one ODE solve. Micro-batches cannot share its autograd graph, so they solve again.
        with torch.set_grad_enabled(is_generator_due and not self.settings.micro_batch):
            fake = self.generator(noise)
        with freeze_parameters(self.critic):
            self.update(self.compute_autoencoder_loss, batch, batch.x, rows, fake.detach(), name="autoencoder_loss")
        with torch.no_grad():
            self.numeric_std.clamp_(self.min_std, 1)
            real = self.encoder(rows).float()
        if is_critic_due:
            inputs = real, fake.detach(), rng.sample_uniform()
            self.update(self.compute_critic_loss, batch, *inputs, optimizer_index=CRITIC, name="critic_loss")
        if is_generator_due:
            with freeze_parameters(self.critic):
                self.update(
                    self.compute_generator_loss, batch, noise, fake, optimizer_index=GENERATOR, name="generator_loss"
                )
        if is_density_due:
            probe = rng.sample_normal((self.generator.size,)).sign()
            self.update(self.compute_density_loss, batch, real, probe, optimizer_index=GENERATOR, name="density_loss")

    def encode_one_hot(self, x: Tensor) -> Tensor:
        """Return the encoder's input for rows (batch, slots, 2): one-hot tokens, then the positions within them."""
        tokens = x[..., 0].long() + self.token_offsets
        return torch.cat([x.new_zeros(len(x), sum(self.generator.tokens)).scatter_(1, tokens, 1), x[..., 1]], dim=1)

    def compute_autoencoder_loss(self, x: Tensor, rows: Tensor, fake: Tensor) -> Tensor:
        """Return 2·reconstruction + ½‖h‖² + mean (E(R(G(z))) − G(z))² − D(h), where h = E(x)."""
        code = self.encoder(rows).float()
        (logits, positions), tokens = self.generator.decode(code), x[..., 0].long().T
        token_log_likelihood: Any = sum(
            slot_logits.log_softmax(0).gather(0, slot_tokens[None])[0]
            for slot_logits, slot_tokens in zip(logits, tokens, strict=True)
        )
        std = self.numeric_std
        position_nll = (((positions - x[..., 1]) / std).square() / 2 + std.log()) * self.is_numeric
        logits, positions = self.generator.decode(fake)
        probabilities = [slot_logits.softmax(0) for slot_logits in logits]
        reencoded = self.encoder(torch.cat([*probabilities, positions.T * self.is_numeric[:, None]]).T)
        regularization = code.square().sum(1) / 2 + (reencoded - fake).square().mean(1)
        return 2 * (position_nll.sum(1) - token_log_likelihood) + regularization - self.critic(code)[:, 0]

    def compute_critic_loss(self, real: Tensor, fake: Tensor, mixing_weight: Tensor) -> Tensor:
        """Return the Wasserstein loss with a gradient penalty (WGAN-GP)."""
        interpolated = torch.lerp(real, fake, mixing_weight[:, None]).requires_grad_()
        (gradient,) = torch.autograd.grad(self.critic(interpolated).sum(), interpolated, create_graph=True)
        gradient_norm = gradient.norm(dim=1)
        return (self.critic(fake) - self.critic(real))[:, 0] + GRADIENT_PENALTY_WEIGHT * (gradient_norm - 1).square()

    def compute_generator_loss(self, noise: Tensor, fake: Tensor) -> Tensor:
        """Return −D(G(z))."""
        return -self.critic(fake if fake.requires_grad else self.generator(noise))[:, 0]

    def compute_density_loss(self, real: Tensor, probe: Tensor) -> Tensor:
        """Return −γ·log p(h), by Hutchinson's estimator with `probe`, plus the ODE's regularization."""
        inverse = self.generator.invert_codes(real, probe[None])
        return -self.gamma * inverse.log_density + inverse.ode_regularization

    def configure_optimizers(self) -> Any:
        """Return the optimizers of the autoencoder, the generator and the critic."""
        autoencoder = nn.ModuleList([self.encoder, self.generator.decoder, nn.ParameterList([self.numeric_std])])
        return self.build_optimizers(autoencoder, self.generator.net, self.critic)

    def compute_learning_rate(self, optimizer_index: int) -> float:
        """Scale the schedule to `adversarial_lr` for the generator and the critic."""
        factor = 1 if optimizer_index == AUTOENCODER else self.adversarial_lr / self.settings.lr
        return super().compute_learning_rate(optimizer_index) * factor
