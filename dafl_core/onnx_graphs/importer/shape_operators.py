"""Converts the operators that rearrange, select or pad elements."""

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from dafl_core.onnx_graphs.importer.node_context import (
    NodeContext,
    NodeConverter,
    Operation,
    has_unit_leading_axis,
)

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}


def _convert_reshape(node: NodeContext) -> nn.Module:
    """Reads the unchanged axes' sizes from the input, because pruning or the image changes them."""
    node.ignore_attributes("axis", "axes")  # of Flatten, Squeeze and Unsqueeze
    source, target = node.input_shape, node.output_shape
    if source == target:
        return nn.Identity()
    node.has_extra_batch_axis = not all(map(has_unit_leading_axis, (source, target)))
    sizes = list(target if node.has_extra_batch_axis else target[1:])
    old_axes = [axis for axis in range(-len(source), 0) if source[axis] > 1]
    new_axes = [axis for axis, size in enumerate(sizes) if size > 1]
    source_axes = {}
    for end in (0, -1):
        while len(new_axes) > 1 and sizes[new_axes[end]] == source[old_axes[end]]:
            source_axes[new_axes.pop(end)] = old_axes.pop(end)
    if len(new_axes) == 1:
        sizes[new_axes[0]] = -1
    return Operation(partial(_reshape_like_input, sizes=sizes, source_axes=source_axes))


def _reshape_like_input(inputs: Tensor, sizes: list[int], source_axes: dict[int, int]) -> Tensor:
    """`source_axes` maps an index of `sizes` to the axis of `inputs` whose size replaces it."""
    sizes = [
        inputs.shape[source_axes[axis]] if axis in source_axes else size
        for axis, size in enumerate(sizes)
    ]
    return inputs.reshape(inputs.shape[0], *sizes)


def _convert_block_rearrangement(node: NodeContext) -> nn.Module:
    """In DCR mode, a channel's index is (row, column, channel); in CRD, (channel, row, column)."""
    node.check_image_layout()
    size, mode = node.get_attribute("blocksize"), node.check_attribute("mode", "DCR", "CRD")

    def move_to_depth(inputs: Tensor) -> Tensor:
        blocks: Tensor = inputs.unflatten(3, (-1, size)).unflatten(2, (-1, size))
        order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
        return blocks.permute(order).flatten(1, 3)

    def move_to_space(inputs: Tensor) -> Tensor:
        if mode == "DCR":
            inputs = inputs.unflatten(1, (size * size, -1)).transpose(1, 2).flatten(1, 2)
        return functional.pixel_shuffle(inputs, size)

    return Operation(move_to_depth if node.operator == "SpaceToDepth" else move_to_space)


def _convert_tile(node: NodeContext) -> nn.Module:
    return Operation(partial(torch.tile, dims=node.get_constant(1).tolist()))


def _convert_transpose(node: NodeContext) -> nn.Module:
    order = node.get_attribute("perm", range(len(node.input_shape))[::-1])
    if order[0] != 0 or node.has_extra_batch_axis:
        order = [0, *node.use_axes(order)]
    return Operation(partial(torch.permute, dims=tuple(order)))


def _convert_concat(node: NodeContext) -> nn.Module:
    node.use_all_inputs()
    (axis,) = node.use_axes([node.get_attribute("axis")])
    are_constant = [node.is_constant(index) for index in range(len(node.input_names))]
    image_rank = len(node.output_shape) - 1 + node.has_extra_batch_axis

    def concatenate(*inputs: Tensor) -> Tensor:
        batch_size = inputs[are_constant.index(False)].shape[0]
        # A constant, such as a class token, has no batch axis of its own.
        tensors = [
            tensor.expand(batch_size, *tensor.shape[-image_rank:]) if is_constant else tensor
            for tensor, is_constant in zip(inputs, are_constant, strict=True)
        ]
        return torch.cat(tensors, dim=axis)

    return Operation(concatenate)


