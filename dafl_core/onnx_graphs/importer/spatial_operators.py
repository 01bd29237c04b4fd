"""Converts padding, pooling and local response normalization of [N, C, H, W] tensors."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from dafl_core.onnx_graphs.importer.node_context import NodeContext, NodeConverter, Operation

type Padding = tuple[int, int, int, int]  # left, right, top, bottom


class _SamePadding(nn.Module):
    """`auto_pad`'s SAME modes, whose padding depends on the input's size if a stride exceeds 1."""

    def __init__(self, node: NodeContext, kernel_size: Sequence[int], value: float) -> None:
        super().__init__()
        self.is_upper = node.get_attribute("auto_pad") == "SAME_UPPER"
        self.strides = node.get_attribute("strides", (1, 1))
        dilations = node.get_attribute("dilations", (1, 1))
        self.extents = [(kernel_size[axis] - 1) * dilations[axis] + 1 for axis in range(2)]
        self.value = value

    def compute_padding(self, shape: Sequence[int]) -> Padding:
        pads = []
        for axis in (-1, -2):
            remainder = (shape[axis] - 1) % self.strides[axis] + 1
            total = torch.sym_max(self.extents[axis] - remainder, 0)
            before = total // 2 if self.is_upper else total - total // 2
            pads += [before, total - before]
        left, right, top, bottom = pads
        return left, right, top, bottom

    def forward(self, images: Tensor) -> Tensor:
        return functional.pad(images, self.compute_padding(images.shape), value=self.value)


def resolve_padding(
    node: NodeContext,
    kernel_size: Sequence[int],
    value: float = 0.0,
    max_native_padding: tuple[float, float] = (math.inf, math.inf),
) -> tuple[tuple[int, int], nn.Module | None]:
    """The `padding` of torch's layer, which pads both sides equally, or a layer before it."""
    top, left, bottom, right = node.get_attribute("pads", (0, 0, 0, 0))
    if node.get_attribute("auto_pad", "NOTSET").startswith("SAME"):
        layer = _SamePadding(node, kernel_size, value)
        if node.has_dynamic_size and max(layer.strides) > 1 and max(kernel_size) > 1:
            return (0, 0), layer
        left, right, top, bottom = layer.compute_padding(node.input_shape)
    max_top, max_left = max_native_padding
    if top == bottom <= max_top and left == right <= max_left:
        return (top, left), None
    return (0, 0), nn.ConstantPad2d((left, right, top, bottom), value)


def _convert_pooling(node: NodeContext) -> nn.Module:
    node.check_image_layout()
    kernel_size = height, width = tuple(node.get_attribute("kernel_shape"))
    stride = tuple(node.get_attribute("strides", (1, 1)))
    ceil_mode = bool(node.get_attribute("ceil_mode"))
    value = -math.inf if node.operator == "MaxPool" else 0.0
    # torch's pooling pads by at most half the kernel size.
    padding, padding_layer = resolve_padding(node, kernel_size, value, (height // 2, width // 2))
    layer: nn.Module
    if node.operator == "MaxPool":
        node.ignore_attributes("storage_order")  # of the indices output
        dilation = tuple(node.get_attribute("dilations", (1, 1)))
        layer = nn.MaxPool2d(kernel_size, stride, padding, dilation, ceil_mode=ceil_mode)
        return nn.Sequential(padding_layer, layer) if padding_layer else layer
    node.check_attribute("dilations", [1, 1])
    counts_padding = bool(node.get_attribute("count_include_pad"))
    layer = nn.AvgPool2d(kernel_size, stride, padding, ceil_mode, counts_padding)
    if not padding_layer:
        return layer
    layer = nn.Sequential(padding_layer, layer)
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
}
