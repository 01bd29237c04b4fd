import base64
import copy
import warnings

import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
from torch import nn
from torchvision import models
from torchvision.models.convnext import CNBlockConfig
from torchvision.models.efficientnet import MBConvConfig
from torchvision.models.resnet import BasicBlock

from dafl_core.config.metadata import ModelMetadata
from dafl_core.errors import DaflError
from dafl_core.models.classifier import Classifier
from dafl_core.models.hooks import list_batch_norm_inputs
from dafl_core.models.profiling import count_parameters
from dafl_core.onnx_graphs.exporter import GraphExporter
from dafl_core.onnx_graphs.importer.loading import create_onnx_network
from dafl_core.onnx_graphs.importer.static_graph import encode_graph
from tests.helpers.onnx_import import (
    create_weight,
    load_checked_network,
    run_onnx_runtime,
    save_graph,
)
from tests.helpers.pruning import prune_channels

IMAGE_SHAPE = (3, 32, 32)
ARCHITECTURES = {
    "resnet": lambda: nn.Sequential(
        nn.Conv2d(3, 16, 3, 2, 1),
        BasicBlock(16, 16),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Linear(64, 5),
    ),
    "mobilenet": lambda: models.MobileNetV2(
        5, 0.125, inverted_residual_setting=[[1, 64, 1, 1], [4, 64, 2, 2]]
    ),
    "efficientnet": lambda: models.EfficientNet(
        [MBConvConfig(4, 3, 1, 8, 8, 1)], 0.2, num_classes=5
    ),
    "densenet": lambda: models.DenseNet(8, (2, 1), 16, num_classes=5),
    "shufflenet": lambda: models.ShuffleNetV2([2, 1, 1], [8, 16, 32, 32, 64], 5),
    "convnext": lambda: models.ConvNeXt(
        [CNBlockConfig(16, 24, 1), CNBlockConfig(24, None, 1)], layer_scale=1, num_classes=5
    ),
    "vit": lambda: models.VisionTransformer(32, 8, 1, 2, 12, 512, num_classes=5),
    "group_norm": lambda: nn.Sequential(
        nn.Conv2d(3, 8, 5, 4),
        nn.GroupNorm(2, 8),
        nn.PReLU(8),
        nn.Flatten(),
        nn.Linear(392, 32),
        nn.Hardswish(),
        nn.BatchNorm1d(32),
        nn.Linear(32, 5),
    ),
}


def create_network(name):
    torch.manual_seed(0)
    network = ARCHITECTURES[name]().eval()
    with torch.no_grad():
        for tensor in network.state_dict().values():
            if tensor.is_floating_point():
                tensor.add_(0.05 * torch.randn_like(tensor))
    return network


def export_network(network, path, batch_size=1, **options):
    options.setdefault("dynamo", False)
    images = torch.zeros(batch_size, *IMAGE_SHAPE)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(network, (images,), path, input_names=["x"], verbose=False, **options)
    return path


def create_classifier(network, shape=IMAGE_SHAPE):
    return Classifier(network, shape, (0.5,), (0.25,))


def assert_same_scores_and_gradients(actual_network, expected_network):
    for batch_size in (1, 3):
        images = torch.randn(batch_size, *IMAGE_SHAPE, requires_grad=True)
        actual, expected = (
            (scores := network(images), *torch.autograd.grad(scores.square().sum(), images))
            for network in (actual_network, expected_network)
        )
        for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
            tolerance = 1e-3 * expected_tensor.abs().max().item()
            torch.testing.assert_close(actual_tensor, expected_tensor, atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ARCHITECTURES),
        ("shufflenet", {"dynamic_axes": {"x": {0: "batch"}}}),
        ("shufflenet", {"batch_size": 4}),
        ("convnext", {"opset_version": 11}),
        ("convnext", {"dynamo": True}),
        ("vit", {"dynamo": True, "batch_size": 2, "dynamic_shapes": ({0: "batch"},)}),
    ],
)
def test_imported_network_matches_its_source_and_can_be_pruned(tmp_path, name, options):
    source = create_network(name)
    teacher = load_checked_network(export_network(source, tmp_path / "model.onnx", **options), None)
    assert teacher.input_shape == IMAGE_SHAPE
    assert_same_scores_and_gradients(teacher.network, source)

    restored = create_onnx_network(encode_graph(teacher.static_graph))
    stored_weights = safetensors.torch.save(teacher.network.state_dict())
    restored.load_state_dict(safetensors.torch.load(stored_weights))
    assert_same_scores_and_gradients(restored, source)

    classifier = create_classifier(restored)
    student = prune_channels(classifier, 0.7)
    assert count_parameters(student) < 0.8 * count_parameters(classifier)


