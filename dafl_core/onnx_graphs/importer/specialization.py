"""Specializes an ONNX model to one image: infers every shape and folds the constants."""

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper, numpy_helper, shape_inference
from onnx.reference import ReferenceEvaluator

from dafl_core.errors import DaflError
from dafl_core.onnx_graphs.graph_input import NCHW_TO_NHWC, GraphInput
from dafl_core.onnx_graphs.importer.network import NODE_CONVERTERS
from dafl_core.onnx_graphs.importer.resize_operator import RESIZE_CONVERTERS, scale_size
from dafl_core.onnx_graphs.importer.score_outputs import is_float_type, select_score_tensors
from dafl_core.onnx_graphs.importer.static_graph import Shape, StaticGraph, check_constant_size
from dafl_core.onnx_graphs.legacy_operators import DEFAULT_DOMAINS, get_opset

_IMAGE_NAME = "dafl::image"
_ML_DOMAIN = "ai.onnx.ml"
# Supported only where they do not depend on pixel values.
_CONSTANT_OPERATORS = {
    *("Constant", "ConstantOfShape", "Range", "Shape", "Size", "If", "DequantizeLinear"),
    *("Mod", "Floor", "Ceil", "Round", "Sin", "Cos", "And", "Or", "CumSum", "ReduceProd"),
    *("Trilu", "GatherElements", "GatherND", "ScatterElements", "ScatterND"),
}
# Shape inference reads the values of constants such as axes, pads and split sizes.
_MAX_SHAPE_CONSTANT_SIZE = 1024


def specialize_graph(model: onnx.ModelProto, graph_input: GraphInput) -> StaticGraph:
    """Keeps the floating-point scores; a label, such as an ArgMax, has no gradient."""
    opset = get_opset(model)
    specializer = _GraphSpecializer(opset, graph_input)
    specializer.add_graph(model.graph)
    constants = specializer.constants
    shapes = {name: shape for name, shape in specializer.shapes.items() if name not in constants}
    float_shapes = {
        name: shape
        for name, shape in shapes.items()
        if is_float_type(specializer.element_types[name])
    }
    output_names = select_score_tensors(model.graph, float_shapes, set(constants))
    if not output_names:
        raise ValueError("no output depends on the image")
    if operators := specializer.list_unsupported_operators(output_names):
        raise DaflError(
            t"--teacher: the ONNX graph has unsupported operators: {', '.join(operators)}. "
            t"Export a floating-point model without quantization or runtime-specific "
            t"optimization, or cut the file at its class scores with onnx.utils.extract_model."
        )
    graph = StaticGraph(
        nodes=specializer.nodes,
        constants=constants,
        shapes=shapes,
        input_name=_IMAGE_NAME,
        output_names=output_names,
        opset=opset,
        has_dynamic_size=_has_dynamic_size(model.graph, graph_input),
    ).remove_unused_values()
    return replace(
        graph,
        constants={
            name: value if value.dtype.kind in "biu" else value.astype(np.float32, copy=False)
            for name, value in graph.constants.items()
        },
    )


def _has_dynamic_size(graph: onnx.GraphProto, graph_input: GraphInput) -> bool:
    image = next(value for value in graph.input if value.name == graph_input.name)
    axes = image.type.tensor_type.shape.dim
    return not axes or any(axis.dim_value <= 0 for axis in axes[1:])


def _get_domain(node: onnx.NodeProto) -> str:
    """The name under which onnx registers the node's schema."""
    return "" if node.domain in DEFAULT_DOMAINS else node.domain


