"""Moves a constant Add into the Conv or MatMul before it, so that pruning narrows both."""

from collections import Counter
from dataclasses import replace

import onnx

from dafl_core.onnx_graphs.importer.static_graph import StaticGraph

# Counted from the last axis, as broadcasting does.
_CHANNEL_AXES = {"Conv": -3, "MatMul": -1}


def fuse_biases(graph: StaticGraph) -> StaticGraph:
    """The bias becomes the third input, also of a MatMul, which has none in the ONNX standard."""
    use_counts = Counter([*graph.output_names, *(n for node in graph.nodes for n in node.input)])
    constants = dict(graph.constants)
    nodes: dict[str, onnx.NodeProto] = {}  # by first output, in execution order
    for node in graph.nodes:
        nodes[node.output[0]] = node
        if node.op_type != "Add":
            continue
        value_name, bias_name = sorted(node.input, key=lambda name: name in constants)
        producer = nodes.get(value_name)
        if producer and use_counts[value_name] == 1 and _is_bias(graph, producer, bias_name):
            flat_bias_name = f"{node.output[0]}::bias"
            constants[flat_bias_name] = constants[bias_name].reshape(-1)
            del nodes[value_name]
            nodes[node.output[0]] = onnx.NodeProto(
                op_type=producer.op_type,
                input=[*producer.input, flat_bias_name],
                output=node.output,
                attribute=producer.attribute,
            )
    return replace(graph, nodes=list(nodes.values()), constants=constants).remove_unused_values()


def _is_bias(graph: StaticGraph, producer: onnx.NodeProto, name: str) -> bool:
    if producer.op_type not in _CHANNEL_AXES or len(producer.input) != 2:
        return False
    weight, bias = graph.constants.get(producer.input[1]), graph.constants.get(name)
    if weight is None or bias is None or weight.ndim != (4 if producer.op_type == "Conv" else 2):
        return False
    axis, output_shape = _CHANNEL_AXES[producer.op_type], graph.shapes[producer.output[0]]
    return -axis <= bias.ndim <= len(output_shape) and (
        bias.size == bias.shape[axis] == output_shape[axis]
    )
