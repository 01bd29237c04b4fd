"""Checks a converted network against ONNX Runtime, on images in the teacher's input range."""

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper
from torch.nn import functional

from dafl_core.config.metadata import ImageShape, ModelMetadata
from dafl_core.errors import DaflError
from dafl_core.onnx_graphs.importer.loading import OnnxTeacher, report_conversion_errors
from dafl_core.onnx_graphs.importer.static_graph import StaticGraph

_IMAGE_COUNT = 2
_NOISE_GRID_SIZES = (1, 3, 7, 23)
# Relative to a tensor's largest value. The module computes a float16 graph in float32.
_TOLERANCE, _FLOAT16_TOLERANCE = 1e-3, 3e-2
_ABSOLUTE_TOLERANCE = 1e-6  # ONNX Runtime's Sigmoid is an approximation, inexact near 0
_SCORE_LAYER_OPERATORS = ("Conv", "Gemm", "MatMul")


@torch.no_grad()
def check_parity(teacher: OnnxTeacher, metadata: ModelMetadata) -> None:
    """`metadata` supplies the input's `pixel_range`, `mean` and `std`."""
    file_name = teacher.path.name
    with report_conversion_errors(file_name):
        inputs = _create_inputs(teacher, metadata)
        names = _list_compared_tensors(teacher)
        expected_tensors = _run_onnx_runtime(teacher, inputs, names)
        actual_tensors = teacher.network.compute_tensors(torch.from_numpy(inputs), names)
        initializer_types = {tensor.data_type for tensor in teacher.model.graph.initializer}
        is_float16 = onnx.TensorProto.FLOAT16 in initializer_types
        tolerance = _FLOAT16_TOLERANCE if is_float16 else _TOLERANCE
        for name, actual, expected in zip(names, actual_tensors, expected_tensors, strict=True):
            actual = actual.float().reshape(expected.shape)
            # Equal infinities, such as the logarithm of a probability of 0, do not differ.
            difference = float((actual - expected).where(actual != expected, 0).abs().max())
            magnitude = float(expected.nan_to_num(0, 0, 0).abs().max())
            limit = max(magnitude * tolerance, _ABSOLUTE_TOLERANCE)
            if not difference <= limit:  # also true for NaN
                raise DaflError(
                    t"--teacher: after conversion, the tensor {name} of {file_name} differs from "
                    t"ONNX Runtime's by {difference:.3g}; the tolerance is {limit:.3g}. Check "
                    t"--mean, --std and --pixel-range, and that the weights are finite. "
                    t"Otherwise export it again in float32, with a batch size of 1."
                )


def _create_inputs(teacher: OnnxTeacher, metadata: ModelMetadata) -> np.ndarray:
    """Float32 [N, C, H, W], with values that the graph's element type represents exactly."""
    graph_input = teacher.graph_input
    pixels = _create_pixels(max(_IMAGE_COUNT, graph_input.batch_size), graph_input.image_shape)
    mean, std = (np.reshape(values, (-1, 1, 1)) for values in (metadata.mean, metadata.std))
    inputs: np.ndarray = (pixels * metadata.pixel_range - mean) / std
    dtype = helper.tensor_dtype_to_np_dtype(graph_input.element_type)
    if dtype.kind in "iu":
        inputs = inputs.round().clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return inputs.astype(dtype).astype(np.float32)


def _create_pixels(image_count: int, image_shape: ImageShape) -> np.ndarray:
    """From 0 to 1, with edges at every scale: pooling would average white noise to a constant."""
    generator = torch.Generator().manual_seed(0)
    channel_count, *size = image_shape
    noise = torch.randn(image_count, *image_shape, generator=generator)
    for grid_size in _NOISE_GRID_SIZES:
        grid = torch.randn(image_count, channel_count, grid_size, grid_size, generator=generator)
        noise += functional.interpolate(grid, size)
    return (noise / 2).sigmoid().numpy()


def _list_compared_tensors(teacher: OnnxTeacher) -> list[str]:
    """The outputs, and each tensor between them and the last layers.

    An activation such as Softmax saturates, and then hides any error in the logits.
    """
    graph = teacher.static_graph
    head_names = _find_head_tensors(graph)
    # A tensor inside an If cannot be an output. With a fixed batch size, ONNX Runtime's tensor has
    # the module's layout only if its first axis is the batch.
    inner_names = [
        name
        for node in teacher.model.graph.node
        for name in node.output
        if name in head_names
        and (teacher.graph_input.batch_size == 1 or graph.shapes[name][:1] == (1,))
    ]
    return list(dict.fromkeys([*inner_names, *graph.output_names]))


def _find_head_tensors(graph: StaticGraph) -> set[str]:
    names = set(graph.output_names)
    for node in reversed(graph.nodes):
        if node.op_type not in _SCORE_LAYER_OPERATORS and names.intersection(node.output):
            names.update(name for name in node.input if name in graph.shapes)
    return names


def _run_onnx_runtime(
    teacher: OnnxTeacher, inputs: np.ndarray, names: list[str]
) -> list[torch.Tensor]:
    """Each of the tensors `names`, flat and in float32."""
    model = onnx.ModelProto()
    model.CopyFrom(teacher.model)
    output_names = {value.name for value in model.graph.output}
    model.graph.output.extend(
        onnx.ValueInfoProto(name=name) for name in names if name not in output_names
    )
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # fatal only; an error is also raised
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(teacher.path.parent)
    )
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    graph_input = teacher.graph_input
    batch_outputs = [
        session.run(names, graph_input.create_feed(batch))
        for batch in np.split(inputs, len(inputs) // graph_input.batch_size)
    ]
    return [
        torch.from_numpy(np.concatenate(arrays, axis=None).astype(np.float32))
        for arrays in zip(*batch_outputs, strict=True)
    ]
