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


def read_labels(directory, headings, *columns):
    rows = zip(["a.png", "b.png", "c.png"], *map(str.split, columns), strict=True)
    text = "\n".join([f"file,{headings}", *map(",".join, rows)]).replace("~", "")
    (directory / "labels.csv").write_text(text)
    return open_dataset(str(directory), METADATA, directory).labels.tolist()


@pytest.mark.parametrize(
    ("headings", "columns"),
    [
        ("label,true_label", ["cat dog fox", "cat dog dog"]),
        ("prediction,species", ["cat dog fox", "cat dog dog"]),
        ("class_id,class_name", ["0 1 1", "cat dog dog"]),
        ("category,label", ["pet pet pet", "cat dog dog"]),
    ],
)
def test_true_labels_are_selected(headings, columns, image_directory):
    assert read_labels(image_directory, headings, *columns) == [0, 1, 1]


@pytest.mark.parametrize(
    ("headings", "columns", "message"),
    [
        ("class,label", ["cat dog dog", "cat dog fox"], "one label column.*class, label"),
        ("label,fold", ["~ ~ ~", "0 1 2"], "has no labels"),
        ("prediction", ["cat dog fox"], "has no labels"),
        ("class,label", ["cat dog fox", "cat dog dgo"], "dgo"),
    ],
)
def test_another_column_does_not_replace_the_labels(headings, columns, message, image_directory):
    with pytest.raises(DaflError, match=message):
        read_labels(image_directory, headings, *columns)
