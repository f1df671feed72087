"""The catalog of named models. It does not import torch, so listing them is fast."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from flowzoo.utils.pretrained import HUB_PREFIX

SHIPPED_DIRECTORY = Path(__file__).parent / "models"
MODEL_MARKERS = ("config.json", "model_index.json", "model", "checkpoints")


@dataclass(frozen=True)
class CatalogEntry:
    """A named model."""

    description: str
    credit: str  # the attribution of the training data
    license: str
    hub: str | None = None  # the download source; None for a model in SHIPPED_DIRECTORY
    extra_metadata: dict[str, Any] = field(default_factory=dict)  # keys that the model's files lack

    @property
    def metadata(self) -> dict[str, Any]:
        """The stored metadata keys that this entry adds to the model."""
        return {"credit": self.credit, "licence": self.license, **self.extra_metadata}


FASHION = ("Fashion-MNIST, by Zalando", "MIT (the data)")
ADULT = ("UCI Adult, by Becker and Kohavi", "CC BY 4.0 (the data)")
ZOO = {
    "fashion-mnist-flow": CatalogEntry("A flow for 28×28 garments", *FASHION),
    "fashion-mnist-1step": CatalogEntry("A one-step generator of 28×28 garments", *FASHION),
    "cifar10-flow": CatalogEntry(
        "A flow for 32×32 photographs, and the start for fine-tuning on them",
        "JPEG copies of CIFAR-10, by Krizhevsky",
        "none stated (the data)",
    ),
    "adult-flow": CatalogEntry("A flow for census rows", *ADULT),
    "adult-itgan": CatalogEntry("IT-GAN for census rows", *ADULT),
    "cifar10-ddpm": CatalogEntry(
        "DDPM for 32×32 photographs, read as a flow (downloads 143 MB)",
        "CIFAR-10, by Krizhevsky",
        "Apache-2.0 (the weights)",
        hub=f"{HUB_PREFIX}google/ddpm-cifar10-32@267b167dc01f0e4e61923ea244e8b988f84deb80",
        extra_metadata={
            "data": {"name": "cifar10", "holdout": 0, "size": [32, 32], "labels": False},
            "recipe": "that of Ho, Jain and Abbeel (arXiv 2006.11239); flowzoo has not scored these weights",
        },
    ),
}


def is_model_name(name: str) -> bool:
    """Return whether `name` is a zoo or Hub name. A model in the working directory shadows a zoo name."""
    if name in ZOO:
        return not any(Path(name, marker).exists() for marker in MODEL_MARKERS)
    return name.startswith(HUB_PREFIX)
