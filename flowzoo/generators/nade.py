"""The one-step generator of tables: a NADE, which samples column groups autoregressively from one hidden layer.

Groups sampled in parallel would be independent wherever the network is uncertain.
"""

from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from flowzoo.codecs.space import Space
from flowzoo.codecs.token_features import Vocabulary
from flowzoo.generators.base import Condition, Generator, NetworkBuilder, SamplingConfig
from flowzoo.generators.token_vocabulary import TokenVocabulary, build_encoded_rows, sample_tokens
from flowzoo.utils.registry import generator_types


@generator_types.register("token-chain")
class NADEGenerator(Generator):
    """A neural autoregressive distribution estimator with `width` hidden units. It has no separate network."""

    def __init__(self, vocabulary: Vocabulary, width: int) -> None:
        super().__init__(nn.Identity())
        self.slots, self.width, self.latent_shape = TokenVocabulary(vocabulary), width, (len(vocabulary), 2)
        feature_count = sum(self.slots.widths)
        self.start = nn.Parameter(torch.zeros(width))
        self.inputs = nn.Parameter(0.5 * torch.randn(feature_count, width))
        self.outputs = nn.Parameter(torch.zeros(feature_count, width))

    def get_config(self) -> dict[str, Any]:
        return {"width": self.width}

    @classmethod
    def from_config(cls, config: Mapping[str, Any], space: Space, build_network: NetworkBuilder) -> Self:
        return cls(space.codec.vocabulary, **config)

    def scan_groups(self, row_count: int, select_tokens: Callable[[int, Tensor], Tensor]) -> None:
        """Call `select_tokens` with each group's index and (token_count, row_count) logits; condition on the result."""
        vocabulary, hidden = self.slots, self.start.expand(row_count, -1)
        weights = self.inputs.split(vocabulary.widths), self.outputs.split(vocabulary.widths)
        groups = zip(
            vocabulary.priors.split(vocabulary.sizes), vocabulary.get_feature_matrices(), *weights, strict=True
        )
        for index, (prior, features, inputs, outputs) in enumerate(groups):
            tokens = select_tokens(index, prior[:, None] + features @ outputs @ hidden.relu().T)
            hidden = hidden + functional.embedding(tokens, features @ inputs)

    def compute_loss(self, x: Tensor) -> Tensor:
        """Return the mean cross-entropy of each encoded row, with shape (batch_size,)."""
        tokens, log_probabilities = x[..., 0].long().T, []

        def score_targets(index: int, logits: Tensor) -> Tensor:
            log_probabilities.append(logits.log_softmax(0).gather(0, tokens[index, None]))
            return tokens[index]

        self.scan_groups(len(x), score_targets)
        return -torch.cat(log_probabilities).mean(0)

    def generate(self, noise: Tensor, condition: Condition, null: Condition, sampling: SamplingConfig) -> Tensor:
        tokens = []

        def sample_group(index: int, logits: Tensor) -> Tensor:
            tokens.append(sample_tokens(logits, noise[:, index, 0]))
            return tokens[-1]

        self.scan_groups(len(noise), sample_group)
        return build_encoded_rows(tokens, noise)
