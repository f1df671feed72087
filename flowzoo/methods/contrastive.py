"""Contrastive image–text training: the loss of CLIP and ALIGN, with UniCL's shared positives and LaBSE's margin."""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from flowzoo.codecs.pixels import Pixels
from flowzoo.codecs.space import Space
from flowzoo.config.schema import ProperFraction, Train
from flowzoo.data.batches import Batch
from flowzoo.generators.base import Condition
from flowzoo.generators.dual_encoder import DualEncoder
from flowzoo.methods.base import Method, load_default_settings
from flowzoo.training.rng import BatchRNG
from flowzoo.utils.errors import FlowzooError
from flowzoo.utils.registry import training_methods


def compute_contrastive_loss(images: Tensor, texts: Tensor, scale: Tensor, positives: Tensor, margin: float) -> Tensor:
    """Return the symmetric cross-entropy of embeddings (batch, width). `positives` is a (batch, batch) mask."""
    logits, targets = scale * (images @ texts.T - margin * positives), positives / positives.sum(1, keepdim=True)
    return (cross_entropy(logits, targets) + cross_entropy(logits.T, targets)) / 2


@training_methods.register("contrastive")
class Contrastive(Method):
    """Trains an image encoder and a text encoder on captioned images. The global batch supplies the negatives.

    The loss couples all examples, so gradients are cached: `prepare_batch` differentiates it with respect to the
    embeddings, and `compute_loss` backpropagates those gradients through the encoders, one micro-batch at a time.

    Args:
        net: The network `towers`.
        positives: With `shared`, all pairs with the same caption or label match. With `pair`, an image matches only
            its caption.
        margin: Subtracted from the cosine similarity of matching pairs.
    """

    generator: DualEncoder
    supported_modalities = ("image",)
    supports_labels_with_text = True

    def __init__(
        self,
        net: nn.Module,
        *,
        positives: Literal["shared", "pair"] = "shared",
        margin: ProperFraction = 0.0,
        space: Space | None = None,
        train: Train | None = None,
        seed: int = 0,
    ) -> None:
        if not hasattr(net, "scale"):
            raise FlowzooError(f"Contrastive training needs network.name=towers, got {type(net).__name__}.")
        if space:
            space.require_codec(Pixels, "Contrastive training")
        super().__init__(DualEncoder(net), space, train or load_default_settings("contrastive"), seed)
        self.positives, self.margin = positives, margin

    def prepare_batch(self, batch: Batch, rng: BatchRNG) -> Batch:
        """Cache the global batch's loss, and its gradients with respect to the embeddings and the logit scale."""
        with torch.set_grad_enabled(not self.settings.micro_batch):
            micro_batches = self.split_micro_batches(batch.x, batch.condition["text"])
            self.local_embeddings = torch.cat([self.embed_pairs(x, text) for x, text in micro_batches])
        embeddings = self.all_gather_rows(self.local_embeddings.detach(), batch).requires_grad_()
        scale = self.generator.net.scale.detach().requires_grad_()
        keys = {name: self.all_gather_rows(key, batch) for name, key in self.get_match_keys(batch.condition).items()}
        loss = self.compute_batch_loss(embeddings, scale, keys)
        self.embedding_gradients, self.scale_gradient = torch.autograd.grad(loss, [embeddings, scale])
        self.batch_loss = loss.detach()
        return batch

    def compute_loss(self, batch: Batch, rng: BatchRNG) -> Tensor:
        """Return a surrogate, shape (batch_size,), whose mean has the value and the gradient of the cached loss."""
        assert batch.x is not None
        recomputes = self.settings.micro_batch is not None
        embeddings = self.embed_pairs(batch.x, batch.condition["text"]) if recomputes else self.local_embeddings
        linear_term = batch.total * (embeddings * self.embedding_gradients[batch.start : batch.stop]).sum((1, 2))
        linear_term = linear_term + self.generator.net.scale * self.scale_gradient
        surrogate: Tensor = linear_term - linear_term.detach() + self.batch_loss
        return surrogate

    def compute_validation_loss(self, batch: Batch, rng: BatchRNG) -> Tensor:
        """Return the EMA encoders' loss, with negatives from this rank's batch, repeated to shape (batch_size,)."""
        assert batch.x is not None
        with self.use_ema_generator():
            embeddings = self.embed_pairs(batch.x, batch.condition["text"])
            loss = self.compute_batch_loss(embeddings, self.generator.net.scale, self.get_match_keys(batch.condition))
        return loss.expand(len(batch.x))

    def on_train_end(self) -> None:
        """Release the last step's embeddings, whose autograd graph prevents `copy.deepcopy`."""
        super().on_train_end()
        vars(self).pop("local_embeddings", None)

    def embed_pairs(self, x: Tensor, text: Tensor) -> Tensor:
        """Return the image and text embeddings, shape (batch_size, 2, width)."""
        return torch.stack([self.generator.net.embed_images(x), self.generator.net.embed_texts(text)], dim=1)

    def all_gather_rows(self, local_rows: Tensor, batch: Batch) -> Tensor:
        """Return the rows of all ranks, in the order of the global batch."""
        global_rows = local_rows.new_zeros(batch.total, *local_rows.shape[1:])
        global_rows[batch.start : batch.stop] = local_rows
        return self.all_reduce_sum(global_rows)

    def get_match_keys(self, condition: Condition) -> Condition:
        """Return, for each condition, keys of shape (batch_size, size) that are equal for matching examples."""
        if self.positives == "pair":
            return {}
        keys = {"text": condition["text"][..., :2].flatten(1).float()}  # Two values per token identify a caption.
        return keys | ({"label": condition["label"][:, None].float()} if "label" in condition else {})

    def compute_batch_loss(self, embeddings: Tensor, scale: Tensor, match_keys: Condition) -> Tensor:
        """Return the scalar contrastive loss of `embeddings`, shape (batch_size, 2, width)."""
        with torch.autocast(self.device.type, enabled=False):
            is_positive = torch.eye(len(embeddings), dtype=torch.bool, device=self.device)
            for key in match_keys.values():
                is_positive |= torch.cdist(key, key, p=1) == 0
            return compute_contrastive_loss(embeddings[:, 0], embeddings[:, 1], scale, is_positive.float(), self.margin)
