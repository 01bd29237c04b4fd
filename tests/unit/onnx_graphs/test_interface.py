"""A file with the original interface takes and returns what the teacher's file or module does."""

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper
from onnx.helper import make_node
from torch import nn

from dafl_core.config.run_config import RunConfig
from dafl_core.errors import DaflError
from dafl_core.onnx_graphs.contract import describe_onnx_file, format_onnx_snippet
from dafl_core.onnx_graphs.export_wrappers import WithOriginalInterface
from dafl_core.onnx_graphs.exporter import GraphExporter
from dafl_core.onnx_graphs.layers import select_outputs
from dafl_core.onnx_graphs.original_file import check_equal_outputs, list_size_warnings
from dafl_core.onnx_graphs.quantization import quantize_graph
from dafl_core.onnx_graphs.resizing import resize_graph
from dafl_core.pipeline.teacher_interface import describe_interface
from dafl_core.teachers.loading import load_teacher
from tests.helpers import onnx_teachers as teachers
from tests.helpers.onnx_teachers import create_model, create_port, describe_ports, run_as_caller

IMAGES = teachers.create_images(16)
IMAGE_PORT = create_port("image", "n", *teachers.SHAPE)


def create_zip_map_model():
    tensor_type = helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    map_type = helper.make_map_type_proto(TensorProto.STRING, tensor_type)
    return create_model(
        create_port("pixels", 1, *teachers.SHAPE),
        [helper.make_value_info("logits", helper.make_sequence_type_proto(map_type))],
        last_nodes=[
            make_node("Softmax", ["z"], ["p"]),
            make_node(
                "ZipMap", ["p"], ["logits"], domain="ai.onnx.ml", classlabels_strings=list("abcd")
            ),
        ],
        opset=9,
    )


def create_post_processing_model():
    """Its outputs come from both sides of the softmax, and its opset is above the export's."""
    return create_model(
        IMAGE_PORT,
        [
            create_port("label", "n", element_type=TensorProto.INT64),
            create_port("p", "n", 4),
            create_port("best", "n", 2),
        ],
        last_nodes=[
            make_node("ArgMax", ["z"], ["label"], axis=1, keepdims=0),
            make_node("Softmax", ["z"], ["p"]),
            make_node("TopK", ["p", "k"], ["best", "indices"]),
        ],
        opset=21,
    )


def create_float16_model():
    float16 = TensorProto.FLOAT16
    return create_model(
        create_port("image", "n", *teachers.SHAPE, element_type=float16),
        [create_port("y", "n", 4, element_type=float16)],
        [make_node("Cast", ["image"], ["x"], to=TensorProto.FLOAT)],
        [make_node("LogSoftmax", ["z"], ["p"]), make_node("Cast", ["p"], ["y"], to=float16)],
    )


def describe_onnx_teacher(model, options, tmp_path):
    config = RunConfig(teacher=teachers.save_model(model, tmp_path / "teacher.onnx"), **options)
    return describe_interface(*load_teacher(config), config)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (teachers.create_channels_last_model(TensorProto.UINT8), teachers.BYTE_RANGE),
        (create_zip_map_model(), teachers.NORMALIZATION | {"channel_order": "bgr"}),
        (create_post_processing_model(), teachers.NORMALIZATION),
        (create_float16_model(), teachers.NORMALIZATION),
    ],
    ids=["uint8-sigmoid", "zip-map", "post-processing", "float16"],
)
def test_file_replaces_the_onnx_teacher_at_both_precisions(model, options, tmp_path, capsys):
    interface, graph = describe_onnx_teacher(model, options, tmp_path)
    original = model.SerializeToString()
    assert interface.list_teacher_only_outputs() == []
    for content, tolerance in ((graph, 2e-3), (quantize_graph(graph, IMAGES), 0.1)):
        file = interface.create_file(content)
        onnx.checker.check_model(file, full_check=True)
        assert describe_ports(file) == describe_ports(original)
        outputs = run_as_caller(file, IMAGES, options)
        for name, expected in run_as_caller(original, IMAGES, options).items():
            if expected.dtype.kind == "f" or content is graph:
                limit = tolerance * np.abs(expected).max()
                np.testing.assert_allclose(outputs[name], expected, atol=limit, strict=True)
    (tmp_path / "student.onnx").write_bytes(file)
    exec(format_onnx_snippet(interface, "original", str(tmp_path / "student.onnx")), {})
    assert capsys.readouterr().out


def test_second_output_is_kept_only_by_the_unchanged_teacher(tmp_path):
    model = create_model(IMAGE_PORT, [create_port("features", "n", 16), create_port("z", "n", 4)])
    interface, graph = describe_onnx_teacher(model, teachers.NORMALIZATION, tmp_path)
    assert interface.list_teacher_only_outputs() == ["features"]
    expected = run_as_caller(model.SerializeToString(), IMAGES, teachers.NORMALIZATION)
    quantized = interface.create_file(quantize_graph(graph, IMAGES))
    outputs = run_as_caller(quantized, IMAGES, teachers.NORMALIZATION)
    assert list(outputs) == ["features", "z"]
    np.testing.assert_allclose(outputs["features"], expected["features"], atol=0.2)
    for content, name, expected_names in (
        (select_outputs(graph, ["logits"]), "original", ["z"]),
        (resize_graph(graph, (12, 12)), "original", ["z"]),
        (graph, "pixels", ["logits"]),
    ):
        ports = onnx.load_from_string(interface.create_file(content, name)).graph.output
        assert [port.name for port in ports] == expected_names

    other_file = create_model(IMAGE_PORT, model.graph.output, seed=1).SerializeToString()
    with pytest.raises(DaflError, match="output features of the exported teacher differs"):
        check_equal_outputs(interface.create_file(graph), other_file, interface.metadata)


