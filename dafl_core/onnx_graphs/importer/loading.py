"""Loads an ONNX file, or a run's stored graph, as an `nn.Module`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import onnx
from torch import nn

from dafl_core.config import limits
from dafl_core.config.metadata import ImageShape
from dafl_core.errors import DaflError, summarize_exception
from dafl_core.onnx_graphs.graph_input import GraphInput, resolve_graph_input
from dafl_core.onnx_graphs.importer.bias_fusion import fuse_biases
from dafl_core.onnx_graphs.importer.network import OnnxNetwork
from dafl_core.onnx_graphs.importer.specialization import specialize_graph
from dafl_core.onnx_graphs.importer.static_graph import StaticGraph, decode_graph
from dafl_core.onnx_graphs.legacy_operators import upgrade_legacy_operators


@dataclass(frozen=True, kw_only=True)
class OnnxTeacher:
    network: OnnxNetwork  # takes float [N, C, H, W], whatever the graph's layout and batch size
    path: Path
    model: onnx.ModelProto  # without its external data, with which it may exceed protobuf's 2 GiB
    graph_input: GraphInput
    static_graph: StaticGraph

    @property
    def input_shape(self) -> ImageShape:
        return self.graph_input.image_shape


def load_onnx_network(path: Path, input_shape: ImageShape | None) -> OnnxTeacher:
    """`input_shape` is required only if the graph's input has a dynamic image size.

    `check_parity` verifies the result, once the input's normalization is known.
    """
    limits.check_limit(path.stat().st_size, limits.MAX_CHECKPOINT_BYTES, path.name, "bytes")
    with report_conversion_errors(path.name):
        model = onnx.load_model(path, format="protobuf", load_external_data=False)
        if not model.graph.node:
            raise ValueError("the graph has no nodes")
        model = upgrade_legacy_operators(model)
        graph_input = resolve_graph_input(model.graph, input_shape)
        limits.check_limit(
            max(graph_input.image_shape), limits.MAX_INPUT_SIDE, "The input", "pixels on a side"
        )
        graph = fuse_biases(specialize_graph(_load_external_data(model, path.parent), graph_input))
        network = OnnxNetwork(graph)
    if network.unread_attributes:
        raise DaflError(
            t"--teacher: the ONNX graph has unsupported attributes: "
            t"{', '.join(sorted(network.unread_attributes))}. Export it again without them, for "
            t"example with an earlier opset, or give PyTorch weights if you have them."
        )
    return OnnxTeacher(
        network=network, path=path, model=model, graph_input=graph_input, static_graph=graph
    )


def create_onnx_network(graph: str) -> nn.Module:
    """`graph` is from `encode_graph`. The weights are placeholders for a state dict to fill."""
    with report_conversion_errors("teacher.safetensors"):
        return OnnxNetwork(decode_graph(graph))


@contextmanager
def report_conversion_errors(file_name: str) -> Iterator[None]:
    try:
        yield
    except DaflError:
        raise
    except Exception as error:  # protobuf, onnx and ONNX Runtime have no common base class
        raise DaflError(
            t"--teacher: the ONNX graph in {file_name} cannot be loaded: "
            t"{summarize_exception(error)}. Export it again with a batch size of 1, "
            t"or give PyTorch weights if you have them."
        ) from error


def _load_external_data(model: onnx.ModelProto, directory: Path) -> onnx.ModelProto:
    complete_model = onnx.ModelProto()
    complete_model.CopyFrom(model)
    # onnx rejects external data that is outside `directory` or behind a link.
    onnx.load_external_data_for_model(complete_model, str(directory))
    return complete_model
