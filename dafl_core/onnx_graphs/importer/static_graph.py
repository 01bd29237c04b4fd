"""An ONNX graph for one image, in which every shape is known, and its stored form."""

import base64
import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import onnx
from onnx import helper, numpy_helper

from dafl_core.config import limits

type Shape = tuple[int, ...]

_MAX_HYPERPARAMETER_SIZE = 4
_DYNAMIC_SIZE_KEY = "has_dynamic_size"


@dataclass(frozen=True, kw_only=True)
class StaticGraph:
    nodes: list[onnx.NodeProto]  # in execution order; each depends on the input
    constants: dict[str, np.ndarray]  # floating-point ones are float32
    shapes: dict[str, Shape]  # of the input and of each node's outputs
    input_name: str  # [1, C, H, W]
    output_names: list[str]
    opset: int
    has_dynamic_size: bool  # the file's input has a dynamic height or width

    def remove_unused_values(self) -> Self:
        used_names, nodes = set(self.output_names), []
        for node in reversed(self.nodes):
            if used_names.intersection(node.output):
                used_names.update(filter(None, node.input))
                nodes.append(node)
        constants = {name: value for name, value in self.constants.items() if name in used_names}
        return replace(self, nodes=nodes[::-1], constants=constants)


def is_weight(constant: np.ndarray) -> bool:
    """False for indices, and for hyperparameters such as an epsilon or the input's mean."""
    return constant.dtype == np.float32 and constant.size > _MAX_HYPERPARAMETER_SIZE


def check_constant_size(element_count: int) -> None:
    """A few bytes of a graph can describe a tensor of any size."""
    limits.check_limit(4 * element_count, limits.MAX_CHECKPOINT_BYTES, "The teacher", "bytes")


def encode_graph(graph: StaticGraph) -> str:
    """Base64 of a ModelProto whose weights have a shape but no data."""
    initializers = [
        onnx.TensorProto(name=name, dims=value.shape)
        if is_weight(value)
        else numpy_helper.from_array(value, name)
        for name, value in graph.constants.items()
    ]
    value_infos = {
        name: helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)
        for name, shape in graph.shapes.items()
    }
    proto = helper.make_graph(
        graph.nodes,
        "teacher",
        [value_infos[graph.input_name]],
        [value_infos[name] for name in graph.output_names],
        initializers,
        value_info=list(value_infos.values()),
    )
    model = helper.make_model(proto, opset_imports=[helper.make_opsetid("", graph.opset)])
    if graph.has_dynamic_size:
        model.metadata_props.add(key=_DYNAMIC_SIZE_KEY)
    return base64.b64encode(model.SerializeToString()).decode()


def decode_graph(text: str) -> StaticGraph:
    """The inverse of `encode_graph`, with every weight set to 1."""
    model = onnx.load_model_from_string(base64.b64decode(text, validate=True))
    proto = model.graph
    if any(map(onnx.external_data_helper.uses_external_data, proto.initializer)):
        raise ValueError("an initializer refers to an external file")
    check_constant_size(sum(abs(math.prod(tensor.dims)) for tensor in proto.initializer))
    return StaticGraph(
        nodes=list(proto.node),
        constants={
            tensor.name: numpy_helper.to_array(tensor)
            if tensor.data_type
            else np.broadcast_to(np.float32(1), tuple(tensor.dims))
            for tensor in proto.initializer
        },
        shapes={
            value.name: tuple(axis.dim_value for axis in value.type.tensor_type.shape.dim)
            for value in proto.value_info
        },
        input_name=proto.input[0].name,
        output_names=[value.name for value in proto.output],
        opset=model.opset_import[0].version,
        has_dynamic_size=any(item.key == _DYNAMIC_SIZE_KEY for item in model.metadata_props),
    )
