"""Each --runtime's files, in that runtime. TensorRT's are checked for their form alone."""

from dataclasses import replace
from functools import cache

import cv2
import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from torch import nn
from torchvision.ops import SqueezeExcitation

from dafl_core.models.classifier import Classifier
from dafl_core.onnx_graphs import runtime_script
from dafl_core.onnx_graphs.exporter import GraphExporter
from dafl_core.onnx_graphs.quantization import quantize_graph
from dafl_core.onnx_graphs.resizing import resize_graph
from dafl_core.onnx_graphs.runtime_check import check_in_runtime
from dafl_core.onnx_graphs.runtimes import adapt_operators
from dafl_core.onnx_graphs.session import create_onnx_predictor
from dafl_core.storage.run import DEMO_RUN
from tests.helpers.onnx_teachers import SHAPE, create_images

IMAGES = create_images(16)
PIXELS = IMAGES.astype(np.float32) / 255


def create_convolutional_network():
    """With an activation after pooling, a channel of zero weights, a gate and a SiLU."""
    network = nn.Sequential(
        *(nn.Conv2d(3, 8, 3), nn.MaxPool2d(2), nn.ReLU(), nn.Conv2d(8, 8, 1), nn.SiLU()),
        SqueezeExcitation(8, 4, scale_activation=nn.Hardsigmoid),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)),
    ).requires_grad_(False)
    network[3].weight[0], network[3].bias[0] = 1e-12, 3
    network[-1].bias.zero_()
    return network


def create_token_network():
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 4, 4), nn.Flatten(2), nn.LayerNorm(16), nn.Linear(16, 32), nn.GELU()),
        *(nn.Linear(32, 4), nn.Flatten(), nn.Linear(32, 4)),
    )


@cache
def export_network(create_network):
    torch.manual_seed(0)
    model = Classifier(create_network(), SHAPE, (0.5,), (0.25,))
    return GraphExporter(model, replace(DEMO_RUN.metadata, input_shape=SHAPE)).export_onnx()


@pytest.mark.parametrize("precision", ["float32", "int8"])
@pytest.mark.parametrize("create_network", [create_convolutional_network, create_token_network])
@pytest.mark.parametrize("runtime", ["opencv", "openvino"])
def test_file_gives_the_networks_logits_in_its_runtime(
    runtime, create_network, precision, tmp_path
):
    graph = content = export_network(create_network)
    if precision == "int8":
        content = quantize_graph(graph, IMAGES, runtime)
        assert b"QuantizeLinear" in content
    if create_network is create_convolutional_network:
        graph, content = (resize_graph(item, (14, 12)) for item in (graph, content))
    (path := tmp_path / "model.onnx").write_bytes(adapt_operators(content, runtime))
    actual = getattr(runtime_script, f"load_in_{runtime}")(path, "logits", 1)(PIXELS)
    expected = create_onnx_predictor(graph)(IMAGES)
    tolerance = {"float32": 1e-4, "int8": 0.05}[precision]
    np.testing.assert_allclose(actual, expected, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize("create_network", [create_convolutional_network, create_token_network])
def test_tensorrt_form_is_symmetric_int8_with_static_ranges(create_network):
    graph = export_network(create_network)
    content = quantize_graph(graph, IMAGES, "tensorrt")
    model = onnx.load_from_string(content)
    tensors = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    quantizers = [node for node in model.graph.node if "uantizeLinear" in node.op_type]
    assert {node.op_type for node in quantizers} == {"QuantizeLinear", "DequantizeLinear"}
    zero_points = [tensors[node.input[2]] for node in quantizers]
    assert all(value.dtype == np.int8 and not value.any() for value in zero_points)
    assert {node.domain for node in model.graph.node} == {""}
    actual, expected = (create_onnx_predictor(item)(IMAGES) for item in (content, graph))
    np.testing.assert_allclose(actual, expected, atol=0.05 * np.abs(expected).max())


def test_check_reports_a_file_that_its_runtime_computes_wrongly_or_rejects():
    graph = export_network(create_convolutional_network)

    def check_file(content):
        files = {"float32_content": content, "teacher_content": content}
        return check_in_runtime("opencv", content, feed={"pixels": PIXELS}, thread_count=1, **files)

    speedup, warnings = check_file(adapt_operators(graph, "opencv"))
    assert speedup > 0 and warnings == []
    if cv2.__version__.startswith("5.1."):  # a later release may accept both
        assert check_file(graph)[1]
        (warning,) = check_file(quantize_graph(export_network(create_token_network), IMAGES))[1]
        assert "OpenCV cannot run this file" in warning
