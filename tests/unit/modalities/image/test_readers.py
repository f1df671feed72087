import gzip
import hashlib
import io
import os
import pickle
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms

from flowzoo import FlowzooError, ImageData, datasets
from flowzoo.modalities.image.readers.decoding import decode_image, read_image_shape
from tests.support.oracles import make_smooth_images

RED = (200, 30, 30)


def encode_image(image, file_format="png", **options):
    buffer = io.BytesIO()
    image.save(buffer, file_format, **options)
    return buffer.getvalue()


def write_image(name, color=RED, size=(8, 8), mode="RGB"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(encode_image(Image.new("RGB", size, color).convert(mode)))


def read_all_images(path, **options):
    return ImageData(path, holdout=0, **options).train_dataset


@pytest.mark.parametrize("file_format", ["jpeg", "png", "tiff", "webp"])
def test_exif_rotation_is_applied(file_format):
    upright = np.zeros((32, 16, 3), np.uint8)
    upright[:16] = 255
    exif = Image.Exif()
    exif[0x0112] = 6
    content = encode_image(Image.fromarray(upright).transpose(Image.Transpose.ROTATE_90), file_format, exif=exif)
    assert read_image_shape(content) == (32, 16, 3)
    assert np.abs(decode_image(content).astype(int) - upright).mean() < 5


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (encode_image(Image.new("RGBA", (4, 4), (*RED, 0))), (255, 255, 255)),
        (encode_image(Image.new("RGBA", (4, 4), (0, 0, 0, 128))), (127, 127, 127)),
        (encode_image(Image.new("LA", (4, 4), (10, 0))), (255,)),
        (encode_image(Image.new("RGB", (4, 4), RED).quantize(2)), RED),
        (encode_image(Image.new("RGB", (4, 4), RED).quantize(2), transparency=0), (255, 255, 255)),
        (encode_image(Image.new("RGB", (4, 4), RED).convert("CMYK"), "jpeg", quality=100), RED),
        (encode_image(Image.fromarray(np.full((4, 4), 0x4040, np.uint16))), (64,)),
        (encode_image(Image.fromarray(np.full((4, 4), 0.25, np.float32)), "tiff"), (64,)),
        (encode_image(Image.new("1", (4, 4), 1)), (255,)),
        (encode_image(Image.new("RGB", (4, 4), RED), icc_profile=b"broken"), RED),
    ],
    ids=[
        "transparent",
        "semi-transparent",
        "gray-alpha",
        "palette",
        "palette-alpha",
        "cmyk",
        "16-bit",
        "float",
        "1-bit",
        "bad-profile",
    ],
)
def test_each_color_mode_decodes_to_displayed_pixels(content, expected):
    assert decode_image(content)[0, 0].tolist() == pytest.approx(expected, abs=2)


def test_icc_profile_is_applied():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"tXYZ").replace(b"bXYZ", b"rXYZ").replace(b"tXYZ", b"bXYZ")
    content = encode_image(Image.new("RGB", (4, 4), (255, 0, 0)), icc_profile=swapped)
    assert decode_image(content)[0, 0].tolist() == pytest.approx((0, 0, 255), abs=2)


@given(*[st.integers(1, 70)] * 4, st.sampled_from(["crop", "pad"]), st.sampled_from([1, 3]))
def test_resize_gives_target_shape_for_any_input_size(height, width, target_height, target_width, fit, channels):
    image = decode_image(encode_image(Image.new("L", (width, height), 7)), (target_height, target_width, channels), fit)
    assert image.shape == (target_height, target_width, channels) and image.min() == 7
    assert fit == "pad" or image.max() == 7


def test_crop_keeps_center_and_pad_keeps_entire_image():
    wide_image = np.zeros((8, 32), np.uint8)
    wide_image[:, 8:24] = 100
    content = encode_image(Image.fromarray(wide_image))
    assert (decode_image(content, (8, 8, 1), "crop") == 100).all()
    assert decode_image(content, (8, 8, 1), "pad")[[0, 3, 3], [4, 0, 4], 0].tolist() == pytest.approx(
        [255, 0, 100], abs=9
    )


