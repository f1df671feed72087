"""`log_image` with each kind of logger that needs no external service."""

import io
from pathlib import Path

import numpy as np
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.loggers.logger import DummyLogger
from PIL import Image

from flowzoo.callbacks.image_logging import log_image
from flowzoo.utils.images import encode_png

PIXELS = np.random.default_rng(0).integers(256, size=(5, 7, 3), dtype=np.uint8)
PNG = encode_png(Image.fromarray(PIXELS))


def test_tensorboard_receives_the_pixels():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    logger = TensorBoardLogger("logs")
    log_image([logger], PNG, 3)
    logger.finalize("success")
    (event,) = EventAccumulator(logger.log_dir).Reload().Images("samples")
    assert event.step == 3
    np.testing.assert_array_equal(Image.open(io.BytesIO(event.encoded_image_string)), PIXELS)


def test_logger_without_image_support_receives_a_file():
    logger = CSVLogger("logs")
    log_image([logger], PNG, 3, key="grid")
    assert Path(logger.log_dir, "grid/step-3.png").read_bytes() == PNG


def test_custom_log_image_method_is_called():
    calls = []

    class ImageLogger(DummyLogger):
        def log_image(self, key, images, step):
            calls.append((key, [np.array(image).tolist() for image in images], step))

    log_image([ImageLogger()], PNG, 3)
    assert calls == [("samples", [PIXELS.tolist()], 3)]
