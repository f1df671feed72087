"""The interface of an objective that compares generated with real features, and its input."""

from dataclasses import dataclass

from torch import Tensor, nn


@dataclass(frozen=True)
class FeatureBatch:
    """Standardized float32 features of the global batch, shape (batch_size, feature_count), without gradients.

    Row i of every tensor has the label `labels[i]`. All ranks hold the same values.
    """

    generated: Tensor
    real: Tensor
    labels: Tensor  # zeros for a model without labels
    independent: Tensor | None = None  # a second generated batch, if the objective `needs_independent_batch`


class FeatureObjective(nn.Module):
    """Moves the features of generated samples toward those of real data. It needs no fake field.

    A subclass implements `compute_drift`. Its buffers are stored in checkpoints.
    """

    needs_independent_batch = False

    def create_state(self, feature_count: int, label_count: int) -> None:
        """Register the buffers. It is called once, before a checkpoint is loaded."""

    def fit_real_features(self, features: Tensor, labels: Tensor) -> None:
        """Receive the features of all cached real examples. It is called in every `fit`, also in a resumed one."""

    def prepare_step(self, step: int) -> None:
        """Do the work that synchronizes with the host. It runs before each step, outside CUDA graphs."""

    def compute_drift(self, batch: FeatureBatch) -> Tensor:
        """Return the direction in which each row of `batch.generated` should move. Its scale is irrelevant."""
        raise NotImplementedError