def test_directory_and_zip_with_non_image_files_give_equal_datasets():
    write_image("set/猫/a.JPEG", size=(20, 12))
    write_image("set/cafe\u0301/deeper/ü b.png", size=(12, 40), mode="L")
    write_image("set/cafe\u0301/c.PNG", size=(12, 12))
    for ignored_name in (
        "set/.DS_Store",
        "set/__MACOSX/._a.png",
        "set/猫/._a.png",
        "set/猫/Thumbs.db",
        "set/notes.txt",
    ):
        Path(ignored_name).parent.mkdir(exist_ok=True)
        Path(ignored_name).write_text("ignored")
    directory, archive = read_all_images("set"), read_all_images(shutil.make_archive("set", "zip", base_dir="set"))
    assert directory.values.shape == (3, 12, 12, 3) and directory.label_names == archive.label_names == ("café", "猫")
    assert directory.labels.tolist() == [0, 0, 1] and np.array_equal(directory.values, archive.values)


def test_zip_names_without_utf8_flag_are_decoded():
    with zipfile.ZipFile("set.zip", "w") as archive:
        for name in ("XXX/a.png", "dog/a.png"):
            archive.writestr(name, encode_image(Image.new("L", (4, 4))))
    Path("set.zip").write_bytes(Path("set.zip").read_bytes().replace(b"XXX", "猫".encode()))
    assert read_all_images("set.zip").label_names == ("dog", "猫")


def test_default_size_preserves_aspect_ratio():
    write_image("small/a.png", size=(12, 20), mode="L")
    write_image("large/a.png", size=(256, 128))
    assert (read_all_images("small").shape, read_all_images("large").shape) == ((20, 12, 1), (32, 64, 3))


