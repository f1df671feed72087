"""A method's step in Lightning's validation and test loops."""

from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch.trainer.states import TrainerFn

from flowzoo.data.batches import Batch
from flowzoo.methods.loader_batches import convert_loader_output
from flowzoo.training.rng import BatchRNG, RandomStream
from flowzoo.utils.errors import FlowzooError

if TYPE_CHECKING:
    from flowzoo.methods.base import Method


def log_validation_loss(method: "Method", loader_output: Any, batch_index: int, prefix: str) -> None:
    """Log the loss as `PREFIX_loss`, and each value that it logs as `PREFIX_NAME`."""
    batch = convert_loader_output(method, loader_output, batch_index)
    rng = BatchRNG(batch, method.device, method.seed, RandomStream.VALIDATION_NOISE, batch_index)
    row_count = batch.stop - batch.start  # 0 if the last batch has fewer examples than there are ranks
    # Inference mode would disable the forward-mode derivatives that a loss may use.
    with torch.inference_mode(False), torch.no_grad(), method.metric_recorder.capture_metrics() as metrics:
        loss = torch.zeros((), device=method.device)
        if row_count:
            loss = method.compute_validation_loss(method.prepare_validation_batch(batch, rng), rng).mean()
    # Lightning averages `batch_size` over ranks with integer division, so the shard's weight goes into the value.
    weight = row_count * method.trainer.world_size / batch.total
    options = {"batch_size": batch.total, "sync_dist": True}
    method.log(f"{prefix}_loss", weight * loss, prog_bar=True, **options)
    for name, values in metrics.logged.items():
        method.log(f"{prefix}_{name}", weight * torch.stack(values).mean(), **options)


def reject_explicit_validation(method: "Method", loader_output: Any) -> None:
    """Raise for a method without a validation loss, unless a flowzoo DataModule supplied the batch during `fit`."""
    if not (isinstance(loader_output, Batch) and method.trainer.state.fn == TrainerFn.FITTING):
        raise FlowzooError(
            f"{type(method).__name__} has no validation loss. Score its samples with `flowzoo.EvaluationCallback` "
            "and monitor one of its metrics, or implement `compute_validation_loss`."
        )
