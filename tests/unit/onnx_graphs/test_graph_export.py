import numpy as np
import onnx
import pytest
import torch
from torch import nn

from dafl_core.config.metadata import ModelMetadata
from dafl_core.errors import DaflError
from dafl_core.models.classifier import Classifier
from dafl_core.onnx_graphs.exporter import GraphExporter
from dafl_core.onnx_graphs.session import create_onnx_predictor

METADATA = ModelMetadata(
    arch="", input_shape=(1, 2, 2), mean=(0.0,), std=(1.0,), class_names=tuple("abcd")
)


class ExportDependentNetwork(nn.Linear):
    def forward(self, images):
        return super().forward(images.flatten(1)) + (5 if torch.compiler.is_exporting() else 0)


class DataDependentNetwork(nn.Linear):
    def forward(self, images):
        logits = super().forward(images.flatten(1))
        return logits if images.sum() > 0 else -logits


def create_classifier(network):
    return Classifier(network, METADATA.input_shape, METADATA.mean, METADATA.std)


def test_parity_check_rejects_onnx_graph_with_different_logits():
    exporter = GraphExporter(create_classifier(ExportDependentNetwork(4, 4)), METADATA)
    with pytest.raises(DaflError, match=r"differ from torch's by 5\b.*--safetensors"):
        exporter.export_onnx()


def test_untraceable_network_raises_without_console_output(capsys):
    with pytest.raises(DaflError, match=r"branches on the values"):
        GraphExporter(create_classifier(DataDependentNetwork(4, 4)), METADATA)
    assert capsys.readouterr() == ("", "")


class SqueezingNetwork(nn.Linear):
    def forward(self, images):
        return super().forward(images.flatten(1)[:, :, None].squeeze())


def test_onnx_graph_takes_one_image_and_loads_in_older_runtimes():
    model = create_classifier(SqueezingNetwork(4, 4))
    content = GraphExporter(model, METADATA).export_onnx()
    logits = create_onnx_predictor(content)(np.zeros((1, 1, 2, 2), np.uint8))
    np.testing.assert_allclose(logits, model.network.bias.detach()[None])
    graph = onnx.load_from_string(content)
    onnx.checker.check_model(graph)
    assert (graph.ir_version, graph.opset_import[0].version) == (8, 18)
