"""Finds the weighted layers of an ONNX graph, and removes what an edit has left unused."""

import onnx
import onnx_ir.passes.common

WEIGHTED_OPERATORS = ("Conv", "Gemm", "MatMul", "MatMulInteger")


def get_layer_widths(graph: onnx.GraphProto) -> dict[str, int]:
    """Each weighted node's output channels by node name, in execution order."""
    shapes = {tensor.name: tensor.dims for tensor in graph.initializer}
    widths = {}
    for node in graph.node:
        if node.op_type == "DequantizeLinear" and node.input[0] in shapes:
            shapes[node.output[0]] = shapes[node.input[0]]
        elif node.op_type in WEIGHTED_OPERATORS and node.input[1] in shapes:
            is_transposed = any(item.name == "transB" and item.i for item in node.attribute)
            axis = 0 if node.op_type == "Conv" or is_transposed else -1
            widths[node.name] = shapes[node.input[1]][axis]
    return widths


def remove_unused_nodes(model: onnx.ModelProto) -> onnx.ModelProto:
    """ONNX Runtime prints a warning for each unused tensor."""
    result = onnx_ir.passes.common.RemoveUnusedNodesPass()(onnx_ir.serde.deserialize_model(model))
    return onnx_ir.serde.serialize_model(result.model)


def get_layer_name(node_name: str) -> str:
    """Without the suffixes that the dynamic quantizer adds."""
    return node_name.removesuffix("_quant").removesuffix("_MatMul")
