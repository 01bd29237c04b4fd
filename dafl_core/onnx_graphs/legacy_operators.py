"""Rewrites the operators that ONNX has removed, and the opsets that ONNX Runtime does not run."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from onnx import helper, numpy_helper, shape_inference

DEFAULT_DOMAINS = ("", "ai.onnx")
_MIN_OPSET = 7  # ONNX Runtime has no kernels for earlier ones
_UPSAMPLE_REMOVAL_OPSET = 10
_MAX_INDEX = np.iinfo(np.int64).max
# Opset 7 has none of these, and they do not change a result in inference.
_REMOVED_ATTRIBUTES = ("consumed_inputs", "is_test", "broadcast")
_BROADCASTING_OPERATORS = ("Add", "Div", "Mul", "Pow", "PRelu", "Sub")


def get_opset(model: onnx.ModelProto) -> int:
    return max(int(item.version) for item in model.opset_import if item.domain in DEFAULT_DOMAINS)


def upgrade_legacy_operators(model: onnx.ModelProto) -> onnx.ModelProto:
    """An equivalent model with the same port and tensor names; `model` itself if it is current.

    Local functions are inlined. `onnx.version_converter` has no adapter for the removed operators,
    and below opset 7 it rejects a dynamic batch size.
    """
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    opset = get_opset(model)
    if opset >= _MIN_OPSET and not any(_is_removed(node, opset) for node in model.graph.node):
        return model
    # The rewrites read only element types and ranks, which these operators do not change.
    tensor_types = _infer_tensor_types(
        _rewrite_nodes(model, lambda node: _replace_with_identity(node, opset))
    )
    return _rewrite_nodes(model, lambda node: _upgrade_node(node, opset, tensor_types))


class _NodeBuilder:
    """Builds the nodes that replace one node, each applied to the previous one's output."""

    def __init__(
        self, node: onnx.NodeProto, opset: int, tensor_types: dict[str, onnx.TypeProto.Tensor]
    ) -> None:
        self.attributes = {item.name: helper.get_attribute_value(item) for item in node.attribute}
        self.opset = opset
        self._source, self._tensor_types = node, tensor_types
        self._nodes: list[onnx.NodeProto] = []
        self._names = (f"{node.output[0]}::{index}" for index in itertools.count())
        self._value_name = node.input[0] if node.input else ""

    def get_rank(self, name: str) -> int:
        return len(self._tensor_types[name].shape.dim)

    def add_node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = next(self._names)
        self._nodes.append(helper.make_node(operator, inputs, [name], **attributes))
        return name

    def add_constant(self, values: Any, dtype: type[np.generic] | None = None) -> str:
        """`dtype` defaults to that of the replaced node's input."""
        array = np.asarray(values, dtype or self._get_input_dtype())
        return self.add_node("Constant", value=numpy_helper.from_array(array))

    def apply_operator(self, operator: str, *other_inputs: str, **attributes: Any) -> None:
        self._value_name = self.add_node(operator, self._value_name, *other_inputs, **attributes)

    def multiply_by_attribute(self, name: str) -> None:
        self.apply_operator("Mul", self.add_constant(self.attributes.get(name, 1.0)))

    def list_nodes(self) -> list[onnx.NodeProto]:
        last_node = self._nodes[-1]
        last_node.name, last_node.output[:] = self._source.name, self._source.output
        return self._nodes

    def _get_input_dtype(self) -> np.dtype:
        tensor_type = self._tensor_types.get(self._source.input[0])
        element_type = tensor_type.elem_type if tensor_type else onnx.TensorProto.FLOAT
        return helper.tensor_dtype_to_np_dtype(element_type)


def _rewrite_image_scaler(builder: _NodeBuilder) -> None:
    builder.multiply_by_attribute("scale")
    if bias := builder.attributes.get("bias"):
        builder.apply_operator("Add", builder.add_constant(np.reshape(bias, (-1, 1, 1))))


def _rewrite_affine(builder: _NodeBuilder) -> None:
    builder.multiply_by_attribute("alpha")
    builder.apply_operator("Add", builder.add_constant(builder.attributes.get("beta", 0.0)))


def _rewrite_scaled_activation(builder: _NodeBuilder, activation: str) -> None:
    builder.multiply_by_attribute("beta")
    builder.apply_operator(activation)
    builder.multiply_by_attribute("alpha")


def _rewrite_crop(builder: _NodeBuilder) -> None:
    left, top, right, bottom = builder.attributes["border"]
    ends = [-bottom or _MAX_INDEX, -right or _MAX_INDEX]
    if size := builder.attributes.get("scale"):
        ends = [top + size[0], left + size[1]]
    bounds = {"starts": [top, left], "ends": ends, "axes": [2, 3]}
    if builder.opset < 10:
        builder.apply_operator("Slice", **bounds)
    else:
        names = [builder.add_constant(values, np.int64) for values in bounds.values()]
        builder.apply_operator("Slice", *names)


