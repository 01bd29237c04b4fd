import gzip
import io
import os
import pickle
import shutil
import struct
import tracemalloc
import unicodedata
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from dafl_core.config import limits
from dafl_core.config.metadata import ModelMetadata, create_numeric_class_names
from dafl_core.data.dataset_factory import list_dataset_files, open_dataset
from dafl_core.errors import DaflError

CLASS_NAMES = create_numeric_class_names(12)
METADATA = ModelMetadata(
    arch="", input_shape=(1, 6, 8), mean=(0,), std=(1,), class_names=CLASS_NAMES
)
IMAGES = np.random.default_rng(0).integers(256, size=(12, 6, 8), dtype=np.uint8)
LABELS = np.arange(12)


def read_dataset(source, metadata=METADATA, download_directory=None):
    """The images and labels, sorted by label."""
    dataset = open_dataset(str(source), metadata, download_directory)
    order = np.argsort(dataset.labels, kind="stable")
    return dataset.load_images(dataset.size)[order, 0], dataset.labels[order]


def assert_dataset_equal(source, indices=LABELS, **options):
    images, labels = read_dataset(source, **options)
    assert np.array_equal(images, IMAGES[indices])
    assert np.array_equal(labels, LABELS[indices])


def encode_png(image):
    Image.fromarray(image).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write_class_directories(root, class_names, labels=LABELS):
    for label in labels:
        (root / class_names[label]).mkdir(parents=True)
        (root / class_names[label] / "그림.PNG").write_bytes(encode_png(IMAGES[label]))


def write_idx_files(directory, prefix, open_file=open, suffix=""):
    for name, array in (
        (f"{prefix}-images-idx3-ubyte", IMAGES),
        (f"{prefix}-labels-idx1-ubyte", LABELS),
    ):
        with open_file(directory / (name + suffix), "wb") as file:
            file.write(struct.pack(f">3sB{array.ndim}I", b"\0\0\x08", array.ndim, *array.shape))
            file.write(array.astype(np.uint8).tobytes())


@pytest.mark.parametrize(
    "arrays",
    [
        {"images": IMAGES, "labels": LABELS},
        {"x_train": IMAGES[:2], "y_train": LABELS[:2], "x_test": IMAGES, "y_test": LABELS[:, None]},
        {"images": IMAGES / 255, "labels": np.eye(12)},
        {"images": IMAGES[:, None].astype(np.float32), "labels": LABELS.astype(float)},
        {"images": IMAGES[..., None].repeat(3, axis=3).astype(">i4"), "labels": LABELS.astype(str)},
        {"images": np.asfortranarray(IMAGES), "labels": LABELS},
    ],
)
def test_reads_npz_layouts_and_dtypes(arrays, tmp_path):
    np.savez_compressed(tmp_path / "dataset.npz", **arrays)
    assert_dataset_equal(tmp_path / "dataset.npz")


@pytest.mark.parametrize(("split", "expected_size"), [("train", 2), ("test", 12)])
def test_split_selects_npz_arrays(split, expected_size, tmp_path):
    np.savez(path := tmp_path / "dataset.npz", x_train=IMAGES[:2], x_test=IMAGES)
    dataset = open_dataset(str(path), METADATA, tmp_path, split=split, require_labels=False)
    assert (dataset.size, dataset.labels) == (expected_size, None)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": IMAGES / 64 - 2, "labels": LABELS}, "before normalization"),
        ({"images": IMAGES * np.nan, "labels": LABELS}, "scale is unknown"),
        ({"images": np.zeros((12, 3, 8, 3), np.uint8), "labels": LABELS}, r"shape \[3, 8, 3\]"),
        ({"images": IMAGES, "labels": LABELS + 1}, "the label 12"),
        ({"images": IMAGES, "labels": LABELS / 2}, "one integer"),
        ({"images": IMAGES, "labels": LABELS[:5]}, "12 images"),
        ({"images": IMAGES}, "no labels"),
        ({"pictures": IMAGES}, "got pictures"),
        ({"images": IMAGES.astype(object), "labels": LABELS}, "pickled"),
        ({"images": IMAGES[:0], "labels": LABELS[:0]}, "no images"),
    ],
)
def test_invalid_npz_error_names_the_cause(arrays, message, tmp_path):
    np.savez(tmp_path / "dataset.npz", **arrays)
    with pytest.raises(DaflError, match=message):
        read_dataset(tmp_path / "dataset.npz")


