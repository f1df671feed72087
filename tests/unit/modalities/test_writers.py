"""Sample files, read back with independent libraries."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from flowzoo import FlowzooError, Pixels, Space
from flowzoo.codecs.arrays import StandardizingCodec
from flowzoo.modalities.lookup import get_modality
from flowzoo.modalities.writer import Writer
from flowzoo.models.sampling.samples import Samples
from tests.support.oracles import make_smooth_images

VECTORS = np.random.default_rng(0).normal(size=(5, 3))
VECTOR_SPACE = Space(StandardizingCodec.build_identity((3,)))


class JsonWriter(Writer):
    def get_formats(self):
        return super().get_formats() | {".json": self.write_json}

    def write_json(self, path, batches, sample_count):
        path.write_text(json.dumps([row for batch in batches for row in batch.values.tolist()]))


def build_writer(space):
    return get_modality(space).get_writer_class()(space)


def make_batches(values, labels=None):
    return [Samples(values[rows], None if labels is None else labels[rows], 0) for rows in (slice(2), slice(2, None))]


@pytest.mark.parametrize(
    ("name", "read_values"),
    [
        ("samples.npy", np.load),
        ("samples.NPZ", lambda path: np.load(path)["arr_0"]),
        ("samples.csv", lambda path: np.loadtxt(path, delimiter=",")),
    ],
)
def test_array_formats_round_trip(name, read_values):
    build_writer(VECTOR_SPACE).write_samples(Path(name), make_batches(VECTORS), 5)
    assert np.array_equal(read_values(name), VECTORS)


@pytest.mark.parametrize(("names", "expected"), [(("7", "10"), [10, 7, 10]), (("07", "cat"), ["cat", "07", "cat"])])
def test_npz_labels_are_integers_only_if_all_names_are(names, expected):
    batches = make_batches(VECTORS[:3], np.array([1, 0, 1]))
    build_writer(Space(VECTOR_SPACE.codec, names)).write_samples(Path("samples.npz"), batches, 3)
    assert np.load("samples.npz")["arr_1"].tolist() == expected


def test_image_directory_has_one_png_per_sample():
    images, writer, path = (
        make_smooth_images(5, (4, 6), 0),
        build_writer(Space(Pixels((3, 4, 6)))),
        Path("guidance-1.5"),
    )
    writer.write_samples(path, make_batches(images), 5)
    assert np.array_equal([np.asarray(Image.open(file)) for file in sorted(path.glob("*.png"))], images)
    assert writer.writes_images(path) and not writer.writes_images(Path("samples.npz"))


def test_unsupported_suffix_is_rejected_before_sampling():
    batches = iter(make_batches(VECTORS))
    with pytest.raises(FlowzooError, match=r"samples\.csv\. Use \.npy or \.npz\."):
        build_writer(Space(StandardizingCodec.build_identity((3, 2)))).write_samples(Path("samples.csv"), batches, 5)
    assert len(list(batches)) == 2 and not list(Path().iterdir())


def test_subclass_format_is_written_atomically():
    def iterate_failing_batches():
        yield from make_batches(VECTORS)
        raise RuntimeError("sampling failed")

    writer = JsonWriter(VECTOR_SPACE)
    for path in (Path("samples.json"), Path("samples.npy")):
        writer.write_samples(path, make_batches(VECTORS), 5)
        with pytest.raises(RuntimeError, match="sampling failed"):
            writer.write_samples(path, iterate_failing_batches(), 10)
    assert json.loads(Path("samples.json").read_text()) == np.load("samples.npy").tolist() == VECTORS.tolist()


@pytest.mark.slow
def test_writers_do_not_import_lightning():
    script = (
        "import sys, flowzoo.modalities.array.writer, flowzoo.modalities.image.writer\n"
        "assert 'pandas' not in sys.modules\n"
        "import flowzoo.modalities.table.writer\n"
        "assert 'lightning' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