_REMOVED_OPERATORS: dict[str, Callable[[_NodeBuilder], None]] = {
    "Affine": _rewrite_affine,
    "Crop": _rewrite_crop,
    "ImageScaler": _rewrite_image_scaler,
    "ParametricSoftplus": lambda builder: _rewrite_scaled_activation(builder, "Softplus"),
    "Scale": lambda builder: builder.multiply_by_attribute("scale"),
    "ScaledTanh": lambda builder: _rewrite_scaled_activation(builder, "Tanh"),
}


def _is_removed(node: onnx.NodeProto, opset: int) -> bool:
    return node.domain in DEFAULT_DOMAINS and (
        node.op_type in _REMOVED_OPERATORS
        or (node.op_type == "Upsample" and opset >= _UPSAMPLE_REMOVAL_OPSET)
    )


def _replace_with_identity(node: onnx.NodeProto, opset: int) -> list[onnx.NodeProto]:
    if _is_removed(node, opset) or (opset < _MIN_OPSET and node.op_type in _BROADCASTING_OPERATORS):
        return [helper.make_node("Identity", node.input[:1], node.output)]
    return _upgrade_node(node, opset, {})


def _upgrade_node(
    node: onnx.NodeProto, opset: int, tensor_types: dict[str, onnx.TypeProto.Tensor]
) -> list[onnx.NodeProto]:
    builder = _NodeBuilder(node, opset, tensor_types)
    if _is_removed(node, opset) and node.op_type == "Upsample":
        _rewrite_upsample(builder, node)
    elif _is_removed(node, opset):
        _REMOVED_OPERATORS[node.op_type](builder)
    elif opset < _MIN_OPSET and node.domain in DEFAULT_DOMAINS:
        _rewrite_for_opset_7(builder, node)
    else:
        return [node]
    return builder.list_nodes()


def _rewrite_upsample(builder: _NodeBuilder, node: onnx.NodeProto) -> None:
    attributes = dict(builder.attributes)
    inputs = node.input[1:] or [builder.add_constant(attributes.pop("scales"), np.float32)]
    if builder.opset > _UPSAMPLE_REMOVAL_OPSET:
        inputs = [builder.add_constant([], np.float32), *inputs]  # `roi`
        attributes |= {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    builder.apply_operator("Resize", *inputs, **attributes)


def _rewrite_for_opset_7(builder: _NodeBuilder, node: onnx.NodeProto) -> None:
    inputs = list(node.input)
    attributes = {
        name: value for name, value in builder.attributes.items() if name not in _REMOVED_ATTRIBUTES
    }
    match node.op_type, attributes:
        case "Cast", {"to": bytes(type_name)}:
            attributes["to"] = onnx.TensorProto.DataType.Value(type_name.decode())
        case "Concat", _:
            attributes.setdefault("axis", 1)
        case "Pad", {"paddings": _}:
            attributes["pads"] = attributes.pop("paddings")
        case "Reshape", {"shape": _}:
            inputs.append(builder.add_constant(attributes.pop("shape"), np.int64))
        case "Upsample", {"height_scale": height_scale, "width_scale": width_scale}:
            mode = attributes.get("mode", b"nearest").replace(b"bilinear", b"linear")
            attributes = {"mode": mode, "scales": [1.0, 1.0, height_scale, width_scale]}
        case "PRelu", _ if builder.get_rank(inputs[1]) == 1:
            attributes["axis"] = 1  # one slope for each channel
    if node.op_type in _BROADCASTING_OPERATORS and "axis" in attributes:
        # The second input was aligned at `axis`; from opset 7 on, it is aligned at the last axis.
        rank, operand_rank = map(builder.get_rank, inputs)
        if axes := list(range(operand_rank, rank - attributes.pop("axis") % rank)):
            inputs[1] = builder.add_node("Unsqueeze", inputs[1], axes=axes)
    builder.add_node(node.op_type, *inputs, **attributes)


def _rewrite_nodes(
    model: onnx.ModelProto, rewrite: Callable[[onnx.NodeProto], list[onnx.NodeProto]]
) -> onnx.ModelProto:
    result = onnx.ModelProto()
    result.CopyFrom(model)
    del result.graph.node[:]
    result.graph.node.extend(item for node in model.graph.node for item in rewrite(node))
    for opset in result.opset_import:
        if opset.domain in DEFAULT_DOMAINS:
            opset.version = max(opset.version, _MIN_OPSET)
    return result


def _infer_tensor_types(model: onnx.ModelProto) -> dict[str, onnx.TypeProto.Tensor]:
    graph = shape_inference.infer_shapes(model).graph
    initializers = [
        helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        for tensor in graph.initializer
    ]
    values = (*graph.input, *graph.value_info, *graph.output, *initializers)
    return {value.name: value.type.tensor_type for value in values}