@pytest.mark.parametrize(("open_file", "suffix"), [(open, ""), (gzip.open, ".gz")])
def test_reads_idx_file_and_its_directory(open_file, suffix, tmp_path):
    write_idx_files(tmp_path, "t10k", open_file, suffix)
    assert_dataset_equal(tmp_path)
    assert_dataset_equal(tmp_path / f"t10k-images-idx3-ubyte{suffix}")


def test_reads_cached_torchvision_dataset_by_name(tmp_path):
    (raw_directory := tmp_path / "FashionMNIST/raw").mkdir(parents=True)
    for prefix in ("train", "t10k"):
        write_idx_files(raw_directory, prefix)
    assert_dataset_equal("fashion-mnist", download_directory=tmp_path)


@pytest.mark.parametrize("labels", [LABELS, [2, 10], [11]])
def test_numeric_directory_names_are_labels_and_hidden_files_are_ignored(labels, tmp_path):
    write_class_directories(root := tmp_path / "dataset" / "wrapper", CLASS_NAMES, labels)
    (root / "__MACOSX").mkdir()
    for name in (".DS_Store", "Thumbs.db", "__MACOSX/._a.png", "._a.png", f"{labels[0]}/._a.png"):
        (root / name).write_bytes(b"metadata")
    assert_dataset_equal(root.parent, labels)
    assert_dataset_equal(shutil.make_archive(tmp_path / "dataset", "zip", root.parent), labels)


def test_named_directories_require_class_names(tmp_path):
    names = ("호랑이", "고양이", *"jihgfedcba")
    decomposed_names = [unicodedata.normalize("NFD", name) for name in names]
    write_class_directories(root := tmp_path / "dataset", decomposed_names)
    assert_dataset_equal(root, metadata=replace(METADATA, class_names=names))
    with pytest.raises(DaflError, match="--classes"):
        read_dataset(root)


def test_image_outside_class_directories_is_rejected(tmp_path):
    write_class_directories(root := tmp_path / "dataset", CLASS_NAMES)
    (root / "unlabeled.png").write_bytes(encode_png(IMAGES[0]))
    with pytest.raises(DaflError, match=r"unlabeled\.png is outside"):
        read_dataset(root)


def test_reads_zip_with_cp949_names(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "dataset.zip", "w") as archive:
        archive.writestr("AAAAAA/a.png", encode_png(IMAGES[1]))
    path.write_bytes(path.read_bytes().replace(b"AAAAAA", "고양이".encode("cp949")))
    assert_dataset_equal(path, [1], metadata=replace(METADATA, class_names=("호랑이", "고양이")))


@pytest.mark.parametrize("content", [b"not an image", encode_png(IMAGES[0])[:60]], ids=range(2))
def test_decode_error_names_the_file(content, tmp_path):
    write_class_directories(root := tmp_path / "dataset", CLASS_NAMES)
    (root / "3/invalid.JPG").write_bytes(content)
    with pytest.raises(DaflError, match=r"3/invalid\.JPG"):
        read_dataset(root)


@pytest.mark.parametrize("seed", range(30))
def test_corrupted_npz_is_read_correctly_or_rejected(seed, tmp_path):
    random = np.random.default_rng(seed)
    np.savez_compressed(path := tmp_path / "dataset.npz", images=IMAGES, labels=LABELS)
    content = bytearray(path.read_bytes())
    content[random.integers(len(content))] ^= 0xFF
    path.write_bytes(content[: random.integers(len(content))] if seed % 5 == 0 else content)
    try:
        assert_dataset_equal(path)
    except DaflError as error:
        assert "dataset.npz" in str(error)


