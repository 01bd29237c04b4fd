"""Resizing, quantizing and profiling the exported graph of a trained teacher."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
import timm
import torch
from torch import nn

from dafl_core.config.run_config import RunConfig
from dafl_core.errors import DaflError
from dafl_core.estimation.agreement import compute_logit_error
from dafl_core.models.classifier import Classifier
from dafl_core.models.hooks import list_layer_names
from dafl_core.models.inference import create_torch_predictor
from dafl_core.models.restructuring import restructure_model
from dafl_core.onnx_graphs.exporter import GraphExporter
from dafl_core.onnx_graphs.latency import iterate_throughput_rounds, profile_layers
from dafl_core.onnx_graphs.quantization import quantize_graph, quantize_statically
from dafl_core.onnx_graphs.resizing import list_resolutions, resize_graph
from dafl_core.onnx_graphs.session import create_onnx_predictor
from dafl_core.storage.run import DEMO_RUN, ModelFile
from dafl_core.storage.schema import LatencySetting
from dafl_core.teachers.loading import load_teacher
from tests.helpers import photographs

IMAGES, _ = photographs.create_gratings(24, seed=2)
METADATA = replace(DEMO_RUN.metadata, input_shape=photographs.SHAPE)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    options = photographs.save_photograph_teacher(tmp_path_factory.mktemp("teacher"))
    teacher, metadata = load_teacher(RunConfig(**options))
    # At 56 pixels, so that the graph starts with the exporter's own resize.
    return teacher, GraphExporter(restructure_model(teacher, (56, 56)), metadata).export_onnx()


def measure_error(graph, reference):
    logits = (create_onnx_predictor(content)(IMAGES) for content in (graph, reference))
    return compute_logit_error(*logits, multi_label=False)


@pytest.mark.parametrize("resolution", [(72, 72), (64, 64), (40, 48)])
def test_resized_graph_equals_the_resized_network(exported, resolution):
    teacher, graph = exported
    expected = create_torch_predictor(restructure_model(teacher, resolution))(IMAGES)
    actual = create_onnx_predictor(resize_graph(graph, resolution))(IMAGES)
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_graph_with_fixed_sizes_cannot_be_resized():
    with pytest.raises(DaflError, match="does not run at 24×24"):
        resize_graph(DEMO_RUN.read_model_file(ModelFile.TEACHER_ONNX), (24, 24))


def test_resolutions_keep_the_aspect_ratio():
    assert [side for side, _ in list_resolutions((224, 224))] == list(range(224, 95, -16))
    assert list_resolutions((100, 200))[:3] == [(100, 200), (96, 192), (88, 176)]


def test_int8_is_repeatable_accurate_and_resizable(exported):
    _, graph = exported
    quantized = quantize_graph(graph, IMAGES)
    assert quantized == quantize_graph(graph, IMAGES)
    assert 0 < measure_error(quantized, graph) < 0.01
    assert measure_error(*(resize_graph(item, (64, 64)) for item in (quantized, graph))) < 0.05


@pytest.mark.parametrize("group_count", [1, 3])
def test_bias_correction_restores_weights_that_round_to_zero(group_count):
    convolution = nn.Conv2d(3, 6, 3, groups=group_count).requires_grad_(False)
    convolution.weight.fill_(0.007)[:, 0, 0, 0] = torch.linspace(-1, 1, 6).sign()
    convolution.weight[::2, :, 1:] *= -1
    network = nn.Sequential(convolution, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    graph = GraphExporter(
        Classifier(network, photographs.SHAPE, (0.0,), (1.0,)), METADATA
    ).export_onnx()
    plain = quantize_statically(onnx.load_from_string(graph), IMAGES)
    assert measure_error(quantize_graph(graph, IMAGES), graph) < 0.3 * measure_error(plain, graph)


def test_profile_names_each_layer_at_both_precisions(exported):
    teacher, graph = exported
    expected = {
        name: len(teacher.network.get_submodule(name).weight) for name in list_layer_names(teacher)
    }
    for content in (
        graph,
        *(quantize_graph(graph, IMAGES[:1], name) for name in ("onnxruntime", "opencv")),
    ):
        layers = profile_layers(content, LatencySetting(batch_size=2))
        assert {layer.name: layer.width for layer in layers} == expected
        assert all(layer.latency_ms > 0 for layer in layers)


def test_transformer_is_resized_and_quantized_with_dynamic_ranges():
    torch.manual_seed(0)
    network = timm.models.VisionTransformer(
        72, 12, num_classes=4, embed_dim=32, depth=1, num_heads=2
    )
    model = restructure_model(Classifier(network, photographs.SHAPE, (0.5,), (0.25,)), (48, 48))
    graph = GraphExporter(model, METADATA).export_onnx()
    quantized = quantize_graph(graph, IMAGES[:1])
    assert model.network.pos_embed.shape[1] == 1 + 4 * 4
    assert b"DynamicQuantizeLinear" in quantized and measure_error(quantized, graph) < 0.01
    names = [layer.name for layer in profile_layers(quantized, LatencySetting())]
    assert names == list_layer_names(model)


def test_race_counts_whole_batches(exported):
    rounds = list(iterate_throughput_rounds([exported[1]] * 2, LatencySetting(batch_size=3), 0.05))
    progress, counts = rounds[-1]
    assert progress == 1 and all(count > 0 and count % 3 == 0 for count in counts)
