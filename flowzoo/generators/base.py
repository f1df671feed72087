"""The base classes of stored modules and generators."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from torch import Tensor, nn

from flowzoo.codecs.space import Space
from flowzoo.flow.solvers import build_solver
from flowzoo.nets.adapters import adapt_network
from flowzoo.nets.lora import is_reference
from flowzoo.utils.errors import FlowzooError

Condition = dict[str, Tensor]
NetworkBuilder = Callable[..., nn.Module]


@dataclass(frozen=True)
class SamplingConfig:
    """The settings that map noise to a sample.

    Attributes:
        solver: A name in `flowzoo.solvers`.
        steps: The number of solver steps.
        guidance: The classifier-free guidance scale. 1 disables guidance.
    """

    solver: str = "euler"
    steps: int = 32
    guidance: float = 1.0

    @property
    def is_adaptive(self) -> bool:
        """Whether the solver selects its step sizes and ignores `steps`."""
        return build_solver(self.solver).is_adaptive

    def estimate_nfe(self) -> int:
        """Return the number of velocity evaluations for one sample. It is approximate for an adaptive solver."""
        return build_solver(self.solver).estimate_nfe(self.steps)


class StoredModule(nn.Module):
    """The trained part of a model: a network, and the configuration that rebuilds the module around it.

    Args:
        net: The network.

    Attributes:
        kind: The name in `flowzoo.generator_types`. Registration sets it.
        task: What the module is evaluated on: "generation" or "retrieval".
        default_sampling: The default sampling settings.
        sampling_options: The fields of `SamplingConfig` that affect the output. Changing another is an error.
        latent_shape: The shape of the noise for one sample, if it differs from that of an encoded example.
    """

    kind: ClassVar[str] = "unregistered"
    task: ClassVar[str]
    default_sampling: ClassVar[SamplingConfig] = SamplingConfig()
    sampling_options: ClassVar[tuple[str, ...]] = ()
    latent_shape: tuple[int, ...] | None = None

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = adapt_network(net)

    def get_config(self) -> dict[str, Any]:
        """Return the JSON-serializable input of `from_config`."""
        return {}

    @classmethod
    def from_config(cls, config: Mapping[str, Any], space: Space, build_network: NetworkBuilder) -> Self:
        """Rebuild the module. The caller then loads its weights.

        Args:
            config: The result of `get_config`. By default, the constructor arguments after the network.
            space: The model's codec and conditions.
            build_network: Returns the model's network. With `span=True`, the network also takes a time span.
        """
        return cls(build_network(), **config)

    def get_architecture_config(self) -> dict[str, Any]:
        """Return the part of the configuration that determines the meaning of the weights."""
        return self.get_config()

    @property
    def has_external_weights(self) -> bool:
        """Whether the network uses frozen pretrained weights that are not in the state dict."""
        return is_reference(self)

    @property
    def has_comparable_loss(self) -> bool:
        """Whether the flow-matching validation loss ranks models of this type by quality."""
        return False

    def fit_statistics(self, encode_examples: Callable[[int], Tensor], example_count: int) -> None:
        """Fit data-dependent constants before training. By default there are none.

        Args:
            encode_examples: Returns at most that many encoded training examples.
            example_count: The size of the training set.
        """

    def validate_as_teacher(self) -> None:
        """Raise unless this module can be distilled."""
        raise FlowzooError(f"The teacher must be a flow, got a {self.kind} model.")

    def require_generator(self) -> "Generator":
        """Return this module as a generator, or raise if it cannot generate samples."""
        raise FlowzooError(f"A {self.kind} model generates no samples. Pass it as `scorer`.")

    @classmethod
    def format_usage(cls, model_name: str, space: Space) -> str:
        """Return an example command that uses the model `model_name`."""
        raise NotImplementedError


class Generator(StoredModule, ABC):
    """A network and the procedure that generates samples from it.

    A subclass implements `generate`, and `get_config` if its constructor takes more than the network. Register it in
    `flowzoo.generator_types` so that its models can be loaded. An iterative generator also sets
    `sampling_options` and `default_sampling`.
    """

    task = "generation"
    default_sampling = SamplingConfig(steps=1)

    @abstractmethod
    def generate(self, noise: Tensor, condition: Condition, null: Condition, sampling: SamplingConfig) -> Tensor:
        """Map noise to encoded samples.

        Args:
            noise: Standard normal noise of shape (batch_size, *noise_shape).
            condition: The encoded conditions, each of shape (batch_size, ...).
            null: The null condition of classifier-free guidance.
            sampling: The sampling settings.

        Returns:
            A tensor of shape (batch_size, *space.shape).
        """

    def generate_steered(
        self,
        noise: Tensor,
        condition: Condition,
        null: Condition,
        sampling: SamplingConfig,
        log_likelihood: Callable[[Tensor], Tensor],
        strength: float,
    ) -> Tensor:
        """Generate with classifier guidance: `strength` times the gradient of `log_likelihood` at the predicted x1."""
        raise FlowzooError(f"`steer` requires a flow on pixels, got a {self.kind} model. Use `best_of`.")

    def compute_log_density(
        self, x: Tensor, condition: Condition, sampling: SamplingConfig, probe: Tensor | None
    ) -> Tensor:
        """Return the log-density (batch_size,) of encoded examples. A `probe` selects Hutchinson's estimator."""
        raise FlowzooError(f"Only a flow of pixels or arrays has a likelihood, got a {self.kind} model.")

    def require_generator(self) -> "Generator":
        return self

    @classmethod
    def format_usage(cls, model_name: str, space: Space) -> str:
        options = " --condition FILE.npy" * bool(space.vector_codec) + ' --prompt "..."' * bool(space.text)
        return f"flowzoo sample {model_name} -n 64 --out samples{space.codec.sample_suffix}{options}"