def test_dynamic_width_stays_dynamic(tmp_path):
    model = create_model(create_port("image", "n", 3, 16, "width"), [create_port("z", "n", 4)])
    options = teachers.NORMALIZATION | {"input_shape": teachers.SHAPE}
    interface, graph = describe_onnx_teacher(model, options, tmp_path)
    file, images = interface.create_file(graph), teachers.create_images(3, size=(16, 50))
    expected = run_as_caller(model.SerializeToString(), images, options)["z"]
    np.testing.assert_allclose(run_as_caller(file, images, options)["z"], expected, atol=1e-4)
    assert list_size_warnings(interface, graph) == []
    contract = describe_onnx_file(file, interface, "original")
    assert contract.input == (
        "image (float32 [N, 3, 16, ?]): RGB pixels from 0 to 1, normalised by the caller with "
        "mean 0.4,0.5,0.6 and std 0.2,0.25,0.3"
    )
    assert contract.output == "z (float32 [N, 4]): logits of 4 classes"


def test_graph_that_is_converted_for_one_size_resizes_and_warns(tmp_path):
    first_nodes = [
        make_node("Shape", ["image"], ["shape"]),
        make_node("Flatten", ["image"], ["flat"]),
        make_node("Reshape", ["flat", "shape"], ["x"]),
    ]
    image = create_port("image", "n", 3, "height", "width")
    model = create_model(image, [create_port("z", "n", 4)], first_nodes)
    options = teachers.NORMALIZATION | {"input_shape": teachers.SHAPE}
    interface, graph = describe_onnx_teacher(model, options, tmp_path)
    assert "at 16×16 pixels, but not at 32×32" in list_size_warnings(interface, graph)[0]
    enlarged, file = IMAGES.repeat(2, axis=2).repeat(2, axis=3), interface.create_file(graph)
    expected = run_as_caller(model.SerializeToString(), IMAGES, options)["z"]
    np.testing.assert_allclose(run_as_caller(file, enlarged, options)["z"], expected, atol=1e-4)


class OutputForm(nn.Module):
    def __init__(self, width, transform):
        super().__init__()
        self.convolution, self.linear = nn.Conv2d(3, 6, 16), nn.Linear(6, width)
        self.transform = transform

    def forward(self, images):
        features = self.convolution(images).flatten(1)
        return self.transform(features, 40 * self.linear(features))


@pytest.mark.parametrize(
    ("width", "transform"),
    [
        (1, lambda _, z: z.sigmoid_().squeeze(1)),
        (5, lambda _, z: {"logits": torch.sigmoid(z)[:, :, None, None]}),
        (2, lambda features, z: (features, z.log_softmax(1).exp())),
        (3, lambda _, z: (z.softmax(1) + (2 * z).softmax(1)) / 2),
    ],
    ids=["one-sigmoid", "multi-label", "tuple", "ensemble"],
)
def test_files_return_what_the_module_does_although_it_saturates(width, transform):
    torch.manual_seed(0)
    module = OutputForm(width, transform)
    options = {"mean": (100.0,), "std": (60.0,), "pixel_range": 255, "channel_order": "bgr"}
    config = RunConfig(
        teacher="module:OutputForm", teacher_module=module, input_shape=teachers.SHAPE, **options
    )
    teacher, metadata = load_teacher(config)
    assert metadata.multi_label == (width == 5)
    interface, _ = describe_interface(teacher, metadata, config)

    def get_scores(output):
        output = output["logits"] if isinstance(output, dict) else output
        return (output[1] if isinstance(output, tuple) else output).detach().numpy()

    inputs = (torch.from_numpy(IMAGES).flip(1).float() - 100) / 60
    expected = get_scores(module(inputs))
    wrapped = WithOriginalInterface(teacher, teacher, interface.teacher)(inputs)
    assert type(wrapped) is type(module(inputs))
    np.testing.assert_allclose(get_scores(wrapped), expected, atol=1e-3, strict=True)

    graph = GraphExporter(teacher, metadata).export_onnx()
    (actual,) = run_as_caller(interface.create_file(graph, "original"), IMAGES, options).values()
    np.testing.assert_allclose(actual, expected, atol=1e-3, strict=True)
    pixels = {"mean": 0, "std": 1}
    logits, int8_logits = (
        run_as_caller(content, IMAGES, pixels)["logits"]
        for content in (graph, quantize_graph(graph, IMAGES))
    )
    assert np.abs(logits).max() > 17  # where 1 - sigmoid is 0 in float32
    np.testing.assert_allclose(int8_logits, logits, atol=0.05 * np.abs(logits).max())
