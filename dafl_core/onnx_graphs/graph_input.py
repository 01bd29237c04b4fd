"""Finds the shape and the layout of the image that an ONNX graph takes."""

import math
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper

from dafl_core.config.metadata import ImageShape
from dafl_core.config.options import format_value
from dafl_core.errors import DaflError, format_truncated_list

NCHW_TO_NHWC = (0, 2, 3, 1)
_MAX_CHANNEL_COUNT = 4


@dataclass(frozen=True, kw_only=True)
class GraphInput:
    name: str
    element_type: int  # an onnx.TensorProto.DataType
    batch_size: int  # 1 if the batch axis is dynamic
    shape: tuple[int, ...]  # for one image, as the graph takes it
    image_shape: ImageShape
    is_channels_last: bool
    has_dynamic_batch: bool = False
    dynamic_sides: tuple[bool, bool] = (False, False)  # the height and the width

    def create_feed(self, images: np.ndarray) -> dict[str, np.ndarray]:
        """The inputs of `InferenceSession.run`: [N, C, H, W] in the graph's layout and type."""
        dtype = helper.tensor_dtype_to_np_dtype(self.element_type)
        images = images.round() if dtype.kind in "iu" else images
        images = images.transpose(NCHW_TO_NHWC) if self.is_channels_last else images
        return {self.name: np.ascontiguousarray(images.reshape(-1, *self.shape[1:]), dtype)}


def resolve_graph_input(graph: onnx.GraphProto, input_shape: ImageShape | None) -> GraphInput:
    """`input_shape` supplies the sizes that the graph leaves dynamic, and must match the rest."""
    # Before IR version 4, every initializer is also listed as an input.
    initializer_names = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in initializer_names]
    if len(inputs) != 1:
        raise DaflError(
            t"--teacher: expected an ONNX graph with one input, the image; got {len(inputs)}: "
            t"[{format_truncated_list(value.name for value in inputs)}]."
        )
    tensor_type = inputs[0].type.tensor_type
    # 0 stands for a dynamic size.
    sizes = [max(axis.dim_value, 0) for axis in tensor_type.shape.dim] or [0, 0, 0, 0]
    graph_shape = f"[{', '.join(str(size or '?') for size in sizes)}]"
    if len(sizes) not in (2, 3, 4):
        raise DaflError(
            t"--teacher: expected an ONNX input of shape [N, C, H, W] or [N, H, W, C]; "
            t"got {graph_shape}."
        )
    is_channels_last = (
        len(sizes) == 4
        and not 0 < sizes[1] <= _MAX_CHANNEL_COUNT
        and 0 < sizes[3] <= _MAX_CHANNEL_COUNT
    )
    match sizes[1:]:
        case [height, width, channel_count] if is_channels_last:
            declared_shape = (channel_count, height, width)
        case [channel_count, height, width]:
            declared_shape = (channel_count, height, width)
        case [height, width]:
            declared_shape = (1, height, width)
        case _:
            declared_shape = (0, 0, 0)
    image_shape = channel_count, height, width = input_shape or declared_shape
    if 0 in image_shape:
        raise DaflError(
            t"--input-shape: required, because the ONNX input of shape {graph_shape} does not "
            t"determine C,H,W. For example, --input-shape 3,224,224."
        )
    shape = {
        2: (1, math.prod(image_shape)),
        3: (1, channel_count * height, width),
        4: (1, height, width, channel_count) if is_channels_last else (1, *image_shape),
    }[len(sizes)]
    if any(size not in (0, actual) for size, actual in zip(sizes[1:], shape[1:], strict=True)):
        raise DaflError(
            t"--input-shape: expected C,H,W that matches the ONNX input of shape {graph_shape}; "
            t"got {format_value(image_shape)}."
        )
    return GraphInput(
        name=inputs[0].name,
        element_type=tensor_type.elem_type,
        batch_size=sizes[0] or 1,
        shape=shape,
        image_shape=image_shape,
        is_channels_last=is_channels_last,
        has_dynamic_batch=not sizes[0],
        dynamic_sides=(
            len(sizes) > 2 and not declared_shape[1],
            len(sizes) > 2 and not declared_shape[2],
        ),
    )
