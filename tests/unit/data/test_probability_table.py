import numpy as np
import pytest

from dafl_core.data.probability_table import (
    ValidationIssue,
    find_validation_issues,
    read_probability_table,
)
from dafl_core.errors import DaflError


@pytest.mark.parametrize(
    "text",
    [
        "cat,dog,label\n0.25,0.75,dog\n0.5,0.5,cat",
        "\ufeffcat;dog;label\r\n0,25;0,75;1\r\n;;\r\n\r\n0,5;0,5;0\r\n",
        'sep=,\nMy model,,\ncat,dog,Label,,\n"0,25","0,75",1,,\n50%,50%,0,,\n',
        ",cat,dog,label\n0,0.25,0.75,1.0\n1,0.5,0.5,0.0\n",
        "cat\tdog\ttarget_cat\ttarget_dog\r0.25\t0.75\t0\t1\r5e-1\t.5\t1\t0",
        "cat  dog  label\n0.25 0.75 1\n0.5  0.5  0\n",
    ],
)
def test_reads_spreadsheet_dialects(text):
    table = read_probability_table(text.encode())
    assert table.classes == ("cat", "dog")
    assert table.predictions.tolist() == [[0.25, 0.75], [0.5, 0.5]]
    assert table.targets.tolist() == [[0, 1], [1, 0]]


@pytest.mark.parametrize("seed", range(20))
def test_random_table_round_trips(seed):
    random = np.random.default_rng(seed)
    probabilities = random.dirichlet(np.ones(random.integers(2, 9)), random.integers(1, 9))
    labels = random.integers(probabilities.shape[1], size=len(probabilities))
    delimiter, decimal_separator = [(",", "."), (";", ","), ("\t", ","), ("\t", ".")][seed % 4]
    rows = [[*(f"종류{index}" for index in range(probabilities.shape[1])), "label"]]
    rows += [
        [*(str(probability).replace(".", decimal_separator) for probability in row), str(label)]
        for row, label in zip(probabilities, labels, strict=True)
    ]
    table = read_probability_table(
        str(random.choice(["\n", "\r\n", "\n\n"]))
        .join(map(delimiter.join, rows))
        .encode("utf-8-sig")
    )
    assert np.array_equal(table.predictions, probabilities)
    assert np.array_equal(table.targets.argmax(axis=1), labels)
    assert find_validation_issues(table.predictions) == []


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no numbers"),
        (b'""', "no numbers"),
        ("a,b\n0.5,0.5".encode("utf-16"), "UTF-8"),
        ("a,b,label\n0.5,0.5,가".encode("cp949"), r"not UTF-8 text \(line 2\).*CSV UTF-8"),
        (b"PK\x03\x04\x14\x00\xa1", "workbook"),
        (b"a,b,label\n0.5,high,a", "Line 2.*'high'"),
        (b"a,b,label\n0.5,0.5,7", "Line 2.*label '7'"),
        (b"a,b,label\n0,5,0,5,1", "decimal commas"),
        (b"a,label\n1,0", "two classes or more"),
        (b"a,b\n" + b"1,0\n" * 10_001, "the limit is 10,000"),
    ],
    ids=range(10),
)
def test_invalid_table_error_names_the_cause(content, message):
    with pytest.raises(DaflError, match=message):
        read_probability_table(content)


def test_validation_issues_have_row_and_column():
    rows = np.array([[0.5, 0.5], [-0.1, np.nan], [0.5, 0.2], [np.inf, 0]])
    assert set(find_validation_issues(rows)) == {
        ValidationIssue("negative", 1, 0),
        ValidationIssue("missing", 1, 1),
        ValidationIssue("sum", 2),
        ValidationIssue("above_one", 3, 0),
    }


def format_table(classes, **columns):
    """Three rows that predict the classes 0, 1 and 2, with further columns."""
    rows = [[*classes.split(","), *columns]]
    for index, probabilities in enumerate(("0.7,0.2,0.1", "0.1,0.8,0.1", "0.2,0.2,0.6")):
        rows.append([probabilities, *(cells.split()[index] for cells in columns.values())])
    return "\n".join(map(",".join, rows)).encode()