class _GraphSpecializer:
    def __init__(self, opset: int, graph_input: GraphInput) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, np.ndarray] = {}
        self.shapes: dict[str, Shape] = {_IMAGE_NAME: (1, *graph_input.image_shape)}
        self.element_types = {_IMAGE_NAME: graph_input.element_type}
        # For each value that cannot be computed, the unsupported operators that it depends on.
        self._unsupported_operators: dict[str, list[str]] = {}
        self._opset = opset
        self._batch_size = graph_input.batch_size
        names = [_IMAGE_NAME], [graph_input.name]
        if graph_input.is_channels_last:
            self._add_node(helper.make_node("Transpose", *names, perm=NCHW_TO_NHWC))
        else:
            self._add_reshape(_IMAGE_NAME, graph_input.name, graph_input.shape)

    def add_graph(self, graph: onnx.GraphProto) -> None:
        for tensor in graph.initializer:
            self._add_constant(tensor.name, numpy_helper.to_array(tensor))
        for node in graph.node:
            self._add_node(node)

    def list_unsupported_operators(self, names: Iterable[str]) -> list[str]:
        return sorted(
            {item for name in names for item in self._unsupported_operators.get(name, ())}
        )

    def _add_node(self, node: onnx.NodeProto) -> None:
        if node.op_type == "CastLike" and node.input[1] in self.element_types:
            element_type = self.element_types[node.input[1]]
            node = helper.make_node("Cast", node.input[:1], node.output, to=element_type)
        is_standard = node.domain in (*DEFAULT_DOMAINS, _ML_DOMAIN)
        operator = node.op_type if is_standard else f"{node.domain}.{node.op_type}"
        is_constant = all(name in self.constants for name in node.input if name)
        unsupported = self.list_unsupported_operators(node.input)
        if operator not in NODE_CONVERTERS and operator not in _CONSTANT_OPERATORS:
            unsupported.append(operator)
        if unsupported:
            self._mark_unsupported(node, unsupported)
        elif operator in ("Shape", "Size"):
            placeholder = np.broadcast_to(np.float32(0), self.shapes[node.input[0]])
            self._evaluate_node(node, {node.input[0]: placeholder})
        elif is_constant and operator == "If":
            self._inline_branch(node)
        elif operator == "Constant":
            self._evaluate_node(node, {})  # before opset 9, its schema rejects integers
        elif is_constant:
            check_constant_size(
                sum(math.prod(shape) for _, shape in self._infer_outputs(node).values())
            )
            self._evaluate_node(node, {name: self.constants[name] for name in node.input if name})
        elif operator not in NODE_CONVERTERS:
            self._mark_unsupported(node, [operator])
        elif operator == "Reshape" and node.input[1] in self.constants:
            self._add_reshape(node.input[0], node.output[0], self._resolve_reshape_target(node))
        else:
            self._add_runtime_node(node)

    def _mark_unsupported(self, node: onnx.NodeProto, operators: list[str]) -> None:
        self._unsupported_operators |= {name: operators for name in node.output if name}

    def _add_constant(self, name: str, value: np.ndarray) -> None:
        self.constants[name], self.shapes[name] = value, value.shape
        self.element_types[name] = helper.np_dtype_to_tensor_dtype(value.dtype)

    def _evaluate_node(self, node: onnx.NodeProto, inputs: dict[str, np.ndarray]) -> None:
        graph = helper.make_graph(
            [node],
            "node",
            [helper.make_empty_tensor_value_info(name) for name in inputs],
            [helper.make_empty_tensor_value_info(name) for name in node.output],
        )
        evaluator = ReferenceEvaluator(graph, opsets={node.domain: self._opset})
        for name, value in zip(node.output, evaluator.run(None, inputs), strict=True):
            self._add_constant(name, np.asarray(value))

    def _inline_branch(self, node: onnx.NodeProto) -> None:
        branch_name = "then_branch" if self.constants[node.input[0]].item() else "else_branch"
        branch = helper.get_node_attr_value(node, branch_name)
        self.add_graph(branch)
        for value, name in zip(branch.output, node.output, strict=True):
            self._add_node(helper.make_node("Identity", [value.name], [name]))

    def _resolve_reshape_target(self, node: onnx.NodeProto) -> Shape:
        input_shape = self.shapes[node.input[0]]
        sizes = self.constants[node.input[1]].tolist()
        target = [size or input_shape[axis] for axis, size in enumerate(sizes)]
        # A fixed batch size is in the constant targets: as an axis, or as a factor of the first.
        # `_check_parity` rejects a graph for which this picks the wrong axis.
        batch_size = self._batch_size
        if math.prod(target) == batch_size * math.prod(input_shape):
            target[target.index(batch_size) if batch_size in target else 0] //= batch_size
        elif -1 in target and target[0] == batch_size:
            target[0] = 1
        return np.broadcast_to(False, input_shape).reshape(target).shape

    def _add_reshape(self, input_name: str, output_name: str, shape: Shape) -> None:
        self.shapes[output_name] = shape
        self.element_types[output_name] = self.element_types[input_name]
        self.nodes.append(helper.make_node("Reshape", [input_name], [output_name]))

    def _add_runtime_node(self, node: onnx.NodeProto) -> None:
        outputs = self._infer_outputs(node)
        if node.domain == _ML_DOMAIN:  # Scaler and Normalizer have no shape inference
            outputs = {node.output[0]: (onnx.TensorProto.FLOAT, self.shapes[node.input[0]])}
        for name, (element_type, shape) in outputs.items():
            self.element_types[name], self.shapes[name] = element_type, shape
        if node.output[0] not in outputs:  # its shape depends on pixel values
            self._mark_unsupported(node, [node.op_type])
        elif node.op_type in RESIZE_CONVERTERS:
            self._correct_resized_shape(node)
        # A copy without the node's metadata, which holds the exporter's local paths.
        self.nodes.append(
            onnx.NodeProto(
                op_type=node.op_type,
                domain=_get_domain(node),
                input=node.input,
                output=node.output,
                attribute=node.attribute,
            )
        )

    def _correct_resized_shape(self, node: onnx.NodeProto) -> None:
        """onnx applies `scales` in float64, and can infer one pixel less than ONNX Runtime has."""
        input_shape, shape = self.shapes[node.input[0]], list(self.shapes[node.output[0]])
        scales_name = "".join(node.input[1:2] if self._opset < 11 else node.input[2:3])
        axes = next(
            (item.ints for item in node.attribute if item.name == "axes"), range(len(shape))
        )
        for axis, scale in zip(axes, self.constants.get(scales_name, ()), strict=False):
            shape[axis] = scale_size(input_shape[axis], scale)
        self.shapes[node.output[0]] = tuple(shape)

    def _infer_outputs(self, node: onnx.NodeProto) -> dict[str, tuple[int, Shape]]:
        """The element type and the shape of each output whose shape is static."""
        names = [name for name in node.input if name]
        output_types = shape_inference.infer_node_outputs(
            onnx.defs.get_schema(node.op_type, self._opset, _get_domain(node)),
            node,
            {
                name: helper.make_tensor_type_proto(self.element_types[name], self.shapes[name])
                for name in names
            },
            {
                name: numpy_helper.from_array(self.constants[name], name)
                for name in names
                if name in self.constants and self.constants[name].size <= _MAX_SHAPE_CONSTANT_SIZE
            },
            opset_imports=[helper.make_opsetid("", self._opset)],
        )
        tensor_types = {name: value.tensor_type for name, value in output_types.items()}
        return {
            name: (tensor.elem_type, tuple(axis.dim_value for axis in tensor.shape.dim))
            for name, tensor in tensor_types.items()
            if tensor.HasField("shape") and all(a.HasField("dim_value") for a in tensor.shape.dim)
        }
