"""The validation loss with fixed noise and times, so that two values differ only through the weights."""

import torch

from flowzoo.codecs.space import Space
from flowzoo.data.base import ExampleData
from flowzoo.data.batches import Batch
from flowzoo.evaluation.metric_specs import VALIDATION_LOSS
from flowzoo.methods.base import Method
from flowzoo.training.rng import BatchRNG, RandomStream


class ValidationBatches:
    """Up to `example_count` validation examples, in batches. A small split is repeated with different noise."""

    def __init__(self, data: ExampleData, example_count: int, batch_size: int, space: Space | None = None) -> None:
        assert data.validation_dataset is not None
        self.data, self.space = data, space or data.space
        self.dataset = data.validation_dataset.subsample(example_count)
        repeat_count = example_count // len(self.dataset)
        self.batch_indices = torch.arange(len(self.dataset)).repeat(repeat_count).split(batch_size)

    def __len__(self) -> int:
        return len(self.batch_indices)

    def get_batch(self, index: int, device: torch.device) -> tuple[Batch, BatchRNG]:
        """Return batch `index` on `device`, with its random number generator."""
        rows = self.batch_indices[index].numpy()
        condition = self.space.encode_condition(len(rows), *self.dataset.get_conditions(rows))
        condition = {name: value.to(device) for name, value in condition.items()}
        batch = Batch(self.data.encode_examples(self.dataset, rows).to(device), condition, 0, len(rows), len(rows))
        return batch, BatchRNG(batch, device, 0, RandomStream.VALIDATION_NOISE, index)


def compute_validation_loss(method: Method, data: ExampleData, example_count: int, batch_size: int) -> dict[str, float]:
    """Return the loss of the EMA weights by its metric key. Empty without a validation split or such a loss."""
    if data.validation_dataset is None or not method.has_comparable_loss:
        return {}
    batch_size = min(method.settings.micro_batch or batch_size, batch_size)
    batches = ValidationBatches(data, example_count, batch_size, method.space)

    @torch.no_grad()
    def compute_losses(indices: range) -> list[torch.Tensor]:
        return [method.compute_validation_loss(*batches.get_batch(index, method.device)).cpu() for index in indices]

    return {
        VALIDATION_LOSS.key: float(
            torch.cat(method.distributed_context.map_shards(len(batches), compute_losses)).mean()
        )
    }
