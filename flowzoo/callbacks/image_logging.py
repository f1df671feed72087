"""Image logging, for which Lightning's loggers have no common method."""

import io
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from lightning.pytorch.loggers import CometLogger, Logger, MLFlowLogger, TensorBoardLogger
from PIL import Image

from flowzoo.utils.files import write_atomically


def log_image(loggers: Iterable[Logger], png: bytes, step: int, key: str = "samples") -> None:
    """Send an image to each logger. Call it on rank 0 only.

    A logger without image support, such as `CSVLogger`, gets the file `KEY/step-N.png` in its `log_dir`, if it has one.

    Args:
        loggers: Lightning loggers, such as `trainer.loggers`.
        png: The encoded image.
        step: The training step.
        key: The name of the image series.
    """
    image = Image.open(io.BytesIO(png)).convert("RGB")
    for logger in loggers:
        if isinstance(logger, TensorBoardLogger):
            logger.experiment.add_image(key, np.array(image), step, dataformats="HWC")
        elif isinstance(logger, MLFlowLogger):
            logger.experiment.log_image(logger.run_id, image, f"{key}/step-{step}.png")
        elif isinstance(logger, CometLogger):
            logger.experiment.log_image(image, name=key, step=step)
        elif hasattr(logger, "log_image"):  # `WandbLogger`, and custom loggers with its signature
            logger.log_image(key, [image], step)
        elif logger.log_dir:
            with write_atomically(Path(logger.log_dir) / key / f"step-{step}.png") as temporary_path:
                temporary_path.write_bytes(png)
