"""Changes the resolution at which an exported graph computes. Its input keeps its shape."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from dafl_core.config.metadata import Resolution
from dafl_core.deployment.layers import remove_unused_nodes
from dafl_core.errors import DaflError
from dafl_core.evaluation.onnx_inference import ONNX_INPUT_NAME, create_onnx_predictor

_RESIZED_NAME, _SIZE_NAME = "resized_pixels", "resolution"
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
    nodes = model.graph.node
    input_shape = [axis.dim_value for axis in model.graph.input[0].type.tensor_type.shape.dim][1:]
    replaced_name = ONNX_INPUT_NAME
    for node in list(nodes):
        if node.op_type == "Resize" and node.input[0] == ONNX_INPUT_NAME:
            replaced_name = node.output[0]
            nodes.remove(node)
    new_name = ONNX_INPUT_NAME if list(resolution) == input_shape[1:] else _RESIZED_NAME
    for node in nodes:
        node.input[:] = [new_name if name == replaced_name else name for name in node.input]
    if new_name == _RESIZED_NAME:
        size = numpy_helper.from_array(np.array(resolution, np.int64), _SIZE_NAME)
        model.graph.initializer.append(size)
        inputs = [ONNX_INPUT_NAME, "", "", _SIZE_NAME]
        nodes.insert(
            0, helper.make_node("Resize", inputs, [new_name], "resize", mode="linear", axes=[2, 3])
        )
    model.graph.ClearField("value_info")
    resized_graph: bytes = remove_unused_nodes(model).SerializeToString()
    try:
        (_,) = create_onnx_predictor(resized_graph)(np.zeros((1, *input_shape), np.uint8))
    except Exception as error:  # the runtime's exception classes have no common base class
        raise DaflError(
            t"--resolution: the network does not run at {resolution[0]}×{resolution[1]} pixels, "
            t"because its layers require particular sizes."
        ) from error
    return resized_graph