def _convert_split(node: NodeContext) -> nn.Module:
    onnx_axis = node.get_attribute("axis", 0)
    (axis,) = node.use_axes([onnx_axis])
    node.ignore_attributes("split", "num_outputs")
    sizes = [shape[onnx_axis] for shape in node.output_shapes]
    return Operation(lambda inputs: inputs.split(sizes, axis))


def _convert_slice(node: NodeContext) -> nn.Module:
    starts, ends = node.get_argument("starts", 1), node.get_argument("ends", 2)
    onnx_axes = node.get_argument("axes", 3, range(len(starts)))
    steps = node.get_argument("steps", 4, [1] * len(starts))
    axes = node.use_axes(onnx_axes)
    slices, flipped_axes = [slice(None)] * (max(axes) + 1), []
    for axis, onnx_axis, *bounds in zip(axes, onnx_axes, starts, ends, steps, strict=True):
        size = node.input_shape[onnx_axis]
        indices = range(size)[slice(*bounds)]
        if indices.step < 0:
            flipped_axes.append(axis)
            indices = indices[::-1]
            bounds = [indices.start, indices.stop, indices.step]
        if len(indices) < size:
            slices[axis] = slice(*bounds)
    index = tuple(slices)
    return Operation(
        lambda inputs: inputs[index].flip(flipped_axes) if flipped_axes else inputs[index]
    )


def _convert_gather(node: NodeContext) -> nn.Module:
    indices, onnx_axis = node.get_constant(1), node.get_attribute("axis", 0)
    size = node.input_shape[onnx_axis]
    # torch's exporter writes as_strided as a Gather of every element in order.
    if np.array_equal(indices.reshape(-1), np.arange(size)):
        return _convert_reshape(node)
    (axis,) = node.use_axes([onnx_axis])
    if indices.ndim == 0:
        return Operation(partial(torch.select, dim=axis, index=int(indices)))
    node.use_all_inputs()
    return Operation(lambda inputs, index: inputs[(*[slice(None)] * axis, index)])


def _convert_expand(node: NodeContext) -> nn.Module:
    source, target = node.input_shape, node.output_shape
    node.broadcast_rank = len(target)
    node.has_extra_batch_axis |= len(source) < len(target)
    padded_source = (1,) * (len(target) - len(source)) + source
    sizes = [-1 if old == new else new for old, new in zip(padded_source, target, strict=True)]
    sizes = [-1] * node.has_extra_batch_axis + sizes
    return Operation(lambda inputs: inputs.expand(sizes))


def _convert_pad(node: NodeContext) -> nn.Module:
    rank, pads = len(node.input_shape), node.get_argument("pads", 1)
    axes = node.get_argument("axes", 3, range(rank))
    pads_by_axis = {
        axis % rank: (before, after)
        for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True)
        if before or after
    }
    mode = _PAD_MODES[node.check_attribute("mode", *_PAD_MODES)]
    constant = np.ravel(node.get_argument("value", 2, 0)).item()
    if not pads_by_axis:
        return nn.Identity()
    node.use_axes(pads_by_axis)
    # torch lists the last axis first. Except with a constant, it pads both spatial axes or neither.
    first_axis = min(pads_by_axis) if mode == "constant" else min(*pads_by_axis, 2)
    padding = [
        size for axis in range(first_axis, rank)[::-1] for size in pads_by_axis.get(axis, (0, 0))
    ]
    value = constant if mode == "constant" else None
    return Operation(partial(functional.pad, pad=padding, mode=mode, value=value))


SHAPE_CONVERTERS: dict[str, NodeConverter] = {
    **dict.fromkeys(("Flatten", "Reshape", "Squeeze", "Unsqueeze"), _convert_reshape),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), _convert_block_rearrangement),
    "Concat": _convert_concat,
    "Expand": _convert_expand,
    "Gather": _convert_gather,
    "Pad": _convert_pad,
    "Slice": _convert_slice,
    "Split": _convert_split,
    "Tile": _convert_tile,
    "Transpose": _convert_transpose,
}