@pytest.mark.parametrize("name", ["shufflenet", "convnext", "vit"])
def test_copy_runs_in_channels_last_under_autocast(tmp_path, name):
    path = export_network(create_network(name), tmp_path / "model.onnx")
    classifier = create_classifier(load_checked_network(path, None).network)
    copied = copy.deepcopy(classifier)
    copied.set_memory_format(torch.channels_last)
    images = torch.rand(3, *IMAGE_SHAPE)
    with torch.autocast("cpu", torch.bfloat16):
        actual = copied(images)
    torch.testing.assert_close(actual, classifier(images), atol=0.05, rtol=0.05)


def test_exported_student_imports_with_its_metadata(tmp_path):
    path = export_network(create_network("vit"), tmp_path / "model.onnx")
    student = prune_channels(create_classifier(load_checked_network(path, None).network), 0.7)
    metadata = ModelMetadata(
        arch="onnx", input_shape=IMAGE_SHAPE, mean=(0.5,), std=(0.25,), class_names=tuple("abcde")
    )
    path.write_bytes(GraphExporter(student, metadata).export_onnx())
    teacher = load_checked_network(path, None)
    assert_same_scores_and_gradients(teacher.network, student)
    assert any("0.25" in item.value for item in teacher.model.metadata_props)


def test_unfolded_batch_norm_keeps_its_running_statistics(tmp_path):
    source = create_network("densenet")
    network = load_checked_network(export_network(source, tmp_path / "model.onnx"), None).network
    last_point = list_batch_norm_inputs(create_classifier(network))[-1]
    layer = network.get_submodule(last_point.layer)
    assert torch.equal(layer.running_var, source.features.norm5.running_var)


def test_stored_graph_has_no_weights_or_source_paths(tmp_path):
    path = export_network(create_network("group_norm"), tmp_path / "model.onnx")
    model = onnx.load(path)
    for node in model.graph.node:
        node.doc_string = str(tmp_path)
    onnx.save(model, path)
    graph_bytes = base64.b64decode(encode_graph(load_checked_network(path, None).static_graph))
    assert len(graph_bytes) < path.stat().st_size / 10
    assert bytes(tmp_path) not in graph_bytes


def test_keras_style_graph_takes_nchw_and_can_be_pruned(tmp_path):
    path = save_graph(
        tmp_path,
        """padded = Pad(x, pads)
        nchw = Transpose<perm=[0,3,1,2]>(padded)
        a = Conv<strides=[2,2], auto_pad="SAME_UPPER">(nchw, w1)
        b = Add(a, b1)
        c = Relu(b)
        d = GlobalAveragePool(c)
        nhwc = Transpose<perm=[0,2,3,1]>(d)
        e = Reshape(nhwc, target)
        f = MatMul(e, w2)
        g = Add(b2, f)
        y = Softmax(g)""",
        "float[N,9,7,3] x",
        pads=[0, 0, 0, 0, 0, 1, 1, 0],
        target=[-1, 16],
        w1=create_weight(16, 3, 3, 3) / 5,
        b1=create_weight(16, 1, 1),
        w2=create_weight(16, 5) / 5,
        b2=create_weight(5),
    )
    teacher = load_checked_network(path, None)
    assert teacher.input_shape == (3, 9, 7)
    images = torch.randn(3, 3, 9, 7)
    expected = run_onnx_runtime(path, images.permute(0, 2, 3, 1))
    torch.testing.assert_close(teacher.network(images), expected)
    classifier = create_classifier(teacher.network, teacher.input_shape)
    torch.testing.assert_close(classifier(images * 0.25 + 0.5).softmax(1), expected)
    assert prune_channels(classifier, 0.5).network.matmul_0.in_features == 8


