"""int8 quantization with ONNX Runtime's quantizer."""

import logging
import tempfile
from collections import Counter
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization.onnx_model import ONNXModel

from dafl_core.errors import DaflError, summarize_exception
from dafl_core.logging_control import suppress_logging
from dafl_core.onnx_graphs.layers import WEIGHTED_OPERATORS, get_layer_widths, remove_unused_nodes
from dafl_core.onnx_graphs.runtimes import INT8_FORMS, Int8Form
from dafl_core.onnx_graphs.session import ONNX_INPUT_NAME, create_session

# 7-bit weights: without VNNI, an x86 processor saturates on sums of 8-bit products.
_WEIGHT_OPTIONS = {"per_channel": True, "reduce_range": True}
_MAX_WEIGHT_LEVEL = 64
# Above this ratio of peak to typical input, 8 bits would round most inputs to zero.
_MAX_PEAK_RATIO = 100
_MAX_BIAS_RATIO = 1e4  # to a channel's largest weight
# The fastest int8 convolution needs this multiple of input channels. With a larger kernel, the
# extra products cost more than it saves.
_CHANNEL_MULTIPLE, _MAX_PADDED_KERNEL_SIDE = 4, 3


class _CalibrationReader:
    def __init__(self, images: np.ndarray) -> None:
        self._inputs = ({ONNX_INPUT_NAME: image[None] / np.float32(255)} for image in images)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._inputs, None)


def quantize_graph(graph: bytes, images: np.ndarray, runtime: str = "onnxruntime") -> bytes:
    """`images` are uint8 [N, C, H, W], and calibrate the activations' ranges and the biases."""
    model, form = onnx.load_from_string(graph), INT8_FORMS[runtime]
    layer_names = get_layer_widths(model.graph)
    # Linear layers on tokens are exported as MatMul, and those on one vector as Gemm.
    nodes = [n for n in model.graph.node if n.op_type == "MatMul" and n.name in layer_names]
    if len(nodes) > 1:
        return _quantize_transformer(model, nodes, images, form)
    _correct_biases(model, images)
    if form.operators:
        _limit_bias_ratios(model.graph)
        ONNXModel(model).replace_gemm_with_matmul()  # OpenCV 5.1 computes QGemm wrongly
        model.graph.ClearField("value_info")
    if form.pads_channels:
        _pad_input_channels(model.graph)
    return quantize_statically(remove_unused_nodes(model), images, form)


def quantize_statically(
    model: onnx.ModelProto, images: np.ndarray, form: Int8Form = INT8_FORMS["onnxruntime"]
) -> bytes:
    """The static quantizer alone. Only what lies between two layers has int8 activations."""
    layer_names = get_layer_widths(model.graph)
    inner_names, last_names = _list_inner_nodes(model.graph, layer_names)
    # An int8 operator always rounds its output, so that form keeps the last layers in float32.
    names = inner_names | last_names
    if form.operators:
        names = inner_names - _list_unfoldable_activations(model.graph)
    quantized = _run_static_quantizer(model, images, form, names)
    _remove_output_quantizers(quantized.graph, last_names)
    return bytes(remove_unused_nodes(quantized).SerializeToString())


def _list_inner_nodes(
    graph: onnx.GraphProto, layer_names: Collection[str]
) -> tuple[set[str], set[str]]:
    """The nodes from the first layer to the inputs of the last layers, and the last layers."""
    first_index = next((i for i, node in enumerate(graph.node) if node.name in layer_names), 0)
    layer_inputs: set[str] = set()  # the tensors on which some layer depends
    inner_names, last_names = set(), set()
    for node in reversed(graph.node[first_index:]):
        if not layer_inputs.isdisjoint(node.output):
            inner_names.add(node.name)
        elif node.name in layer_names:
            last_names.add(node.name)
        else:
            continue
        layer_inputs.update(node.input)
    return inner_names, last_names


