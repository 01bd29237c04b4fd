import pytest

from dafl_core.data.class_names import resolve_class_names
from dafl_core.errors import DaflError


def resolve_file(directory, content, class_count=3):
    (path := directory / "classes.txt").write_bytes(content)
    return resolve_class_names(str(path), class_count)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffcat\r\nsea lion\r\n\r\n호랑이\r\n",
        "0,cat\n1,sea lion\n2,호랑이",
        '"cat"\n"sea lion"\n"호랑이"',
        "name\ncat\nsea lion\n호랑이",
        'id;name\n2;호랑이\n0;cat\n1;"sea lion"',
        "name,id,note\n호랑이,2,x\ncat,0,x\nsea lion,1,y",
        "1 cat\n2 sea lion\n3 호랑이",
        "sea lion,1\ncat,0\n호랑이,2",
        "cat, sea lion, 호랑이,",
        "{0: 'cat',\n 1: 'sea lion',\n 2: '호랑이'}",
        "['cat', 'sea lion', '호랑이']",
        '["cat", "sea lion", "호랑이"]',
        '[\n "cat",\n "sea lion",\n "호랑이",\n]',
        "['cat',\n 'sea lion', '호랑이']",
        '{"classes": ["cat", "sea lion", "호랑이"]}',
        '{"id2label": {"1": "sea lion", "0": "cat", "2": "호랑이"}}',
        '{"호랑이": 2, "cat": 0, "sea lion": 1}',
    ],
)
def test_reads_class_file_formats(text, tmp_path):
    assert resolve_file(tmp_path, text.encode()) == ("cat", "sea lion", "호랑이")


@pytest.mark.parametrize(
    "names",
    [
        ("20 km/h", "30 km/h", "stop"),
        ("tench, Tinca tinca", "goldfish, Carassius auratus", "hen"),
        ("grade 0", "grade 1", "grade 2"),
        ("2", "0", "1"),
        ("[background]", "cat", "dog"),
    ],
)
def test_numbers_and_commas_in_names_are_kept(names, tmp_path):
    assert resolve_file(tmp_path, "\n".join(names).encode()) == names


@pytest.mark.parametrize("source", ["cat,dog,", "[cat, dog]", "['cat', 'dog']", '"cat", "dog"'])
def test_reads_inline_lists(source):
    assert resolve_class_names(source, 2) == ("cat", "dog")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("가\n나\n다".encode("cp949"), "UTF-8"),
        (b"0,a\n1,b\n3,c", "index 2"),
        (b"a\nb", "got 2 names"),
        (b'{"a": {}}', "JSON"),
        (b"", "no class names"),
        (b"\xef\xbb\xbf\r\n", "no class names"),
        (b"[]", "no class names"),
        (b"id,name\n", "no class names"),
        (b'["a", "b", "c"', "not valid JSON.*line 1 column 15"),
        (b'[\n"a",\n"b"\n"c"]', "not valid JSON.*line 4"),
        (b'{"0": "a",\n"1": b,\n"2": "c"}', "not valid JSON.*line 2"),
        (b"PK\x03\x04\x14\x00\xa1", "workbook"),
    ],
)
def test_invalid_class_file_error_names_the_cause(content, message, tmp_path):
    with pytest.raises(DaflError, match=message):
        resolve_file(tmp_path, content)
