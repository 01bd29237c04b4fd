"""Finds the tensors that hold a graph's scores, before any post-processing into labels."""

import math
from collections.abc import Mapping, Sequence

import onnx

from dafl_core.onnx_graphs.importer.static_graph import Shape

# Each turns scores into labels, flags or a map. ArgMin is absent: its input is not a score.
_DECISION_OPERATORS = {
    *("ArgMax", "TopK", "Hardmax", "ZipMap"),
    *("Binarizer", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Round"),
}
# With decided indices, these read the best classes' scores.
_LOOKUP_OPERATORS = {"ArrayFeatureExtractor", "Gather", "GatherElements", "GatherND"}
# After a decision, these show that it was a layer of the network, such as top-k pooling.
_LAYER_OPERATORS = {"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul", "ReduceMean", "ReduceSum"}
# The output of each is its input's scores in another form.
_SCORE_FORMAT_OPERATORS = {
    *("Softmax", "LogSoftmax", "Sigmoid", "Normalizer"),
    *("Cast", "CastLike", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"),
}


def select_score_tensors(
    graph: onnx.GraphProto, float_shapes: Mapping[str, Shape], constant_names: set[str]
) -> list[str]:
    """The float outputs, with each post-processed output replaced by the scores that feed it.

    `float_shapes` has the floating-point tensors that can be computed from the image.
    """
    sources = _find_decision_sources(graph.node, float_shapes, constant_names)
    outputs = [value for value in graph.output if value.name not in constant_names]
    direct_names = [
        value.name
        for value in outputs
        if value.name not in sources
        and (value.name in float_shapes or is_float_type(value.type.tensor_type.elem_type))
    ]
    roots: dict[str, str] = {}  # the same scores, in their earliest form
    for node in graph.node:
        if node.op_type in _SCORE_FORMAT_OPERATORS:
            roots[node.output[0]] = roots.get(node.input[0], node.input[0])
    # One tensor for each root: an output if there is one, or else the earliest source.
    output_sources = {sources[value.name] for value in outputs if value.name in sources}
    names_by_root: dict[str, str] = {}
    for name in (*direct_names, *(name for name in float_shapes if name in output_sources)):
        names_by_root.setdefault(roots.get(name, name), name)
    selected_names = {*direct_names, *names_by_root.values()}
    names = dict.fromkeys(sources.get(value.name, value.name) for value in outputs)
    return [name for name in names if name in selected_names] or list(names)


def is_float_type(element_type: int) -> bool:
    types = onnx.TensorProto
    return element_type in (types.FLOAT, types.FLOAT16, types.DOUBLE)


def _find_decision_sources(
    nodes: Sequence[onnx.NodeProto], float_shapes: Mapping[str, Shape], constant_names: set[str]
) -> dict[str, str]:
    """Maps each tensor that depends on the image only through a decision to the decided scores."""
    operators = {node.op_type for node in nodes}
    # Beside an ArgMax, it is the label's confidence. Otherwise it is pooling.
    decision_operators = _DECISION_OPERATORS | ({"ReduceMax"} if "ArgMax" in operators else set())
    sources: dict[str, str] = {}
    for node in nodes:
        inputs = [name for name in node.input if name and name not in constant_names]
        if not inputs or node.op_type in _LAYER_OPERATORS or _selects_smallest(node):
            continue
        decided = [sources[name] for name in inputs if name in sources]
        if decided and (len(decided) == len(inputs) or node.op_type in _LOOKUP_OPERATORS):
            sources |= dict.fromkeys(node.output, decided[0])
        elif node.op_type in decision_operators and _is_vector(float_shapes.get(inputs[0])):
            sources |= dict.fromkeys(node.output, inputs[0])
    return sources


def _selects_smallest(node: onnx.NodeProto) -> bool:
    return any(item.name == "largest" and not item.i for item in node.attribute)


def _is_vector(shape: Shape | None) -> bool:
    return shape is not None and math.prod(shape) == max(shape, default=1)
