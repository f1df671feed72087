"""The contrastive image–text model. It is stored like a generator, but does not generate samples."""

from typing import Any

from flowzoo.codecs.space import Space
from flowzoo.generators.base import StoredModule
from flowzoo.utils.registry import generator_types


@generator_types.register("contrastive")
class DualEncoder(StoredModule):
    """Wraps a network that maps images and text embeddings to unit vectors, and has a logit `scale`."""

    task = "retrieval"
    net: Any

    @classmethod
    def format_usage(cls, model_name: str, space: Space) -> str:
        return f'flowzoo sample GENERATOR --prompt "..." --scorer {model_name} --best-of 4 --out samples.png'