def test_unpacked_size_limit_is_enforced(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNPACKED_BYTES", 10_000)
    np.savez_compressed(tmp_path / "dataset.npz", images=np.zeros((500, 6, 8), np.uint8))
    with pytest.raises(DaflError, match="bytes unpacked"):
        read_dataset(tmp_path / "dataset.npz")


def test_images_are_streamed(tmp_path):
    images = np.zeros((30_000, 28, 28), np.uint8)
    np.savez_compressed(path := tmp_path / "dataset.npz", images=images, labels=images[:, 0, 0])
    tracemalloc.start()
    image_count = sum(map(len, open_dataset(str(path), METADATA, tmp_path).iterate_batches(256)))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert image_count == len(images)
    assert peak_bytes < images.nbytes / 5


def open_training_split(source):
    return open_dataset(str(source), METADATA, None, split="train", require_labels=False)


def list_warnings(source, metadata=METADATA):
    return " ".join(open_dataset(str(source), metadata, None).warnings)


def write_flat_directory(directory):
    directory.mkdir(parents=True)
    for label in LABELS:
        (directory / f"{11 - label}.png").write_bytes(encode_png(IMAGES[label]))


@pytest.mark.parametrize(("image_key", "label_key"), [("x_val", "y_val"), ("valid_X", "valid_y")])
def test_validation_split_is_preferred_to_training_split(image_key, label_key, tmp_path):
    arrays = {"x_train": IMAGES[:2], "y_train": LABELS[:2], image_key: IMAGES, label_key: LABELS}
    np.savez(path := tmp_path / "dataset.npz", **arrays)
    assert_dataset_equal(path)
    assert open_training_split(path).name == "dataset.npz (train)"


def test_held_out_split_is_never_used_for_training(tmp_path):
    np.savez(tmp_path / "dataset.npz", x_test=IMAGES)
    write_class_directories(tmp_path / "images/val", CLASS_NAMES)
    (tmp_path / "idx").mkdir()
    write_idx_files(tmp_path / "idx", "t10k")
    for name in ("dataset.npz", "images", "idx"):
        with pytest.raises(DaflError, match="no training split"):
            open_training_split(tmp_path / name)


def test_evaluation_on_training_split_warns(tmp_path):
    np.savez(path := tmp_path / "dataset.npz", x_train=IMAGES, y_train=LABELS)
    assert "only a training split" in list_warnings(path)


def test_split_directories_are_selected(tmp_path):
    write_class_directories((root := tmp_path / "dataset") / "train", CLASS_NAMES, [0, 1])
    write_class_directories(root / "val", CLASS_NAMES)
    write_flat_directory(root / "test")
    for source in (root, shutil.make_archive(root, "zip", tmp_path, "dataset")):
        assert_dataset_equal(source)
        assert open_training_split(source).size == 2


def test_class_named_train_is_not_a_split(tmp_path):
    names = ("train", *"abcdefghijk")
    write_class_directories(tmp_path, names)
    assert_dataset_equal(tmp_path, metadata=replace(METADATA, class_names=names))


def test_alphabetical_class_names_give_image_folder_labels(tmp_path):
    write_class_directories(tmp_path, names := tuple(sorted(CLASS_NAMES)))
    assert_dataset_equal(tmp_path, metadata=replace(METADATA, class_names=names))


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("filename,label", "{file}.png,{label}"),
        ("", "{file}.png,{label}"),
        ("\ufeffMy labels\nclass;id;score", "{label}.0;{file};0,5"),
        (",path,target", "{label},C:\\data\\images\\{file}.PNG,{label}"),
    ],
)
def test_reads_labels_from_csv(header, row, tmp_path):
    write_flat_directory((root := tmp_path / "dataset") / "images")
    lines = [header, *(row.format(file=11 - label, label=label) for label in LABELS)]
    (root / "labels.csv").write_text("\n".join(lines), encoding="utf-8")
    for source in (root, root / "labels.csv", shutil.make_archive(root, "zip", root)):
        assert_dataset_equal(source)
        assert not list_warnings(source)


def test_csv_split_column_selects_rows(tmp_path):
    write_flat_directory(tmp_path / "images")
    rows = [f"{11 - label}.png,{label},{'val' if label < 5 else 'train'}" for label in LABELS]
    (tmp_path / "data.csv").write_text("\n".join(["file,label,split", *rows]))
    assert_dataset_equal(tmp_path, LABELS[:5])
    assert open_training_split(tmp_path).size == 7


def test_csv_mismatches_are_counted(tmp_path):
    write_flat_directory(tmp_path / "images")
    (tmp_path / "data.csv").write_text("file,label\n0.png,1\n1.png,2\nabsent.png,3")
    assert "absent.png" in list_warnings(tmp_path)
    assert "10 images are not in data.csv" in list_warnings(tmp_path)


@pytest.mark.parametrize(
    "text", ["file,tags\n0.png,cat dog\n1.png,\n2.png,dog", "file,dog,cat\n0,1,1\n1,0,0\n2,1,0"]
)
def test_reads_multi_label_csv_and_npz(text, tmp_path):
    metadata = replace(METADATA, class_names=("cat", "dog"), multi_label=True)
    expected = [[1, 1], [0, 0], [0, 1]]
    write_flat_directory(tmp_path / "images")
    (tmp_path / "labels.csv").write_text(text)
    np.savez(tmp_path / "dataset.npz", images=IMAGES[:3], labels=expected)
    for name in ("labels.csv", "dataset.npz"):
        assert open_dataset(str(tmp_path / name), metadata, None).labels.tolist() == expected


