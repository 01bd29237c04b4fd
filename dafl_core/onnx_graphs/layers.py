"""Finds the weighted layers and the dependencies of an ONNX graph, and removes unused nodes."""

from collections.abc import Collection

import onnx
import onnx_ir.passes.common

WEIGHTED_OPERATORS = ("Conv", "Gemm", "MatMul", "MatMulInteger")
_WEIGHT_INDICES = dict.fromkeys(WEIGHTED_OPERATORS, 1) | {"QLinearConv": 3, "QLinearMatMul": 3}


def get_layer_widths(graph: onnx.GraphProto) -> dict[str, int]:
    """Each weighted node's output channels by node name, in execution order."""
    shapes = {tensor.name: tensor.dims for tensor in graph.initializer}
    widths = {}
    for node in graph.node:
        if node.op_type == "DequantizeLinear" and node.input[0] in shapes:
            shapes[node.output[0]] = shapes[node.input[0]]
        elif (index := _WEIGHT_INDICES.get(node.op_type)) and node.input[index] in shapes:
            is_transposed = any(item.name == "transB" and item.i for item in node.attribute)
            axis = 0 if node.op_type.endswith("Conv") or is_transposed else -1
            widths[node.name] = shapes[node.input[index]][axis]
    return widths


def list_node_inputs(node: onnx.NodeProto) -> list[str]:
    """With the names that its subgraphs read from the enclosing graph."""
    names = list(filter(None, node.input))
    for graph in (item.g for item in node.attribute if item.HasField("g")):
        local_names = {value.name for value in (*graph.input, *graph.initializer)}
        local_names.update(name for child in graph.node for name in child.output)
        names += [
            n for child in graph.node for n in list_node_inputs(child) if n not in local_names
        ]
    return names


def list_required_nodes(
    graph: onnx.GraphProto, name: str, source_names: Collection[str]
) -> list[int] | None:
    """The indices of the nodes that compute `name`. None if it needs more than `source_names`."""
    pending_names, indices = {name}.difference(source_names), []
    for index, node in reversed(list(enumerate(graph.node))):
        if not pending_names.isdisjoint(node.output):
            indices.append(index)
            pending_names.difference_update(node.output)
            pending_names.update(set(list_node_inputs(node)).difference(source_names))
    return None if pending_names - {tensor.name for tensor in graph.initializer} else indices


def has_quantized_logarithm(graph: bytes) -> bool:
    nodes = onnx.load_from_string(graph).graph.node
    names = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    return any(node.op_type == "Log" and node.input[0] in names for node in nodes)


def select_outputs(graph: bytes, names: Collection[str]) -> bytes:
    model = onnx.load_from_string(graph)
    keep_outputs(model.graph, names)
    return bytes(remove_unused_nodes(model).SerializeToString())


def keep_outputs(graph: onnx.GraphProto, names: Collection[str]) -> None:
    for port in [port for port in graph.output if port.name not in names]:
        graph.output.remove(port)


def remove_unused_nodes(model: onnx.ModelProto) -> onnx.ModelProto:
    """ONNX Runtime prints a warning for each unused tensor."""
    result = onnx_ir.passes.common.RemoveUnusedNodesPass()(onnx_ir.serde.deserialize_model(model))
    return onnx_ir.serde.serialize_model(result.model)


def get_layer_name(node_name: str) -> str:
    """Without the suffixes that the quantizer adds."""
    return node_name.removesuffix("_quant").removesuffix("_MatMul")
