"""Converts the operators that have weights into torch's own layers, which can be pruned."""

import math

import numpy as np
import torch
from torch import nn

from dafl_core.onnx_graphs.importer.node_context import NodeContext, NodeConverter, Operation
from dafl_core.onnx_graphs.importer.spatial_operators import resolve_padding

# A layer is created on this device so that its random initialization neither runs nor advances
# the global generator.
_META = torch.device("meta")


def _assign_tensors(layer: nn.Module, **arrays: np.ndarray | None) -> nn.Module:
    state_dict = {
        name: torch.from_numpy(np.array(array, order="C"))
        for name, array in arrays.items()
        if array is not None
    }
    layer.load_state_dict(state_dict, assign=True)
    return layer


def _convert_convolution(node: NodeContext) -> nn.Module:
    node.check_image_layout()
    weight, bias = node.get_constant(1), node.get_optional_constant(2)
    output_count, _, height, width = weight.shape
    node.ignore_attributes("kernel_shape")  # it repeats the weight's shape
    padding, padding_layer = resolve_padding(node, (height, width))
    layer = nn.Conv2d(
        node.input_shape[1],
        output_count,
        (height, width),
        stride=tuple(node.get_attribute("strides", (1, 1))),
        padding=padding,
        dilation=tuple(node.get_attribute("dilations", (1, 1))),
        groups=node.get_attribute("group", 1),
        bias=bias is not None,
        device=_META,
    )
    _assign_tensors(layer, weight=weight, bias=bias)
    return nn.Sequential(padding_layer, layer) if padding_layer else layer


def _create_linear(weight: np.ndarray, bias: np.ndarray | None) -> nn.Module:
    output_count, input_count = weight.shape
    if bias is not None:
        bias = np.broadcast_to(bias.reshape(-1), output_count)
    layer = nn.Linear(input_count, output_count, bias=bias is not None, device=_META)
    return _assign_tensors(layer, weight=weight, bias=bias)


def _convert_gemm(node: NodeContext) -> nn.Module:
    weight, bias = node.get_constant(1), node.get_optional_constant(2)
    node.check_attribute("transA", 0)
    bias_scale = node.get_attribute("beta", 1)
    return _create_linear(
        (weight if node.get_attribute("transB") else weight.T) * node.get_attribute("alpha", 1),
        None if bias is None else bias * bias_scale,
    )


def _convert_matmul(node: NodeContext) -> nn.Module:
    if node.is_constant(1) and len(node.get_input_shape(1)) == 2:
        node.use_axes([-1])
        # `fuse_biases` appends the third input.
        return _create_linear(node.get_constant(1).T, node.get_optional_constant(2))
    node.check_support(min(len(node.input_shape), len(node.get_input_shape(1))) > 1, "rank=1")
    node.use_broadcast_inputs()
    node.has_extra_batch_axis |= len(node.output_shape) == 2
    return Operation(torch.matmul)


def _convert_batch_norm(node: NodeContext) -> nn.Module:
    node.check_image_layout((2, 3, 4))
    node.ignore_attributes("momentum")  # it applies only in training
    weight, bias, mean, variance = (node.get_constant(index) for index in range(1, 5))
    if weight.shape == node.input_shape[1:2]:
        node.ignore_attributes("spatial")  # statistics for each channel are spatial ones
    layer_type = nn.BatchNorm2d if len(node.input_shape) == 4 else nn.BatchNorm1d
    return _assign_tensors(
        layer_type(len(weight), node.get_attribute("epsilon", 1e-5), device=_META),
        weight=weight,
        bias=bias,
        running_mean=mean,
        running_var=variance,
        num_batches_tracked=np.array(0),
    )


def _convert_layer_norm(node: NodeContext) -> nn.Module:
    node.ignore_attributes("stash_type")  # the precision of the statistics
    axis = node.get_attribute("axis", -1)
    node.use_axes([axis])
    shape, bias = node.input_shape[axis:], node.get_optional_constant(2)
    epsilon = node.get_attribute("epsilon", 1e-5)
    return _assign_tensors(
        nn.LayerNorm(list(shape), epsilon, bias=bias is not None, device=_META),
        weight=np.broadcast_to(node.get_constant(1), shape),
        bias=None if bias is None else np.broadcast_to(bias, shape),
    )


def _convert_group_norm(node: NodeContext) -> nn.Module:
    """InstanceNormalization is the case of one channel in each group."""
    node.check_image_layout((3, 4))
    node.ignore_attributes("stash_type")
    channel_count = node.input_shape[1]
    group_count = node.get_attribute("num_groups", channel_count)
    # Before opset 21, GroupNormalization has one scale and one bias for each group.
    repeat_count = channel_count // math.prod(node.get_input_shape(1))
    return _assign_tensors(
        nn.GroupNorm(group_count, channel_count, node.get_attribute("epsilon", 1e-5), device=_META),
        weight=node.get_constant(1).repeat(repeat_count),
        bias=node.get_constant(2).repeat(repeat_count),
    )


def _convert_prelu(node: NodeContext) -> nn.Module:
    slope, rank = node.get_constant(1), len(node.input_shape)
    channel_slope_shapes = [(size, *[1] * (rank - 2)) for size in node.input_shape[1:2]]
    is_per_channel = slope.shape[1 - rank :] in channel_slope_shapes
    if slope.size == 1 or (is_per_channel and not node.has_extra_batch_axis):
        return _assign_tensors(nn.PReLU(slope.size, device=_META), weight=slope.reshape(-1))
    node.use_broadcast_inputs()
    return Operation(lambda inputs, slopes: torch.where(inputs < 0, inputs * slopes, inputs))


WEIGHTED_CONVERTERS: dict[str, NodeConverter] = {
    "BatchNormalization": _convert_batch_norm,
    "Conv": _convert_convolution,
    "Gemm": _convert_gemm,
    "GroupNormalization": _convert_group_norm,
    "InstanceNormalization": _convert_group_norm,
    "LayerNormalization": _convert_layer_norm,
    "MatMul": _convert_matmul,
    "PRelu": _convert_prelu,
}
