"""For each --runtime, the int8 form and the operators that it accepts."""

from dataclasses import dataclass

import onnx
from onnx import helper


@dataclass(frozen=True, kw_only=True)
class Int8Form:
    # If given, these become QLinearConv and its like. Otherwise QuantizeLinear and
    # DequantizeLinear surround each float operator.
    operators: tuple[str, ...] | None = None
    is_symmetric: bool = False  # int8 activations whose zero points are 0, and float32 biases
    has_dynamic_ranges: bool = True  # DynamicQuantizeLinear and MatMulInteger, for transformers
    pads_channels: bool = True  # a fourth input channel selects a faster x86 kernel


INT8_FORMS = {
    "onnxruntime": Int8Form(),
    "openvino": Int8Form(has_dynamic_ranges=False),  # with them it is slower than in float32
    # OpenCV 5.1 loads QLinearSigmoid, and computes it wrongly.
    "opencv": Int8Form(
        operators=("Conv", "MatMul", "Add", "Relu", "Clip", "MaxPool"),
        has_dynamic_ranges=False,
        pads_channels=False,
    ),
    "tensorrt": Int8Form(is_symmetric=True, has_dynamic_ranges=False, pads_channels=False),
}
# OpenCV 5.1 fuses x·HardSigmoid(y) into HardSwish although y is not x, and crashes when it fuses
# the Erf of a GELU. An Identity after either prevents the fusion.
_UNFUSED_OPERATORS = {"opencv": ("HardSigmoid", "Erf")}


def adapt_operators(graph: bytes, runtime: str) -> bytes:
    """An equivalent graph, without the patterns that `runtime` computes wrongly."""
    if runtime not in _UNFUSED_OPERATORS:
        return graph
    model = onnx.load_from_string(graph)
    for index, node in reversed(list(enumerate(model.graph.node))):
        if node.op_type in _UNFUSED_OPERATORS[runtime]:
            output_name, node.output[0] = node.output[0], f"{node.output[0]}.unfused"
            identity = helper.make_node("Identity", node.output, [output_name])
            model.graph.node.insert(index + 1, identity)
    return bytes(model.SerializeToString())
