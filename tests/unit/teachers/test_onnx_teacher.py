import numpy as np
import pytest
import torch
from torch import nn

from dafl_core.config.run_config import RunConfig
from dafl_core.errors import DaflError
from dafl_core.onnx_graphs.importer import network as network_module
from dafl_core.onnx_graphs.importer.loading import load_onnx_network
from dafl_core.onnx_graphs.importer.node_context import Operation
from dafl_core.teachers.loading import load_teacher
from tests.helpers.onnx_import import create_weight, run_onnx_runtime, save_graph

NAMES = ("ok", "dent", "녹", "crack")
NAME_LIST = '["ok", "dent", "녹", "crack"]'
NUMBERS = ("0", "1", "2", "3")
PROBABILITY_MAP = "seq(map(string, float)) y"


def save_classifier(directory, suffix="y = Softmax(logits)", prefix="i = Identity(x)", **options):
    body = f"""{prefix} maps = Conv(i, w1) active = Relu(maps) pooled = GlobalAveragePool(active)
        features = Flatten(pooled) logits = Gemm(features, w2, b2) {suffix}"""
    constants = {"w1": create_weight(6, 3, 3, 3), "w2": create_weight(6, 4), "b2": create_weight(4)}
    return save_graph(directory, body, **{"opset": 13, "k": [2]} | constants | options)


def load_classifier(path, **settings):
    return load_teacher(RunConfig(teacher=str(path), **{"mean": (0,), "std": (1,)} | settings))


def replace_converter(monkeypatch, operator, function):
    def convert(node):
        node.ignore_attributes("coordinate_transformation_mode", "nearest_mode")
        return Operation(function)

    monkeypatch.setitem(network_module.NODE_CONVERTERS, operator, convert)


def save_resizing_classifier(directory, suffix):
    """For pixels from 0 to 255. Its bias saturates any activation."""
    return save_classifier(
        directory,
        suffix,
        'r = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="ceil">(x, , s)'
        "i = Div(r, maximum)",
        signature="float[1,3,32,32] x",
        s=np.float32([1, 1, 0.3, 0.3]),
        maximum=np.float32(255),
        b2=np.float32([60, -60, -60, -60]),
    )


@pytest.mark.parametrize(
    "suffix",
    [
        "y = Softmax(logits)",
        "p = Sigmoid(logits) y = Flatten(p)",
        "e = Exp(logits) t = ReduceSum(e) y = Div(e, t)",
    ],
)
def test_parity_check_finds_a_wrong_resize_behind_a_saturated_output(tmp_path, monkeypatch, suffix):
    path = save_resizing_classifier(tmp_path, suffix)
    load_classifier(path, pixel_range=255)
    replace_converter(
        monkeypatch, "Resize", lambda images: nn.functional.interpolate(images, scale_factor=0.3)
    )
    with pytest.raises(DaflError, match=r"tensor logits of model\.onnx differs"):
        load_classifier(path, pixel_range=255)


@pytest.mark.parametrize(
    ("settings", "expected_range"),
    [
        ({"pixel_range": 255}, (0, 255)),
        ({"pixel_range": 255, "mean": (127.5,), "std": (127.5,)}, (-1, 1)),
        ({"mean": (0.5,), "std": (0.25,)}, (-2, 2)),
    ],
)
def test_parity_check_spans_the_stated_range(tmp_path, monkeypatch, settings, expected_range):
    inputs = []
    replace_converter(monkeypatch, "Identity", lambda images: inputs.append(images) or images)
    load_classifier(save_classifier(tmp_path, signature="float[1,3,32,32] x"), **settings)
    margin = 0.1 * (expected_range[1] - expected_range[0])
    assert expected_range[0] <= inputs[0].min() < expected_range[0] + margin
    assert expected_range[1] - margin < inputs[0].max() <= expected_range[1]


def test_unread_attribute_is_refused_by_name_unless_it_has_its_default(tmp_path, monkeypatch):
    replace_converter(monkeypatch, "Elu", nn.functional.elu)
    load_classifier(save_classifier(tmp_path, prefix="i = Elu<alpha=1.0>(x)"))
    with pytest.raises(DaflError, match=r"unsupported attributes: Elu\.alpha=2\.0"):
        load_classifier(save_classifier(tmp_path, prefix="i = Elu<alpha=2.0>(x)"))


def test_attention_softcap_is_refused_by_name(tmp_path):
    path = save_graph(tmp_path, "y = Attention<softcap=30.0>(x, x, x)", opset=23)
    with pytest.raises(DaflError, match=r"Attention\.softcap=30"):
        load_onnx_network(path, None)