@pytest.mark.parametrize(
    ("body", "opset", "constants"),
    [
        ("y = MaxPool<kernel_shape=[3,2], strides=[2,2], pads=[0,0,1,1]>(x)", 18, {}),
        ("y = MaxPool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(x)", 18, {}),
        ('y = AveragePool<kernel_shape=[2,3], auto_pad="SAME_LOWER">(x)', 18, {}),
        ("y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(x)", 18, {}),
        ("y = GlobalMaxPool(x)", 18, {}),
        ("y = LRN<size=3, alpha=0.5>(x)", 13, {}),
        ('y = Resize<mode="linear">(x, , , s)', 18, {"s": [1, 3, 12, 5]}),
        ('y = Pad<mode="reflect">(x, p)', 18, {"p": [0, 0, 0, 1, 0, 0, 0, 2]}),
        ("y = Pad<pads=[0,1,0,0,0,0,2,0], value=3.0>(x)", 10, {}),
        ("y = Clip<min=0.0, max=0.5>(x)", 9, {}),
        ("y = Clip(x, , m)", 18, {"m": np.float32(0.5)}),
        ("y = HardSigmoid(x)", 18, {}),
        ("y = Softmax(x)", 11, {}),
        ("y = Slice(x, s, e, a, t)", 18, {"s": [-1, 1], "e": [-99, 99], "a": [1, 3], "t": [-1, 3]}),
        ("y = Gather<axis=1>(x, i)", 18, {"i": [[2, 1], [0, -1]]}),
        ("a, y = Split<axis=-1, num_outputs=2>(x)", 18, {}),
        ("y = Attention(x, x, x)", 23, {}),
        ("y = PRelu(x, s)", 18, {"s": create_weight(8, 1)}),
        # Each of these uses axis 0, so it must not mix the images of a batch.
        ("m = ReduceMean<keepdims=0>(x) y = Sub(x, m)", 18, {}),
        ("y = Concat<axis=0>(x, c, x)", 18, {"c": create_weight(2, 3, 8, 8)}),
        ("t = Transpose<perm=[2,0,3,1]>(x) y = Softmax<axis=0>(t)", 18, {}),
        ("s = Squeeze(x) t = MatMul(s, s) y = Add(t, x)", 18, {}),
        ("y = Expand(x, s)", 18, {"s": [2, 1, 1, 1, 1]}),
        (
            "f = Flatten<axis=3>(x) y = Gemm<alpha=2.0, beta=0.5>(f, w, b)",
            18,
            {"w": create_weight(8, 5), "b": create_weight(1)},
        ),
        (
            """y = If(c) <then_branch = g1 () => (float[] a) { a = Relu(x) },
            else_branch = g2 () => (float[] b) { b = Neg(x) }>""",
            18,
            {"c": False},
        ),
        ("label = ArgMax<axis=1>(x) y = Relu(x)", 18, {}),
        ("y = Clip(x, a, b)", 18, {"a": np.float32([-0.5]), "b": np.float32([0.5])}),
        ("y = Selu<alpha=2.0, gamma=3.0>(x)", 18, {}),
        ("a = Selu(x) b = Celu<alpha=2.0>(x) c = ThresholdedRelu(x) y = Mean(a, b, c)", 18, {}),
        ("y = Swish<alpha=1.7>(x)", 24, {}),
        ("c = CastLike(i, x) d = CastLike(x, c) y = Mul(d, c)", 18, {"i": 3}),
        ("y = SpaceToDepth<blocksize=2>(x)", 18, {}),
        ("t = Tile(x, r) y = DepthToSpace<blocksize=2>(t)", 18, {"r": [1, 4, 1, 2]}),
        ('t = Tile(x, r) y = DepthToSpace<blocksize=2, mode="CRD">(t)', 18, {"r": [1, 4, 1, 1]}),
        ("y = Tile(x, r)", 18, {"r": [2, 1, 2, 1]}),
        ("y = Upsample<scales=[1.0,1.0,2.0,1.5]>(x)", 7, {}),
        ('y = Upsample<mode="linear">(x, s)', 9, {"s": np.float32([1, 1, 2, 3])}),
        ("y = Resize(x, s)", 10, {"s": np.float32([1, 1, 0.7, 1.3])}),
        ("y = ImageScaler<scale=2.0, bias=[1.0,2.0,3.0]>(x)", 7, {}),
        ("s = Constant<value=int64[2] {1,-1}>() y = Reshape(x, s)", 7, {}),
        ("y = LpNormalization<axis=1, p=1>(x)", 18, {}),
        ("y = ReduceSumSquare<axes=[2]>(x)", 13, {}),
        (
            "f = ReduceMax<axes=[2,3], keepdims=0>(x)"
            "y = ai.onnx.ml.Scaler<offset=[1.0,2.0,3.0], scale=[3.0,2.0,1.0]>(f)",
            13,
            {},
        ),
        *(
            (f'f = Flatten(x) y = ai.onnx.ml.Normalizer<norm="{norm}">(f)', 18, {})
            for norm in ("MAX", "L1", "L2")
        ),
    ],
)
def test_operator_matches_onnx_runtime_for_each_image(tmp_path, body, opset, constants):
    path = save_graph(tmp_path, body, opset=opset, **constants)
    teacher = load_checked_network(path, None)
    restored = create_onnx_network(encode_graph(teacher.static_graph))
    restored.load_state_dict(teacher.network.state_dict())
    images = torch.randn(3, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(restored(images).reshape(3, -1), run_onnx_runtime(path, images))


@pytest.mark.parametrize(
    ("signature", "input_shape", "expected_shape"),
    [
        ("float[N,3,H,W] x", (3, 6, 4), (3, 6, 4)),
        ("float[N,24] x", (1, 6, 4), (1, 6, 4)),
        ("float[N,6,4] x", None, (1, 6, 4)),
        ("float16[1,1,6,4] x", None, (1, 6, 4)),
        ("uint8[1,6,4,1] x", None, (1, 6, 4)),
    ],
)
def test_input_forms_take_float_nchw(tmp_path, signature, input_shape, expected_shape):
    path = save_graph(tmp_path, "c = Cast<to=1>(x) y = Flatten(c)", signature)
    teacher = load_checked_network(path, input_shape)
    assert teacher.input_shape == expected_shape
    images = torch.rand(2, *expected_shape)
    assert torch.equal(teacher.network(images), images.flatten(1))


@pytest.mark.parametrize(
    ("signature", "input_shape", "message"),
    [
        ("float[N,3,H,W] x", None, r"--input-shape: required.*\[\?, 3, \?, \?\]"),
        ("float[1,3,8,8] x", (3, 9, 9), r"--input-shape: .*\[1, 3, 8, 8\]; got 3,9,9"),
        ("float[1,3,8,8] x, float[1] mask", None, r"one input.*x, mask"),
        ("float[1,3,4,8,8] x", None, r"got \[1, 3, 4, 8, 8\]"),
        ("float[1,3,8,9000] x", None, "9,000 pixels"),
    ],
)
def test_unusable_input_is_rejected(tmp_path, signature, input_shape, message):
    with pytest.raises(DaflError, match=message):
        load_checked_network(save_graph(tmp_path, "y = Relu(x)", signature), input_shape)


@pytest.mark.parametrize(
    ("body", "constants", "message"),
    [
        (
            "a = Floor(x) b = com.example.Fused(a) c = Relu(b) y = Hardmax(c)",
            {},
            "operators: Floor, Hardmax, com.example.Fused",
        ),
        ("y = Conv(x, x)", {}, r"Conv is not supported with input\[1\]=dynamic"),
        ("c = ConstantOfShape(s) y = Add(x, c)", {"s": [10**9, 3, 8, 8]}, "the limit is"),
        ("y = Mul(x, w)", {"w": np.float32("nan")}, "differs from ONNX Runtime's by nan"),
        (
            'y = Resize<coordinate_transformation_mode="tf_crop_and_resize">(x, r, , s)',
            {"r": np.float32([0, 0, 0, 0, 1, 1, 0.5, 1]), "s": [1, 3, 5, 5]},
            "Resize is not supported with coordinate_transformation_mode=tf_crop_and_resize",
        ),
        ("y = Dropout(x, , t)", {"t": True}, "Dropout is not supported with training_mode=1"),
        # Each would give the lowest score to the predicted class, or drop a layer.
        ("f = Flatten(x) y = ArgMin<axis=1>(f)", {}, "operators: ArgMin"),
        ("f = Flatten(x) y, i = TopK<largest=0>(f, k)", {"k": [2]}, "operators: TopK"),
        ("f = Flatten(x) v, i = TopK(f, k) y = ReduceMean(v)", {"k": [2]}, "operators: TopK"),
        ("y, i = TopK(x, k)", {"k": [2]}, "operators: TopK"),
    ],
)
def test_unconvertible_graph_is_rejected(tmp_path, body, constants, message):
    with pytest.raises(DaflError, match=message):
        load_checked_network(save_graph(tmp_path, body, **constants), None)


@pytest.mark.parametrize("content", [b"", b"not a model"])
def test_corrupt_file_is_rejected(tmp_path, content):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(DaflError, match=r"model\.onnx cannot be loaded"):
        load_checked_network(tmp_path / "model.onnx", None)


def test_external_data_is_read_only_from_the_model_directory(tmp_path):
    (directory := tmp_path / "model").mkdir()
    weight = create_weight(3, 8, 8)
    for path in (tmp_path / "weights.bin", directory / "weights.bin"):
        path.write_bytes(weight.tobytes())
    (directory / "link.bin").symlink_to(tmp_path / "weights.bin")

    def create_model(location):
        model = onnx.load(save_graph(directory, "y = Mul(x, w)", w=weight))
        onnx.external_data_helper.set_external_data(model.graph.initializer[0], location)
        model.graph.initializer[0].ClearField("raw_data")
        return model

    def load_with_location(location):
        (directory / "model.onnx").write_bytes(create_model(location).SerializeToString())
        return load_checked_network(directory / "model.onnx", None)

    network = load_with_location("weights.bin").network
    assert torch.equal(network(torch.ones(1, 3, 8, 8))[0], torch.from_numpy(weight))
    for location in ("../weights.bin", str(tmp_path / "weights.bin"), "link.bin"):
        with pytest.raises(DaflError, match="cannot be loaded"):
            load_with_location(location)
    with pytest.raises(DaflError, match="refers to an external file"):
        create_onnx_network(base64.b64encode(create_model("weights.bin").SerializeToString()))
