"""Puts a graph from pixels to logits between the ports of the teacher's own model."""

from typing import Any

import numpy as np
import onnx
import onnx.compose
from onnx import TensorProto, helper, numpy_helper, version_converter

from dafl_core.onnx_graphs.graph_input import GraphInput
from dafl_core.onnx_graphs.layers import list_node_inputs, list_required_nodes, remove_unused_nodes
from dafl_core.onnx_graphs.legacy_operators import DEFAULT_DOMAINS, get_opset
from dafl_core.onnx_graphs.resizing import accepts_any_size, replace_input
from dafl_core.onnx_graphs.session import ONNX_INPUT_NAME, ONNX_OUTPUT_NAME, format_output_name
from dafl_core.storage.schema import TeacherInterface, TensorSpec

ACTIVATION_OPERATORS = {"softmax": "Softmax", "log_softmax": "LogSoftmax", "sigmoid": "Sigmoid"}


def restore_ports(
    graph: bytes,
    template: onnx.ModelProto,
    graph_input: GraphInput,
    teacher: TeacherInterface,
    is_bgr: bool,
) -> bytes:
    """The result has the metadata of `template`, and each of its outputs that `graph` supplies."""
    model = onnx.load_from_string(graph)
    ranks = {port.name: len(port.type.tensor_type.shape.dim) for port in model.graph.output}
    other_outputs = {
        name: spec
        for key, spec in teacher.other_outputs.items()
        if (name := format_output_name(key)) in ranks
    }
    tail = _extract_tail(template, [teacher.scores, *other_outputs.values()])
    _remove_normalization(model.graph, is_bgr)
    model = remove_unused_nodes(model)
    if tail.graph.node:
        opset = max(map(get_opset, (model, tail)))
        model, tail = (_convert_opset(item, opset) for item in (model, tail))
        model.ir_version = max(model.ir_version, template.ir_version)
        model.opset_import.extend(o for o in tail.opset_import if o.domain not in DEFAULT_DOMAINS)

    prefix = "dafl/"
    while prefix.encode() in tail.SerializeToString():  # the teacher is an export itself
        prefix += "_"
    model = onnx.compose.add_prefix(model, prefix, rename_nodes=False)
    inputs, outputs = _NodeBuilder(f"{prefix}input/"), _NodeBuilder(f"{prefix}output/")
    resizes = any(graph_input.dynamic_sides) and not accepts_any_size(graph)
    inputs.convert_images(graph_input, prefix + ONNX_INPUT_NAME, resizes=resizes)
    outputs.convert_logits(prefix + ONNX_OUTPUT_NAME, teacher)
    for name, spec in other_outputs.items():
        outputs.convert_tensor(prefix + name, ranks[name], spec)
    output_names = {port.name for port in tail.graph.output}
    merged_graph = helper.make_graph(
        [*inputs.nodes, *model.graph.node, *outputs.nodes, *tail.graph.node],
        template.graph.name or model.graph.name,
        [port for port in template.graph.input if port.name == graph_input.name],
        [port for port in template.graph.output if port.name in output_names],
        [*inputs.constants, *model.graph.initializer, *outputs.constants, *tail.graph.initializer],
        template.graph.doc_string,
    )
    merged = helper.make_model(
        merged_graph, opset_imports=model.opset_import, ir_version=model.ir_version
    )
    merged.metadata_props.extend(template.metadata_props)
    for name in ("doc_string", "domain", "model_version", "producer_name", "producer_version"):
        if template.HasField(name):
            setattr(merged, name, getattr(template, name))
    return bytes(merged.SerializeToString())


def create_port(spec: TensorSpec) -> onnx.ValueInfoProto:
    shape = ["batch" if size < 0 else size for size in spec.shape]
    return helper.make_tensor_value_info(spec.name, spec.element_type, shape)