@pytest.mark.parametrize(
    ("suffix", "outputs", "expected_names"),
    [
        ("y = ArgMax<axis=1>(logits)", "int64[] y", ["logits"]),
        ("i1 = ArgMax<axis=1>(logits) y = Cast<to=1>(i1)", "float[] y", ["logits"]),
        ("p = Softmax(logits) y, i1 = TopK(p, k)", "float[] y, int64[] i1", ["p"]),
        ("v, i1 = TopK(logits, k) y = Softmax(v)", "float[] y, int64[] i1", ["logits"]),
        ("y = Softmax(logits) v, i1 = TopK(y, k)", "float[] v, int64[] i1, float[] y", ["y"]),
        ("y = Softmax(logits) i1 = ArgMax<axis=1>(logits)", "int64[] i1, float[] y", ["y"]),
        (
            "p = Softmax(logits) y = ReduceMax<axes=[1]>(p) i1 = ArgMax<axis=1>(logits)",
            "float[] y, int64[] i1",
            ["logits"],
        ),
        (
            "p = Softmax(logits) i1 = ArgMax<axis=1>(p) y = GatherElements<axis=1>(p, i1)",
            "float[] y",
            ["p"],
        ),
        (
            "p = Sigmoid(logits) h = Constant<value_float=0.5>() y = Greater(p, h)",
            "bool[] y",
            ["p"],
        ),
        ("y = ArgMax<axis=1>(logits)", "float[] features, int64[] y", ["features", "logits"]),
    ],
)
def test_scores_are_taken_from_before_post_processing(tmp_path, suffix, outputs, expected_names):
    images = torch.rand(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    logits = run_onnx_runtime(save_classifier(tmp_path, "y = Identity(logits)"), images)
    teacher, _ = load_classifier(save_classifier(tmp_path, suffix, outputs=outputs))
    assert teacher.network.output_names == expected_names
    assert torch.equal(teacher(images).argsort(1), logits.argsort(1))


@pytest.mark.parametrize(
    ("suffix", "outputs", "expected_names"),
    [
        (
            f"p = Softmax(logits) y = ai.onnx.ml.ZipMap<classlabels_strings={NAME_LIST}>(p)",
            PROBABILITY_MAP,
            NAMES,
        ),
        (
            "y = ai.onnx.ml.ZipMap<classlabels_int64s=[1,2,5,9]>(logits)",
            "seq(map(int64, float)) y",
            ("1", "2", "5", "9"),
        ),
        (
            "i1 = ArgMax<axis=1>(logits)"
            f"y = ai.onnx.ml.CategoryMapper<cats_int64s=[3,2,1,0], cats_strings={NAME_LIST}>(i1)",
            "string[1,1] y",
            NAMES[::-1],
        ),
        (
            "i1 = ArgMax<axis=1>(logits)"
            f"y = ai.onnx.ml.LabelEncoder<keys_int64s=[0,1,2,3], values_strings={NAME_LIST}>(i1)",
            "string[1,1] y",
            NAMES,
        ),
        (
            f"t = Constant<value=string[4] {{{NAME_LIST[1:-1]}}}>()"
            "v, i1 = TopK(logits, k) y = Gather(t, i1)",
            "string[1,2] y",
            NAMES,
        ),
    ],
)
def test_class_names_are_read_from_operators(tmp_path, suffix, outputs, expected_names):
    _, metadata = load_classifier(save_classifier(tmp_path, suffix, outputs=outputs))
    assert metadata.class_names == expected_names


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("names", "{1: 'dent', 0: 'ok', 2: '녹', 3: 'crack'}"),
        ("class_names", '["ok", "dent", "\\ub179", "crack"]'),
        ("id2label", '{"3": "crack", "0": "ok", "1": "dent", "2": "녹"}'),
        ("class_to_idx", "{'crack': 3, 'dent': 1, 'ok': 0, '녹': 2}"),
        ("Labels", "ok, dent, 녹, crack"),
        ("classes", "ok\r\ndent\r\n녹\r\ncrack\r\n"),
    ],
)
def test_class_names_are_read_from_metadata(tmp_path, key, value):
    teacher, metadata = load_classifier(save_classifier(tmp_path, metadata={key: value}))
    assert (metadata.class_names, teacher.notes) == (NAMES, [])


@pytest.mark.parametrize(
    "value",
    ["['ok', 'dent']", "{0: 'a', 1: 'b', 2: 'c', 7: 'd'}", "[str(n) for n in 'abcd']", "[" * 9999],
    ids=["count", "indices", "code", "nesting"],
)
def test_unusable_class_names_give_numbers_and_a_note(tmp_path, value):
    teacher, metadata = load_classifier(save_classifier(tmp_path, metadata={"names": value}))
    assert metadata.class_names == NUMBERS
    assert [note.startswith("names in model.onnx") for note in teacher.notes] == [True]


def test_classes_flag_overrides_the_file(tmp_path):
    path = save_classifier(tmp_path, metadata={"names": NAME_LIST})
    assert load_classifier(path, classes="a,b,c,d")[1].class_names == ("a", "b", "c", "d")


def test_binary_teacher_takes_two_names(tmp_path):
    path = save_classifier(
        tmp_path,
        "y = Sigmoid(logits)",
        metadata={"names": "ok,dent"},
        w2=create_weight(6, 1),
        b2=create_weight(1),
    )
    assert load_classifier(path)[1].class_names == ("ok", "dent")


@pytest.mark.parametrize("bias", [-12, -16, -60])
def test_sigmoid_near_0_passes_the_parity_check(tmp_path, bias):
    path = save_classifier(
        tmp_path, "y = Sigmoid(logits)", w2=create_weight(6, 1) / 100, b2=np.float32([bias])
    )
    assert load_classifier(path)[0].class_count == 2