def _list_unfoldable_activations(graph: onnx.GraphProto) -> set[str]:
    """In the operator form, the quantizer drops each activation of an int8 tensor.

    That is right only if the tensor's range was chosen for that activation alone.
    """
    use_counts = Counter(name for node in graph.node for name in node.input)
    rescaled_names = {n.output[0] for n in graph.node if n.op_type in (*WEIGHTED_OPERATORS, "Add")}
    return {
        node.name
        for node in graph.node
        if node.op_type in ("Relu", "Clip")
        and (node.input[0] not in rescaled_names or use_counts[node.input[0]] > 1)
    }


def _remove_output_quantizers(graph: onnx.GraphProto, node_names: Collection[str]) -> None:
    """Rounding would tie the logits, and the calibrated range would clip them."""
    consumers = {node.input[0]: node for node in graph.node if node.input}
    for node in [node for node in graph.node if node.name in node_names]:
        quantizer = consumers.get(node.output[0])
        if quantizer and quantizer.op_type == "QuantizeLinear":
            dequantizer = consumers[quantizer.output[0]]
            node.output[0] = dequantizer.output[0]
            graph.node.remove(quantizer)
            graph.node.remove(dequantizer)


def _quantize_transformer(
    model: onnx.ModelProto, nodes: list[onnx.NodeProto], images: np.ndarray, form: Int8Form
) -> bytes:
    """Only the linear layers, as activation outliers saturate a transformer's static ranges."""

    def compute_peak_ratio(tokens: np.ndarray) -> np.ndarray:
        typical_magnitude = np.sqrt(np.median(np.square(tokens).mean(axis=-1)))
        return np.asarray(np.abs(tokens).max() / (typical_magnitude + 1e-30))

    ratios = _measure_inputs(model, nodes, images, compute_peak_ratio)
    names = {node.name for node in nodes if ratios[node.input[0]].max() <= _MAX_PEAK_RATIO}
    if form.has_dynamic_ranges:
        options = {"op_types_to_quantize": ["MatMul"]}
        model = _run_quantizer(quantization.quantize_dynamic, model, names, **options)
    else:
        model = _run_static_quantizer(model, images, form, names)
        _remove_output_quantizers(model.graph, names)
    return bytes(remove_unused_nodes(model).SerializeToString())


def _run_static_quantizer(
    model: onnx.ModelProto, images: np.ndarray, form: Int8Form, node_names: Collection[str]
) -> onnx.ModelProto:
    formats, types = quantization.QuantFormat, quantization.QuantType
    return _run_quantizer(
        quantization.quantize_static,
        model,
        node_names,
        op_types_to_quantize=form.operators,
        calibration_data_reader=_CalibrationReader(images),
        quant_format=formats.QOperator if form.operators else formats.QDQ,
        activation_type=types.QInt8 if form.is_symmetric else types.QUInt8,
        extra_options={
            "ActivationSymmetric": form.is_symmetric,
            "QuantizeBias": not form.is_symmetric,
        },
    )


def _run_quantizer(
    quantize: Callable[..., None],
    model: onnx.ModelProto,
    node_names: Collection[str],
    **options: Any,
) -> onnx.ModelProto:
    """Quantizes no node outside `node_names`."""
    excluded_names = [node.name for node in model.graph.node if node.name not in node_names]
    try:
        with suppress_logging(logging.WARNING), tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "int8.onnx")
            quantize(model, path, nodes_to_exclude=excluded_names, **_WEIGHT_OPTIONS, **options)
            return onnx.load_model(path)
    except OSError:
        raise
    except Exception as error:  # the runtime's exception classes have no common base class
        raise DaflError(
            t"ONNX Runtime cannot quantise this network ({summarize_exception(error)}). "
            t"Use --precision float32."
        ) from error


