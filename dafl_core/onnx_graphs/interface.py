"""Converts a run's graphs, which map pixels to logits, into files with either interface."""

import json
from dataclasses import dataclass
from functools import cached_property

import onnx
from onnx import helper

from dafl_core.config.metadata import ModelMetadata
from dafl_core.errors import DaflError, summarize_exception
from dafl_core.onnx_graphs.graph_input import GraphInput, resolve_graph_input
from dafl_core.onnx_graphs.layers import list_required_nodes, select_outputs
from dafl_core.onnx_graphs.port_restoration import create_port, restore_ports
from dafl_core.onnx_graphs.session import ONNX_INPUT_NAME, ONNX_OUTPUT_NAME
from dafl_core.storage.schema import TeacherInterface, TensorSpec, encode_onnx_metadata

_MODULE_INPUT_NAME = "input"


@dataclass(frozen=True)
class FileInterface:
    """Each method's `name` is `original`, `pixels`, or None for `default_name`."""

    metadata: ModelMetadata
    teacher: TeacherInterface | None  # None: only `pixels` is available
    original_file: bytes | None = None  # the user's, if the teacher is an ONNX file

    @property
    def default_name(self) -> str:
        return "original" if self.original_file else "pixels"

    @property
    def other_output_keys(self) -> list[str]:
        """Of the network's outputs that a graph of the unchanged teacher has besides its logits."""
        return list(self.teacher.other_outputs) if self.teacher else []

    def create_file(self, graph: bytes, name: str | None = None) -> bytes:
        if (name or self.default_name) == "pixels":
            return select_outputs(graph, [ONNX_OUTPUT_NAME]) if self.other_output_keys else graph
        if self.teacher is None:
            raise DaflError(
                "--interface: this run has no record of the teacher's own ports. "
                "Set --interface to pixels, or start a new run."
            )
        graph_input, is_bgr = self.get_graph_input(name), self.metadata.channel_order == "bgr"
        try:
            return restore_ports(graph, self._template, graph_input, self.teacher, is_bgr)
        except Exception as error:  # onnx's exception classes have no common base class
            raise DaflError(
                t"--interface: the teacher's ports cannot be restored "
                t"({summarize_exception(error)}). Set --interface to pixels."
            ) from error

    def create_teacher_file(self, teacher_graph: bytes, name: str | None = None) -> bytes:
        """The user's own file, where there is one."""
        if self.original_file and name != "pixels":
            return self.original_file
        return self.create_file(teacher_graph, name)

    def list_output_names(self) -> list[str]:
        """Of the original interface."""
        return [port.name for port in self._template.graph.output]

    def list_teacher_only_outputs(self) -> list[str]:
        """The original outputs that do not follow from the class scores."""
        assert self.teacher is not None
        graph, sources = self._template.graph, {self.teacher.scores.name}
        names = self.list_output_names()
        return [name for name in names if list_required_nodes(graph, name, sources) is None]

    def get_graph_input(self, name: str | None = None) -> GraphInput:
        shape = self.metadata.input_shape
        if (name or self.default_name) == "original":
            return resolve_graph_input(self._template.graph, shape)
        port = create_port(TensorSpec(name=ONNX_INPUT_NAME, shape=(-1, *shape)))
        return resolve_graph_input(helper.make_graph([], "pixels", [port], []), shape)

    @cached_property
    def _template(self) -> onnx.ModelProto:
        """The model whose ports, metadata and last nodes each `original` file has."""
        if self.original_file:
            return onnx.load_from_string(self.original_file)
        assert self.teacher is not None
        image = TensorSpec(name=_MODULE_INPUT_NAME, shape=(-1, *self.metadata.input_shape))
        # A tuple's outputs keep their order, as their names end in their positions.
        outputs = sorted(
            [self.teacher.scores, *self.teacher.other_outputs.values()], key=lambda spec: spec.name
        )
        graph = helper.make_graph(
            [], "module", [create_port(image)], list(map(create_port, outputs))
        )
        model = helper.make_model(graph)
        values = {"arch": "", "interface": "original"}
        properties = {key: json.dumps(value) for key, value in values.items()}
        helper.set_model_props(model, encode_onnx_metadata(self.metadata) | properties)
        return model
