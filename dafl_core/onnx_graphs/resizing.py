"""Changes the resolution at which an exported graph computes. Its input keeps its shape."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from dafl_core.config.metadata import Resolution
from dafl_core.errors import DaflError
from dafl_core.onnx_graphs.layers import keep_outputs, remove_unused_nodes
from dafl_core.onnx_graphs.session import ONNX_INPUT_NAME, ONNX_OUTPUT_NAME, create_onnx_predictor

_RESIZED_NAME, _SCALES_NAME = "resized_pixels", "resize_scales"
_STEPS_PER_SIDE, _MIN_SIDE_RATIO = 14, 0.4


def list_resolutions(resolution: Resolution) -> list[Resolution]:
    """Descending from `resolution`, in steps of a power of two: 16 pixels for a side of 224."""
    side = max(resolution)
    step = 2 ** max(0, round(np.log2(side / _STEPS_PER_SIDE)))
    sides = range((side - 1) // step * step, int(_MIN_SIDE_RATIO * side), -step)
    return [resolution, *(scale_resolution(resolution, other) for other in sides)]


def scale_resolution(resolution: Resolution, longer_side: int) -> Resolution:
    height, width = (max(1, round(side * longer_side / max(resolution))) for side in resolution)
    return height, width


def resize_graph(graph: bytes, resolution: Resolution) -> bytes:
    """Replaces any resize that `graph` starts with. Raises DaflError if its shapes are fixed."""
    model = onnx.load_from_string(graph)
    keep_outputs(model.graph, [ONNX_OUTPUT_NAME])
    model.graph.ClearField("value_info")
    resized_graph: bytes = set_resolution(model, resolution).SerializeToString()
    if not _accepts_shape(resized_graph, _get_input_shape(model)):
        raise DaflError(
            t"--resolution: the network does not run at {resolution[0]}×{resolution[1]} pixels, "
            t"because its layers require particular sizes."
        )
    return resized_graph


def set_resolution(model: onnx.ModelProto, resolution: Resolution) -> onnx.ModelProto:
    """With four `scales`, which every runtime accepts, and which suit an input of any size."""
    nodes, (_, *input_size) = model.graph.node, _get_input_shape(model)
    for node in [n for n in nodes if n.op_type == "Resize" and n.input[0] == ONNX_INPUT_NAME]:
        nodes.remove(node)
        replace_input(model.graph, node.output[0], ONNX_INPUT_NAME)
    model = remove_unused_nodes(model)
    if list(resolution) != input_size:
        replace_input(model.graph, ONNX_INPUT_NAME, _RESIZED_NAME)
        # The output's size is floor(size × scale), so no scale may be rounded down.
        ratios = np.nextafter(np.divide(resolution, input_size, dtype=np.float32), np.inf)
        scales = numpy_helper.from_array(np.array([1, 1, *ratios], np.float32), _SCALES_NAME)
        model.graph.initializer.append(scales)
        inputs = [ONNX_INPUT_NAME, "", _SCALES_NAME]
        resize = helper.make_node("Resize", inputs, [_RESIZED_NAME], "resize", mode="linear")
        model.graph.node.insert(0, resize)
    return model


def accepts_any_size(graph: bytes) -> bool:
    """Whether `graph` would run on an image of another size and aspect ratio."""
    model = onnx.load_from_string(graph)
    channel_count, height, width = _get_input_shape(model)
    for axis in model.graph.input[0].type.tensor_type.shape.dim[2:]:
        axis.Clear()
    model.graph.ClearField("value_info")
    return _accepts_shape(model.SerializeToString(), [channel_count, 3 * height // 2, 2 * width])


def _get_input_shape(model: onnx.ModelProto) -> list[int]:
    return [axis.dim_value for axis in model.graph.input[0].type.tensor_type.shape.dim][1:]


def replace_input(graph: onnx.GraphProto, name: str, new_name: str) -> None:
    for node in graph.node:
        node.input[:] = [new_name if item == name else item for item in node.input]


def _accepts_shape(graph: bytes, shape: list[int]) -> bool:
    try:
        return len(create_onnx_predictor(graph)(np.zeros((1, *shape), np.uint8))) == 1
    except Exception:  # noqa: BLE001 - the runtime's exception classes have no common base class
        return False