def _correct_biases(model: onnx.ModelProto, images: np.ndarray) -> None:
    """Cancels the shift of each convolution's mean output that rounding its weights will cause.

    This is the bias correction of Nagel et al. (2019), with means from `images`.
    """
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    nodes = [
        node
        for node in model.graph.node
        if node.op_type == "Conv" and len(node.input) == 3 and set(node.input[1:]) <= tensors.keys()
    ]
    if not nodes:
        return
    input_means = _measure_inputs(
        model, nodes, images, lambda x: x.reshape(x.shape[1], -1).mean(axis=1)
    )
    for node in nodes:
        weight, bias = (numpy_helper.to_array(tensors[name]) for name in node.input[1:])
        weight = weight.reshape(*weight.shape[:2], -1)
        scales = np.abs(weight).max(axis=(1, 2), keepdims=True) / _MAX_WEIGHT_LEVEL + 1e-30
        errors = ((weight / scales).round() * scales - weight).sum(axis=2)
        means = input_means[node.input[0]].mean(axis=0).reshape(-1, weight.shape[1], 1)  # by group
        shifts = errors.reshape(len(means), -1, weight.shape[1]) @ means
        # A new tensor, because the exporter merges equal biases.
        node.input[2] = f"{node.name}.corrected_bias"
        model.graph.initializer.append(
            numpy_helper.from_array(bias - shifts.ravel(), node.input[2])
        )


def _limit_bias_ratios(graph: onnx.GraphProto) -> None:
    """A channel whose weights have decayed to nearly 0 gets a scale at which its bias overflows.

    The quantizer widens that scale only in the QDQ form.
    """
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Conv" and len(tensors.keys() & node.input[1:]) == 2:
            weight, bias = (numpy_helper.to_array(tensors[name]).copy() for name in node.input[1:])
            rows, minimum = weight.reshape(len(weight), -1), np.abs(bias) / _MAX_BIAS_RATIO
            rows[:, 0] = np.where(np.abs(rows).max(axis=1) < minimum, minimum, rows[:, 0])
            tensors[node.input[1]].CopyFrom(numpy_helper.from_array(weight, node.input[1]))


def _measure_inputs(
    model: onnx.ModelProto,
    nodes: list[onnx.NodeProto],
    images: np.ndarray,
    reduce: Callable[[np.ndarray], np.ndarray],
) -> dict[str, np.ndarray]:
    """By tensor name, [image, ...]: `reduce` of each node's input."""
    names, outputs = list(dict.fromkeys(node.input[0] for node in nodes)), model.graph.output
    outputs.extend(map(helper.make_empty_tensor_value_info, names))
    session = create_session(model.SerializeToString())
    del outputs[-len(names) :]
    rows = [
        list(map(reduce, session.run(names, inputs)))
        for inputs in iter(_CalibrationReader(images).get_next, None)
    ]
    return dict(zip(names, map(np.stack, zip(*rows, strict=True)), strict=True))


def _pad_input_channels(graph: onnx.GraphProto) -> None:
    """Gives the first convolution a fourth input channel, of zeros."""
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    for index, node in enumerate(graph.node):
        if node.op_type != "Conv" or node.input[1] not in tensors:
            continue
        weight = numpy_helper.to_array(tensors[node.input[1]])
        is_grouped = any(item.name == "group" and item.i > 1 for item in node.attribute)
        is_small = weight.ndim == 4 and max(weight.shape[2:]) <= _MAX_PADDED_KERNEL_SIDE
        if weight.shape[1] == _CHANNEL_MULTIPLE - 1 and is_small and not is_grouped:
            padding = np.array([(0, 0), (0, 1), (0, 0), (0, 0)], np.int64)
            graph.initializer.append(
                numpy_helper.from_array(np.pad(weight, padding), "padded_weight")
            )
            graph.initializer.append(numpy_helper.from_array(padding.T.ravel(), "channel_padding"))
            pad = helper.make_node(
                "Pad", [node.input[0], "channel_padding"], ["padded"], "pad_channels"
            )
            node.input[:2] = ["padded", "padded_weight"]
            graph.node.insert(index, pad)
        return
