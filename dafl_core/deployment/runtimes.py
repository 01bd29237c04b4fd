"""For each --runtime, the int8 form that it accepts."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Int8Form:
    uses_operators: bool = False  # QLinearConv and its like, not QuantizeLinear around float nodes
    is_symmetric: bool = False  # int8 activations whose zero points are 0, and float32 biases
    has_dynamic_ranges: bool = True  # DynamicQuantizeLinear and MatMulInteger, for transformers
    pads_channels: bool = True  # a fourth input channel selects a faster x86 kernel


INT8_FORMS = {
    "onnxruntime": Int8Form(),
    "openvino": Int8Form(),
    "opencv": Int8Form(uses_operators=True, has_dynamic_ranges=False, pads_channels=False),
    "tensorrt": Int8Form(is_symmetric=True, has_dynamic_ranges=False, pads_channels=False),
}
