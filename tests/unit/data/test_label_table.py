import pytest
from PIL import Image

from dafl_core.config.metadata import ModelMetadata
from dafl_core.data.dataset_factory import open_dataset
from dafl_core.errors import DaflError

METADATA = ModelMetadata(
    arch="test", input_shape=(1, 4, 4), mean=(0,), std=(1,), class_names=("cat", "dog", "fox")
)


@pytest.fixture
def image_directory(tmp_path):
    for name in "abc":
        Image.new("L", (4, 4), 200).save(tmp_path / f"{name}.png")
    return tmp_path


@pytest.mark.parametrize("is_table_given", [False, True])
@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("labels.csv", b"", "labels.csv is empty: it has no rows"),
        ("test.csv", b"\xef\xbb\xbf\r\n", "test.csv is empty: it has no rows"),
        ("labels.csv", b"file,label\n", "labels.csv is empty: it has no rows"),
        ("labels.csv", b"file,label\nz.png,cat", "No column of labels.csv names an image"),
        ("labels.xlsx", b"PK\x03\x04", "labels.xlsx is a workbook"),
    ],
)
def test_error_names_the_unusable_table(name, content, message, is_table_given, image_directory):
    (path := image_directory / name).write_bytes(content)
    with pytest.raises(DaflError, match=message):
        open_dataset(str(path if is_table_given else image_directory), METADATA, image_directory)


def test_empty_table_is_irrelevant_without_labels(image_directory):
    (image_directory / "labels.csv").touch()
    dataset = open_dataset(str(image_directory), METADATA, image_directory, require_labels=False)
    assert dataset.size == 3