def test_cache_is_memory_mapped_and_keyed_by_content():
    write_image("set/a.png", (1, 1, 1))
    first, original_stat = read_all_images("set"), Path("set/a.png").stat()
    assert isinstance(first.values.base, np.memmap)
    assert read_all_images(shutil.copytree("set", "copy")).values.base.filename == first.values.base.filename
    write_image("set/a.png", (2, 2, 2))
    os.utime("set/a.png", ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert read_all_images("set").values.max() == 2


def test_error_lists_all_unreadable_files():
    write_image("set/good.png")
    content = encode_image(Image.fromarray(make_smooth_images(1, (64, 64), 0)[0]), "jpeg")
    Path("set/partial.jpg").write_bytes(content[: len(content) * 2 // 3])
    with pytest.raises(FlowzooError, match=r"partial\.jpg.*truncated"):
        read_all_images("set")
    Path("set/partial.jpg").write_bytes(b"")
    Path("set/phone.heic").write_bytes(b"other")
    with pytest.raises(FlowzooError, match=r"(?s)partial\.jpg.*phone\.heic"):
        read_all_images("set")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([], "contains no images"),
        (["a.png", "cat/b.png"], "a.png are outside"),
        (["train/a.png", "test/a.png"], "splits"),
    ],
)
def test_empty_or_ambiguous_directory_is_rejected(files, message):
    Path("set").mkdir()
    for name in files:
        write_image(f"set/{name}")
    with pytest.raises(FlowzooError, match=message):
        read_all_images("set")


def test_channel_layouts_give_equal_images():
    images = make_smooth_images(5, (6, 7), 0)
    np.savez_compressed("a.npz", images, np.array([10, 2, 2, 10, 2]))
    assert read_all_images("a.npz").label_names == ("2", "10")
    opaque = np.concatenate([images, np.full((5, 6, 7, 1), 255, np.uint8)], axis=3)
    for source in ("a.npz", images.transpose(0, 3, 1, 2), opaque):
        assert np.array_equal(read_all_images(source).values, images)
    assert read_all_images(images[..., 0], size=3).shape == (3, 3, 1)
    with pytest.raises(FlowzooError, match="must be uint8"):
        read_all_images(images / 255)


def test_validation_directory_uses_training_labels_and_shape():
    write_image("train/a/1.png")
    write_image("train/b/1.png")
    write_image("other/b/1.png", size=(30, 20), mode="L")
    validation = ImageData("train", holdout="other").validation_dataset
    assert validation.shape == (8, 8, 3) and validation.labels.tolist() == [1]
    write_image("other/c/1.png")
    with pytest.raises(FlowzooError, match="labels c are not among"):
        _ = ImageData("train", holdout="other").splits


def test_idx_files_are_parsed():
    images = make_smooth_images(3, (28, 28), 0)[..., 0]
    Path("idx").mkdir()
    header = np.array([0x803, 3, 28, 28], ">u4").tobytes()
    Path("idx/train-images-idx3-ubyte.gz").write_bytes(gzip.compress(header + images.tobytes()))
    Path("idx/train-labels-idx1-ubyte").write_bytes(np.array([0x801, 3], ">u4").tobytes() + bytes([9, 0, 9]))
    for name, labels in [("mnist", ("0", "9")), ("images", ("0", "9")), ("fashion-mnist", ("t-shirt", "ankle-boot"))]:
        dataset = datasets.get(name)("idx", holdout=0).train_dataset
        assert np.array_equal(dataset.values[..., 0], images) and dataset.label_names == labels


def test_cifar10_batches_are_read_only_with_the_expected_hashes(monkeypatch):
    from torchvision.datasets import CIFAR10

    images, directory = make_smooth_images(2, (32, 32), 0), Path("cifar-10-batches-py")
    directory.mkdir()
    batch = {"data": images.transpose(0, 3, 1, 2).reshape(2, -1), "labels": [1, 0], "label_names": ["plane", "car"]}
    (directory / "data_batch_1").write_bytes(content := pickle.dumps(batch))
    with pytest.raises(FlowzooError, match="published CIFAR-10"):
        _ = datasets.get("cifar10")(directory).splits
    md5 = hashlib.md5(content).hexdigest()
    monkeypatch.setattr(CIFAR10, "train_list", [["data_batch_1", md5]])
    monkeypatch.setattr(CIFAR10, "test_list", [])
    monkeypatch.setattr(CIFAR10, "meta", {"filename": "data_batch_1", "key": "label_names", "md5": md5})
    dataset = datasets.get("cifar10")(directory, holdout=0).train_dataset
    assert np.array_equal(dataset.values, images) and dataset.label_names == ("plane", "car")


def test_celeba_is_read_from_torchvision_directory_layout():
    write_image("faces/celeba/img_align_celeba/000001.jpg", size=(178, 218))
    assert datasets.get("celeba")("faces", size=64).train_dataset.shape == (64, 64, 3)


def test_download_error_suggests_data_path(monkeypatch):
    def raise_network_error(*_, **__):
        raise RuntimeError("no route")

    monkeypatch.setattr("torchvision.datasets.MNIST", raise_network_error)
    with pytest.raises(FlowzooError, match=r"cannot be downloaded.*data\.path"):
        _ = datasets.get("mnist")().splits


def test_run_directory_inside_dataset_is_skipped():
    for name in ("cat/1.png", "dog/1.png", "runs/001/samples/step-5.png", "runs/001/checkpoints/last.ckpt"):
        write_image(name)
    Path("runs/001/recipe.yaml").touch()
    assert read_all_images(".").label_names == ("cat", "dog")


@pytest.mark.parametrize("directories", [("seg_train", "seg_test"), ("training_set", "test_set"), ("trainA", "testA")])
def test_split_directories_are_rejected_as_labels(directories):
    for directory in directories:
        write_image(f"set/{directory}/cat/1.png")
    with pytest.raises(FlowzooError, match="are splits"):
        read_all_images("set")


def test_split_keeps_training_example_of_every_label():
    train, validation = ImageData(
        (make_smooth_images(60, (4, 4), 0), np.maximum(np.arange(60) - 29, 0)), holdout=0.5
    ).splits
    assert set(train.labels[train.rows]) == set(range(31)) and set(validation.labels[validation.rows]) == {0}
    assert sorted([*train.rows, *validation.rows]) == list(range(60))


@pytest.mark.parametrize(
    ("annotations", "names"),
    [({"arr_1": [0.0, 1.0]}, ("0", "1")), ({"label": ["é".encode(), b"a"]}, ("a", "é")), ({"targets": [0, 1]}, ())],
)
def test_float_and_bytes_labels_are_read_and_unknown_arrays_skipped(annotations, names, capsys):
    np.savez("set.npz", arr_0=make_smooth_images(2, (4, 4), 0), **annotations)
    assert read_all_images("set.npz").label_names == names
    assert ("Skipping targets" in capsys.readouterr().err) == (not names)


def test_lists_of_images_and_pairs_are_accepted():
    images = make_smooth_images(3, (4, 4), 0)
    assert read_all_images(list(zip(images, "aba", strict=True))).label_names == ("a", "b")
    assert len(read_all_images(list(images))) == len(read_all_images((images, None))) == 3
    with pytest.raises(FlowzooError, match="as a tuple"):
        read_all_images([images, np.arange(3)])


@pytest.mark.parametrize("file_format", ["png", "webp"])
def test_malformed_exif_block_is_ignored(file_format):
    content = encode_image(Image.new("RGB", (6, 4), RED), file_format, exif=b"Exif\0\0not a TIFF header")
    assert read_image_shape(content) == decode_image(content).shape == (4, 6, 3)