class _NodeBuilder:
    def __init__(self, prefix: str) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []
        self._prefix = prefix

    def convert_images(self, graph_input: GraphInput, output_name: str, *, resizes: bool) -> None:
        """To float32 [N, C, H, W]."""
        name, (channel_count, *size) = graph_input.name, graph_input.image_shape
        if graph_input.element_type != TensorProto.FLOAT:
            name = self._add_node("Cast", name, to=TensorProto.FLOAT)
        if graph_input.is_channels_last:
            name = self._add_node("Transpose", name, perm=(0, 3, 1, 2))
        elif len(graph_input.shape) == 3 and channel_count == 1:
            name = self._add_node("Unsqueeze", name, np.array([1], np.int64))
        elif len(graph_input.shape) < 4:
            name = self._add_node("Reshape", name, np.array([-1, channel_count, *size], np.int64))
        if resizes:
            sizes = self._add_node("Shape", name, end=2)
            sizes = self._add_node("Concat", sizes, np.array(size, np.int64), axis=0)
            name = self._add_node("Resize", name, "", "", sizes, mode="linear")
        self.nodes.append(helper.make_node("Identity", [name], [output_name]))

    def convert_logits(self, name: str, teacher: TeacherInterface) -> None:
        if teacher.has_single_logit:
            name = self._add_node("MatMul", name, np.array([[-1], [1]], np.float32))
        if teacher.activation:
            name = self._add_node(ACTIVATION_OPERATORS[teacher.activation], name)
        self.convert_tensor(name, 2, teacher.scores)

    def convert_tensor(self, name: str, rank: int, spec: TensorSpec) -> None:
        if rank != len(spec.shape):
            name = self._add_node("Reshape", name, np.array(spec.shape, np.int64))
        if spec.element_type != TensorProto.FLOAT:
            name = self._add_node("Cast", name, to=spec.element_type)
        self.nodes.append(helper.make_node("Identity", [name], [spec.name]))

    def _add_node(self, operator: str, *inputs: str | np.ndarray, **attributes: Any) -> str:
        output_name, names = f"{self._prefix}{len(self.nodes)}", []
        for index, value in enumerate(inputs):
            names.append(value if isinstance(value, str) else f"{output_name}.{index}")
            if not isinstance(value, str):
                self.constants.append(numpy_helper.from_array(value, names[-1]))
        self.nodes.append(helper.make_node(operator, names, [output_name], **attributes))
        return output_name


def _extract_tail(template: onnx.ModelProto, sources: list[TensorSpec]) -> onnx.ModelProto:
    """The outputs of `template` that follow from `sources`, with the nodes between them."""
    graph, names = template.graph, {spec.name for spec in sources}
    required = {port.name: list_required_nodes(graph, port.name, names) for port in graph.output}
    indices = sorted({index for items in required.values() for index in items or ()})
    used_names = {name for index in indices for name in list_node_inputs(graph.node[index])}
    tail_graph = helper.make_graph(
        [graph.node[index] for index in indices],
        "tail",
        list(map(create_port, sources)),
        [port for port in graph.output if required[port.name] is not None],
        [tensor for tensor in graph.initializer if tensor.name in used_names],
    )
    for node in tail_graph.node:
        node.name = ""  # it may equal the name of one of the student's nodes
    domains = {*DEFAULT_DOMAINS, *(node.domain for node in tail_graph.node)}
    opsets = [item for item in template.opset_import if item.domain in domains]
    return helper.make_model(tail_graph, opset_imports=opsets)


def _remove_normalization(graph: onnx.GraphProto, is_bgr: bool) -> None:
    """`Classifier` starts with these operators, after any resize, with which they commute."""
    name = ONNX_INPUT_NAME
    for node in graph.node:
        if node.op_type == "Resize" and node.input[0] == ONNX_INPUT_NAME:
            name = node.output[0]
    for operator in ("Sub", "Div", *["Slice"] * is_bgr):
        (removed,) = (n for n in graph.node if n.op_type == operator and n.input[0] == name)
        replace_input(graph, removed.output[0], name)
        graph.node.remove(removed)


def _convert_opset(model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    return model if get_opset(model) == opset else version_converter.convert_version(model, opset)
