"""Converts pooling, resizing and local response normalization of [N, C, H, W] tensors."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from dafl_core.models.onnx_import.node_context import NodeContext, NodeConverter, Operation

type Padding = tuple[int, int, int, int]  # left, right, top, bottom

# From Resize's mode and coordinate transformation to interpolate's mode and align_corners.
_INTERPOLATIONS = {
    ("nearest", "asymmetric"): ("nearest", None),
    ("nearest", "half_pixel"): ("nearest-exact", None),
    ("linear", "half_pixel"): ("bilinear", False),
    ("linear", "pytorch_half_pixel"): ("bilinear", False),
    ("linear", "align_corners"): ("bilinear", True),
    ("cubic", "half_pixel"): ("bicubic", False),
    ("cubic", "pytorch_half_pixel"): ("bicubic", False),
    ("cubic", "align_corners"): ("bicubic", True),
}


def resolve_padding(node: NodeContext, kernel_size: Sequence[int]) -> Padding:
    auto_pad = node.get_attribute("auto_pad", "NOTSET")
    if not auto_pad.startswith("SAME"):
        top, left, bottom, right = node.get_attribute("pads", (0, 0, 0, 0))
        return left, right, top, bottom
    strides, dilations = (node.get_attribute(name, (1, 1)) for name in ("strides", "dilations"))
    pads = []
    for axis in (-1, -2):
        extent = (node.output_shape[axis] - 1) * strides[axis]
        extent += (kernel_size[axis] - 1) * dilations[axis] + 1
        total = max(extent - node.input_shape[axis], 0)
        before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        pads += [before, total - before]
    left, right, top, bottom = pads
    return left, right, top, bottom


def _convert_pooling(node: NodeContext) -> nn.Module:
    node.check_image_layout()
    kernel_size = tuple(node.get_attribute("kernel_shape"))
    stride = tuple(node.get_attribute("strides", (1, 1)))
    ceil_mode = bool(node.get_attribute("ceil_mode"))
    padding = left, right, top, bottom = resolve_padding(node, kernel_size)
    # torch's pooling pads both sides equally, by at most half the kernel size.
    is_native = left == right <= kernel_size[1] // 2 and top == bottom <= kernel_size[0] // 2
    native_padding = (top, left) if is_native else 0
    layer: nn.Module
    if node.operator == "MaxPool":
        dilation = tuple(node.get_attribute("dilations", (1, 1)))
        layer = nn.MaxPool2d(kernel_size, stride, native_padding, dilation, ceil_mode=ceil_mode)
        return layer if is_native else nn.Sequential(nn.ConstantPad2d(padding, -math.inf), layer)
    node.check_attribute("dilations", [1, 1])
    counts_padding = bool(node.get_attribute("count_include_pad"))
    layer = nn.AvgPool2d(kernel_size, stride, native_padding, ceil_mode, counts_padding)
    if is_native:
        return layer
    layer = nn.Sequential(nn.ZeroPad2d(padding), layer)
    return layer if counts_padding else Operation(partial(_average_without_padding, layer))


def _average_without_padding(padded_pooling: nn.Module, images: Tensor) -> Tensor:
    averages: Tensor = padded_pooling(images) / padded_pooling(
        images.new_ones(1, *images.shape[2:])
    )
    return averages


def _convert_global_pooling(node: NodeContext) -> nn.Module:
    axes = node.use_axes(range(2, len(node.input_shape)))
    function = torch.mean if node.operator == "GlobalAveragePool" else torch.amax
    return Operation(partial(function, dim=axes, keepdim=True))


def _convert_resize(node: NodeContext) -> nn.Module:
    node.check_image_layout()
    node.check_support(node.input_shape[1] == node.output_shape[1], "axis=1")
    mode = node.get_attribute("mode", "nearest")
    default_transformation = "half_pixel" if node.opset > 10 else "asymmetric"
    transformation = node.get_attribute("coordinate_transformation_mode", default_transformation)
    node.check_support((mode, transformation) in _INTERPOLATIONS, f"mode={mode}/{transformation}")
    torch_mode, align_corners = _INTERPOLATIONS[mode, transformation]
    return Operation(
        partial(
            functional.interpolate,
            size=node.output_shape[2:],
            mode=torch_mode,
            align_corners=align_corners,
            antialias=bool(node.get_attribute("antialias")),
        )
    )


def _convert_local_response_norm(node: NodeContext) -> nn.Module:
    node.check_image_layout()
    return nn.LocalResponseNorm(
        node.get_attribute("size"),
        node.get_attribute("alpha", 1e-4),
        node.get_attribute("beta", 0.75),
        node.get_attribute("bias", 1.0),
    )


SPATIAL_CONVERTERS: dict[str, NodeConverter] = {
    "AveragePool": _convert_pooling,
    "GlobalAveragePool": _convert_global_pooling,
    "GlobalMaxPool": _convert_global_pooling,
    "LRN": _convert_local_response_norm,
    "MaxPool": _convert_pooling,
    "Resize": _convert_resize,
}
