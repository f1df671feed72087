"""The output space of a model and the conditions that it accepts."""

import unicodedata
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from flowzoo.codecs.arrays import StandardizingCodec
from flowzoo.codecs.base import Codec
from flowzoo.codecs.text import TextEncoder, build_text_encoder
from flowzoo.utils.errors import FlowzooError, format_suggestion
from flowzoo.utils.files import hash_values
from flowzoo.utils.registry import codec_types

CodecType = TypeVar("CodecType", bound=Codec)


def build_codec(kind: str, **config: Any) -> Codec:
    """Rebuild the codec that is registered as `kind` from its stored `config`."""
    codec: Codec = codec_types.get(kind).from_config(config)
    return codec


@dataclass(frozen=True)
class Space:
    """A codec and the conditions of its examples.

    An encoded condition is a dict of tensors. "label" is an index into `labels`, or `len(labels)` for no label.
    "vector" is a standardized continuous condition followed by a 1, or zeros for none. "text" is a prompt embedding.

    Attributes:
        codec: Converts examples to tensors and back.
        labels: The class names.
        label_counts: The number of training examples in each class. Empty means uniform.
        vector_codec: Standardizes continuous conditions.
        text: Embeds prompts.
    """

    codec: Codec
    labels: tuple[str, ...] = ()
    label_counts: tuple[int, ...] = ()
    vector_codec: StandardizingCodec | None = None
    text: TextEncoder | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one encoded example."""
        return self.codec.shape

    @property
    def example_shape(self) -> tuple[int, ...]:
        """The shape of one decoded example. Images have their channels last."""
        return self.codec.example_shape

    @property
    def example_codec(self) -> Codec:
        """The codec that encodes the same examples without a pretrained network."""
        return self.codec.example_codec

    @property
    def modality(self) -> str:
        """The name of the data's modality in `flowzoo.data_modalities`."""
        return self.codec.modality

    @property
    def pretrained_sources(self) -> dict[str, str]:
        """The pinned name of each frozen network, by its key in the recipe's `data` section."""
        return ({"text_encoder": self.text.source} if self.text else {}) | self.codec.pretrained_sources

    def require_codec(self, codec_class: type[CodecType], purpose: str = "This operation") -> CodecType:
        """Return the codec as a `codec_class`, or raise an error whose subject is `purpose`."""
        if not isinstance(self.codec, codec_class):
            raise FlowzooError(f"{purpose} requires the '{codec_class.kind}' codec, got '{self.codec.kind}'.")
        return self.codec

    @property
    def is_conditional(self) -> bool:
        """Whether the model takes any condition."""
        return bool(self.labels) or self.takes_vectors

    @property
    def takes_vectors(self) -> bool:
        """Whether the model takes continuous conditions or prompts."""
        return bool(self.vector_codec or self.text)

    @property
    def vector_width(self) -> int:
        """The width of the encoded "vector" condition, or 0 if there is none."""
        return self.vector_codec.mean.size + 1 if self.vector_codec else 0

    def build_null_condition(self, batch_size: int, device: torch.device | None = None) -> dict[str, Tensor]:
        """Return the null condition of `batch_size` examples."""
        condition = {}
        if self.labels:
            condition["label"] = torch.full((batch_size,), len(self.labels), device=device)
        if self.vector_codec:
            condition["vector"] = torch.zeros(batch_size, self.vector_width, device=device)
        if self.text:
            condition["text"] = self.text.build_null_embeddings(batch_size, device)
        return condition

    def encode_condition(
        self, batch_size: int, labels: np.ndarray | None, vectors: np.ndarray | None
    ) -> dict[str, Tensor]:
        """Encode the label indices `labels`, and the continuous conditions or prompts `vectors`. None is null."""
        condition = self.build_null_condition(batch_size)
        if self.labels and labels is not None:
            condition["label"] = torch.tensor(labels, dtype=torch.int64)
        if self.vector_codec and vectors is not None:
            values = self.vector_codec.encode(vectors).reshape(batch_size, -1)
            condition["vector"] = torch.cat([values, torch.ones(batch_size, 1)], dim=1)
        if self.text and vectors is not None:
            condition["text"] = self.text.encode(vectors.tolist())
        return condition

    def get_label_index(self, label: str | int) -> int:
        """Return the index of the class named `label`."""
        if not self.labels:
            raise FlowzooError(f"`label` is '{label}', but this model was trained without labels.")
        name = unicodedata.normalize("NFC", str(label))
        if name not in self.labels:
            raise FlowzooError(f"This model has no label '{name}'. {format_suggestion(name, self.labels)}")
        return self.labels.index(name)

    def transform_uniform_to_labels(self, quantiles: Tensor) -> Tensor:
        """Map uniform `quantiles` to label indices with the class frequencies of the training data."""
        edges = torch.tensor(self.label_counts or [1] * len(self.labels)).double().cumsum(0)
        return torch.bucketize(quantiles, (edges[:-1] / edges[-1]).to(quantiles), right=True)

    @property
    def fingerprint(self) -> str:
        """A hash that is equal for spaces that encode examples and conditions identically."""
        return hash_values(tree_map_only(Tensor, Tensor.tolist, self.get_state() | {"label_counts": None}))

    def get_state(self) -> dict[str, Any]:
        """Return the input of `from_state`: nested dicts of JSON values and tensors."""
        return {
            "codec": {"kind": self.codec.kind, **self.codec.get_config()},
            "labels": list(self.labels),
            "label_counts": list(self.label_counts),
            "vector_codec": self.vector_codec.get_config() if self.vector_codec else None,
            "text": {"kind": self.text.kind, **self.text.get_config()} if self.text else None,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """Rebuild a space from the result of `get_state`."""
        return cls(
            build_codec(**state["codec"]),
            tuple(state["labels"]),
            tuple(state["label_counts"]),
            StandardizingCodec.from_config(state["vector_codec"]) if state["vector_codec"] else None,
            build_text_encoder(**state["text"]) if state.get("text") else None,
        )
