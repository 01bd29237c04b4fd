"""Loads an ONNX file as an `nn.Module`, and checks the module against ONNX Runtime."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
import onnxruntime
import torch
from torch import Tensor, nn

from dafl_core.config import limits
from dafl_core.config.metadata import ImageShape
from dafl_core.deployment.graph_input import GraphInput, resolve_graph_input
from dafl_core.errors import DaflError, summarize_exception
from dafl_core.models.onnx_import.bias_fusion import fuse_biases
from dafl_core.models.onnx_import.network import OnnxNetwork
from dafl_core.models.onnx_import.specialization import FLOAT_TYPES, specialize_graph
from dafl_core.models.onnx_import.static_graph import StaticGraph, decode_graph, encode_graph

_PARITY_IMAGE_COUNT = 2
# Relative to the largest score. The module computes a float16 graph in float32.
_PARITY_TOLERANCE, _FLOAT16_PARITY_TOLERANCE = 1e-3, 3e-2


@dataclass(frozen=True, kw_only=True)
class OnnxTeacher:
    network: nn.Module  # takes float [N, C, H, W], whatever the graph's layout and batch size
    input_shape: ImageShape
    graph: str  # for `create_onnx_network`
    metadata_props: dict[str, str]


def load_onnx_network(path: Path, input_shape: ImageShape | None) -> OnnxTeacher:
    """`input_shape` is required only if the graph's input has a dynamic image size."""
    limits.check_limit(path.stat().st_size, limits.MAX_CHECKPOINT_BYTES, path.name, "bytes")
    with _report_conversion_errors(path.name):
        # onnx rejects external data that is outside the model's directory or behind a link.
        model = onnx.load_model(path, format="protobuf")
        if not model.graph.node:
            raise ValueError("the graph has no nodes")
        if model.functions:
            model = onnx.inliner.inline_local_functions(model)
        graph_input = resolve_graph_input(model.graph, input_shape)
        limits.check_limit(
            max(graph_input.image_shape), limits.MAX_INPUT_SIDE, "The input", "pixels on a side"
        )
        graph = fuse_biases(specialize_graph(model, graph_input))
        network = OnnxNetwork(graph)
        _check_parity(path, model, graph_input, graph, network)
    return OnnxTeacher(
        network=network,
        input_shape=graph_input.image_shape,
        graph=encode_graph(graph),
        metadata_props={item.key: item.value for item in model.metadata_props},
    )


def create_onnx_network(graph: str) -> nn.Module:
    """The network of `OnnxTeacher.graph`, with placeholder weights for its state dict to fill."""
    with _report_conversion_errors("teacher.safetensors"):
        return OnnxNetwork(decode_graph(graph))


@contextmanager
def _report_conversion_errors(file_name: str) -> Iterator[None]:
    try:
        yield
    except DaflError:
        raise
    except Exception as error:  # protobuf, onnx and ONNX Runtime have no common base class
        raise DaflError(
            t"--teacher: the ONNX graph in {file_name} cannot be loaded: "
            t"{summarize_exception(error)}. Export it again with a batch size of 1, "
            t"or use the model's PyTorch weights."
        ) from error


@torch.no_grad()
def _check_parity(
    path: Path,
    model: onnx.ModelProto,
    graph_input: GraphInput,
    graph: StaticGraph,
    network: nn.Module,
) -> None:
    generator = np.random.default_rng(0)
    shape = (max(_PARITY_IMAGE_COUNT, graph_input.batch_size), *graph_input.image_shape)
    is_float = graph_input.element_type in FLOAT_TYPES
    images = generator.normal(size=shape) if is_float else generator.integers(128, size=shape)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # fatal only; an error is also raised
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # From the path, because a serialized model cannot exceed 2 GiB.
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    batch_outputs = [
        session.run(graph.output_names, {graph_input.name: graph_input.convert_images(batch)})
        for batch in np.split(images, len(images) // graph_input.batch_size)
    ]
    result = network(torch.from_numpy(images).float())
    is_float16 = any(item.data_type == onnx.TensorProto.FLOAT16 for item in model.graph.initializer)
    tolerance = _FLOAT16_PARITY_TOLERANCE if is_float16 else _PARITY_TOLERANCE
    for index, actual in enumerate([result] if isinstance(result, Tensor) else result):
        expected = np.concatenate([outputs[index].reshape(-1) for outputs in batch_outputs])
        difference = np.abs(actual.numpy().reshape(-1) - expected).max()
        limit = tolerance * float(np.abs(expected).max())
        if not difference <= limit:  # also true for NaN
            raise DaflError(
                t"--teacher: after conversion, the scores of {path.name} differ from ONNX "
                t"Runtime's by {difference:.3g}; the tolerance is {limit:.3g}. Check that its "
                t"weights are finite, or use the model's PyTorch weights."
            )