@pytest.mark.parametrize(
    ("classes", "columns", "expected_heading", "expected_numbering"),
    [
        ("a,b,c", {"label": "a b c", "true_label": "a b b"}, "true_label", "names"),
        ("a,b,c", {"class": "0 1 2", "Ground truth": "a b b"}, "Ground truth", "names"),
        ("a,b,c", {"y_pred": "0 1 2", "y_true": "0 1 1"}, "y_true", "from_zero"),
        ("a,b,c", {"예측": "a b c", "정답": "a b b"}, "정답", "names"),
        ("a,b,c", {"no": "101 102 103", "label": "0 1 1"}, "label", "from_zero"),
        ("a,b,c", {"class_id": "0 1 1", "class_name": "a b b"}, "class_id", "from_zero"),
        ("a,b,c", {"label": "1 2 2", "class": "a b b"}, "label", "from_one"),
        ("class1,class2,class3", {"label": "1 2 2"}, "label", "headings"),
        ("class1,class2,class3", {"label": "0 1 1"}, "label", "from_zero"),
        ("p(3),p(1),p(2)", {"label": "3 1 1"}, "label", "headings"),
        ("1,2,3", {"label": "0 1 1"}, "label", "from_zero"),
        ("p_a,p_b,p_c", {"label": "a b b"}, "label", "names"),
        ("true,false,other", {"label": "true false false"}, "label", "names"),
    ],
)
def test_true_classes_are_found(classes, columns, expected_heading, expected_numbering):
    def select_labels(options):
        labels = options.get_default()
        assert (labels.heading, labels.numbering) == (expected_heading, expected_numbering)
        return labels

    table = read_probability_table(format_table(classes, **columns), select_labels)
    assert table.targets.argmax(axis=1).tolist() == [0, 1, 1]
    assert set(table.ignored_headings) == columns.keys() - {expected_heading}


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"class": "a b c", "label": "a b b"}, "Which column.*class, label"),
        ({"label": "0 1 2", "class": "0 1 1"}, "Which column"),
        ({"label": "a b c", "species": "a b b"}, "Which column"),
        ({"label": "a b c", "answer": "0 1 1"}, "Which column"),
        ({"class": "a b c", "label": "a b x"}, "Which column"),
        ({"species": "a b b"}, "Which column"),
        ({"label": "1 2 2"}, "from 0 or from 1"),
        ({"label": "a b c", "true_label": "a b x"}, "Line 4.*'x' in the column true_label"),
        ({"label": "0 1 3"}, "Line 4.*'3'"),
    ],
)
def test_ambiguous_or_invalid_labels_are_not_guessed(columns, message):
    with pytest.raises(DaflError, match=message):
        read_probability_table(format_table("a,b,c", **columns))


def test_predicted_classes_are_never_the_targets():
    table = read_probability_table(format_table("a,b,c", predicted_label="a b c"))
    assert np.isnan(table.targets).all()


def test_label_matches_heading_case_insensitively():
    assert read_probability_table(b"Cat,Dog,Label\n0.5,0.5,DOG").targets.tolist() == [[0, 1]]


@pytest.mark.parametrize(
    "text",
    [
        "cat,dog,target_dog,target_cat\n0.7,0.3,0,1\n0.2,0.8,1,0",
        "p_cat,p_dog,Target Dog,Target Cat\n0.7,0.3,0,1\n0.2,0.8,1,0",
        "cat,dog,target_1,target_0\n0.7,0.3,0,1\n0.2,0.8,1,0",
        "cat,dog,label\n0.7,0.3,cat\n0.2,0.8,dog\nSource: me",
        "cat,dog,label\n0.7,0.3,cat\ncat,dog,label\n0.2,0.8,dog",
        "cat,dog,label,note\n0.7,0.3,cat,checked\n0.2,0.8,dog,new",
        "1,2,label\n0.7,0.3,1.0\n0.2,0.8,2.0",
    ],
)
def test_targets_are_matched_to_classes(text):
    table = read_probability_table(text.encode())
    assert table.predictions.tolist() == [[0.7, 0.3], [0.2, 0.8]]
    assert table.targets.tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize(
    ("text", "expected"),
    [("0,1\n0.7,0.3", [[0.7, 0.3]]), (",0,1\n0,0.7,0.3", [[0.7, 0.3]]), ("0,1", [[0, 1]])],
)
def test_numeric_header_of_two_classes_is_not_a_row(text, expected):
    assert read_probability_table(text.encode()).predictions.tolist() == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [(b'"a,b"', "no numbers"), (b"a,b,target_a,target_c\n1,0,1,0", "do not match")],
)
def test_unusable_headings_are_rejected(content, message):
    with pytest.raises(DaflError, match=message):
        read_probability_table(content)