def test_lists_exactly_the_files_that_are_read(tmp_path):
    write_class_directories(root := tmp_path / "dataset", CLASS_NAMES, [0, 1])
    write_class_directories(tmp_path / "linked", CLASS_NAMES, [2])
    (root / "1/nested").symlink_to(tmp_path / "linked")
    (root / "1/cycle").symlink_to(root)
    (root / ".git").mkdir()
    for name in (".git/config", "results.csv", "0/notes.txt"):
        (root / name).write_text("0/그림.PNG,1", encoding="utf-8")
    expected = [root / name / "그림.PNG" for name in ("0", "1/nested/2", "1")]
    assert list_dataset_files(root) == expected


def test_unsupported_files_are_counted(tmp_path):
    write_class_directories(tmp_path, CLASS_NAMES, LABELS[:-1])
    (tmp_path / "11").mkdir()
    Image.fromarray(IMAGES[11]).save(tmp_path / "11/a.jp2")
    for name in ("3/more.zip", "3/a.exr", "3/Thumbs.db", "archive.zip"):
        (tmp_path / name).touch()
    assert_dataset_equal(tmp_path)
    assert list_warnings(tmp_path).startswith("2 files")


@pytest.mark.parametrize(("suffix", "bit_depth"), [("png", 12), ("pgm", 16), ("tif", 10)])
def test_bit_depth_is_inferred_for_the_whole_dataset(suffix, bit_depth, tmp_path):
    expected = np.stack([IMAGES[0] // 16, IMAGES[1]])
    for label, image in enumerate(expected):
        (tmp_path / str(label)).mkdir()
        pixels = (image / 255 * (2**bit_depth - 1)).round().astype(np.uint16)
        Image.fromarray(pixels).save(tmp_path / f"{label}/a.{suffix}")
    assert np.array_equal(read_dataset(tmp_path)[0], expected)
    assert (f"only {bit_depth} bits" in list_warnings(tmp_path)) == (bit_depth < 16)


def test_uint8_arrays_of_few_levels(tmp_path):
    np.savez(path := tmp_path / "dataset.npz", images=IMAGES // 128, labels=LABELS)
    assert np.array_equal(read_dataset(path)[0], IMAGES // 128 * 255)
    np.savez(path, images=IMAGES // 16, labels=LABELS)
    assert "nearly black" in list_warnings(path)
    assert "4 channels" in list_warnings(path, replace(METADATA, input_shape=(4, 6, 8)))


def test_cp949_label_bytes_are_rejected(tmp_path):
    np.savez(path := tmp_path / "dataset.npz", images=IMAGES[:1], labels=["개".encode("cp949")])
    with pytest.raises(DaflError, match="UTF-8"):
        read_dataset(path)


def test_reads_torchvision_raw_directory(tmp_path):
    (raw_directory := tmp_path / "MNIST/raw").mkdir(parents=True)
    for prefix in ("train", "t10k"):
        write_idx_files(raw_directory, prefix)
        write_idx_files(raw_directory, prefix, gzip.open, ".gz")
    for source in (tmp_path, raw_directory.parent, raw_directory):
        assert_dataset_equal(source)
    assert [path.name[:6] for path in list_dataset_files(tmp_path, ["test"])] == [
        "t10k-i",
        "t10k-l",
    ]


@pytest.mark.parametrize("protocol", [2, 4, 5, None])
def test_reads_cifar_batches(protocol, tmp_path):
    images = np.random.default_rng(0).integers(256, size=(12, 3072), dtype=np.uint8)
    (directory := tmp_path / "cifar-10-batches").mkdir()
    for name in ("data_batch_1", "data_batch_2", "test_batch"):
        if protocol:
            batch = {b"data": images, b"labels": LABELS.tolist()}
            (directory / name).write_bytes(pickle.dumps(batch, protocol))
        else:
            np.column_stack([LABELS.astype(np.uint8), images]).tofile(directory / f"{name}.bin")
    dataset = open_dataset(str(tmp_path), replace(METADATA, input_shape=(3, 32, 32)), None)
    assert np.array_equal(dataset.load_images(12).reshape(12, -1), images)
    assert np.array_equal(dataset.labels, LABELS)
    assert open_training_split(tmp_path).size == 24


def test_cifar_batch_does_not_execute_code(tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "marker"),)

    (tmp_path / "test_batch").write_bytes(pickle.dumps({b"data": DirectoryCreator()}))
    with pytest.raises(DaflError, match="execute code"):
        read_dataset(tmp_path)
    assert not (tmp_path / "marker").exists()
