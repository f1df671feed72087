"""A flow for tables. Each token is embedded on a sphere, and the network predicts the tokens.

Internally the batch dimension is last, which keeps each column group contiguous in memory.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from flowzoo.codecs.space import Space
from flowzoo.codecs.token_features import Vocabulary
from flowzoo.flow.solvers import build_time_grid, solve_ode
from flowzoo.generators.base import Condition, NetworkBuilder, SamplingConfig
from flowzoo.generators.token_vocabulary import EMBEDDING_WIDTH, TokenVocabulary, build_encoded_rows, sample_tokens
from flowzoo.generators.velocity_field import VelocityField
from flowzoo.utils.memory import raise_malloc_thresholds
from flowzoo.utils.registry import generator_types

MAX_FEATURE_WEIGHTING_ROWS = 30_000
REVEALED_GROUPS_PER_ROW = 0.5  # Training reveals this many tokens on average, which enables conditional sampling.


def get_excluded_tokens(condition: Condition) -> Tensor | None:
    """Return the complement of the mask `condition["allowed"]`, with shape (total_token_count, 1)."""
    return ~condition["allowed"][:, None] if "allowed" in condition else None


@generator_types.register("token-flow")
class CategoricalFlow(VelocityField):
    """u = (E[embedding | x] − x) / (1 − t), trained by cross-entropy.

    The posterior of a group's token given its noisy embedding has a closed form. The network takes these posteriors
    and adds the evidence of the other groups. The condition "allowed" is a mask that restricts the tokens. The noise
    of a group has two values after the embedding's, which select the token and its position.
    """

    default_sampling = SamplingConfig("predictor-corrector", 6)

    def __init__(self, net: nn.Module, vocabulary: Vocabulary) -> None:
        super().__init__(net, prediction="data")
        self.slots = TokenVocabulary(vocabulary)  # The name is a key of stored state dicts.
        self.latent_shape = (len(vocabulary), EMBEDDING_WIDTH + 2)
        self.interval = (0.0, 0.7)  # At t = 0.7 the posterior is almost one-hot.

    def get_config(self) -> dict[str, Any]:
        return {}

    @classmethod
    def from_config(cls, config: Mapping[str, Any], space: Space, build_network: NetworkBuilder) -> Self:
        return cls(build_network(), space.codec.vocabulary, **config)

    def fit_statistics(self, encode_examples: Callable[[int], Tensor], example_count: int) -> None:
        if not self.slots.weighed:  # A resumed or fine-tuned model has its feature weights already.
            self.slots.shrink_features(encode_examples(MAX_FEATURE_WEIGHTING_ROWS), example_count)

    def bind_logits(self, excluded: Tensor | None) -> Callable[[Tensor, Tensor], list[Tensor]]:
        """Return the function from `x` and `t` to each group's logits, of shape (token_count, batch_size).

        `x` holds noisy embeddings of shape (group_count, EMBEDDING_WIDTH, batch_size), and `t` has shape (batch_size,).

        Args:
            excluded: A mask of shape (total_token_count, batch_size or 1).
        """
        vocabulary, matrices = self.slots, self.slots.get_feature_matrices()
        priors = vocabulary.priors[:, None]
        priors = priors if excluded is None else torch.where(excluded, -1e4, priors)
        groups = [*zip(priors.split(vocabulary.sizes), vocabulary.embeddings.split(vocabulary.sizes), strict=True)]
        input_matrices = [3 * matrix for matrix in matrices]

        def compute_logits(x: Tensor, t: Tensor) -> list[Tensor]:
            local_logits, expected_features = [], []
            with torch.autocast(x.device.type, enabled=False):
                points = x * (t / (1 - t) ** 2)
                for (prior, embeddings), matrix, point in zip(groups, input_matrices, points, strict=True):
                    local_logits.append(embeddings.mm(point).add_(prior))
                    expected_features.append(local_logits[-1].softmax(0).t().mm(matrix))
            shifts = self.net(torch.cat(expected_features, dim=1), t).float().t().split(vocabulary.widths)
            with torch.autocast(x.device.type, enabled=False):
                return [*map(Tensor.addmm_, local_logits, matrices, shifts)]

        return compute_logits

    def compute_expected_embeddings(self, logits: Sequence[Tensor]) -> Tensor:
        """Return the mean embeddings under `logits`, with shape (group_count, EMBEDDING_WIDTH, batch_size)."""
        pairs = zip(self.slots.embeddings.t().split(self.slots.sizes, dim=1), logits, strict=True)
        return torch.stack([embeddings.mm(group_logits.softmax(0)) for embeddings, group_logits in pairs])

    def forward(self, x: Tensor, t: Tensor, condition: Condition) -> Tensor:
        """Return the velocity at `x`, of shape (batch_size, group_count, EMBEDDING_WIDTH)."""
        expected = self.compute_expected_embeddings(
            self.bind_logits(get_excluded_tokens(condition))(x.permute(1, 2, 0), t)
        )
        return self.path.convert_x1_to_velocity(x, expected.permute(2, 0, 1).to(x.dtype), t)

    def compute_loss(self, x0: Tensor, x1: Tensor, t: Tensor, condition: Condition) -> Tensor:
        """Return the mean cross-entropy of each row, with shape (batch_size,)."""
        tokens = x1[..., 0].long().T
        token_indices = tokens + self.slots.group_offsets[:, None]
        noise = x0[..., :EMBEDDING_WIDTH].transpose(0, 1)
        x = torch.lerp(noise, self.slots.embeddings[token_indices], t[:, None]).mT.contiguous()
        is_revealed = torch.special.ndtr(x0[..., EMBEDDING_WIDTH].T) < REVEALED_GROUPS_PER_ROW / len(tokens)
        excluded = is_revealed[self.slots.group_indices].scatter_(0, token_indices, False)
        pairs = zip(self.bind_logits(excluded)(x, t), tokens, strict=True)
        return -torch.cat([logits.log_softmax(0).gather(0, targets[None]) for logits, targets in pairs]).mean(0)

    def generate(self, noise: Tensor, condition: Condition, null: Condition, sampling: SamplingConfig) -> Tensor:
        """Solve dy/ds = E[embedding] for y = x / (1 − t) and s = t / (1 − t), which needs half the steps of x.

        The tokens are sampled from the last network evaluation.
        """
        raise_malloc_thresholds()
        compute_logits_at_time = self.bind_logits(get_excluded_tokens(condition))

        def compute_logits(y: Tensor, s: float) -> list[Tensor]:
            y = y if s else y[..., :1]  # At s = 0, all rows have the same posterior.
            return compute_logits_at_time(y / (1 + s), y.new_full(y.shape[2:], s / (1 + s)))

        def compute_velocity(y: Tensor, s: float) -> Tensor:
            return self.compute_expected_embeddings(compute_logits(y.permute(1, 2, 0), s)).permute(2, 0, 1).expand_as(y)

        steps = 1 if sampling.is_adaptive else sampling.steps - 1
        ratios = [t / (1 - t) for t in build_time_grid(*self.interval, steps)]
        y = noise[..., :EMBEDDING_WIDTH].permute(1, 2, 0).contiguous().permute(2, 0, 1)  # batch last in memory
        y = solve_ode(compute_velocity, y, ratios, sampling.solver)
        logits = compute_logits(y.permute(1, 2, 0), ratios[-1])
        return build_encoded_rows([*map(sample_tokens, logits, noise[..., EMBEDDING_WIDTH].T)], noise)
