"""An adversarial loss from a head on the fake field, as in DMD2 (arXiv 2405.14867) and SiD²A (arXiv 2410.14919)."""

from typing import Annotated

from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from flowzoo.codecs.space import Space
from flowzoo.config.schema import PositiveFloat
from flowzoo.generators.base import Condition
from flowzoo.generators.velocity_field import VelocityField
from flowzoo.methods.distillation.activations import read_activations, select_layers
from flowzoo.utils.registry import objectives

HEAD_WIDTH = 256


@objectives.register("discriminator")
class Discriminator(nn.Module):
    """Classifies noised examples as real or generated, from the activations in the middle of the fake field.

    Args:
        fake_weight: The weight of the classification loss in the fake field's update, as a multiple of `weight`.
        time_fraction: The final fraction of the path from which its times are sampled.
    """

    def __init__(
        self, fake_weight: PositiveFloat = 3.0, time_fraction: Annotated[float, Field(gt=0, le=1)] = 0.2
    ) -> None:
        super().__init__()
        self.fake_weight, self.time_fraction = fake_weight, time_fraction

    def create_head(self, frozen_net: nn.Module, space: Space) -> None:
        """Create the layers for a fake field with the architecture of `frozen_net`."""
        ((self.layer_name, width),) = select_layers(frozen_net, space, [0.5]).items()
        self.token_head = nn.Sequential(nn.Linear(width, HEAD_WIDTH), nn.LayerNorm(HEAD_WIDTH), nn.SiLU())
        self.pooled_head = nn.Sequential(nn.Linear(HEAD_WIDTH, HEAD_WIDTH), nn.SiLU(), nn.Linear(HEAD_WIDTH, 1))

    def forward(self, fake: VelocityField, x0: Tensor, x1: Tensor, t: Tensor, condition: Condition) -> Tensor:
        """Return the logit that each of `x1` is real. `t` is rescaled from the whole interval to its final fraction."""
        t = fake.interval[1] - self.time_fraction * (fake.interval[1] - t)
        x, _ = fake.path.interpolate(x0, x1, t)
        (tokens,) = read_activations(fake.net, [self.layer_name], x, t, **condition)
        logits: Tensor = self.pooled_head(self.token_head(tokens).mean(1))
        return logits[:, 0].to(x.dtype)

    def compute_fake_loss(self, generated_logits: Tensor, real_logits: Tensor) -> Tensor:
        """Return the logistic loss of the head and the fake field."""
        return self.fake_weight * (functional.softplus(generated_logits) + functional.softplus(-real_logits))

    def compute_generator_loss(self, generated_logits: Tensor) -> Tensor:
        """Return the non-saturating loss."""
        return functional.softplus(-generated_logits)
