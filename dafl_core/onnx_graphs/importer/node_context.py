"""What a converter knows about one node, and how a batch of that node's values is laid out.

A value of ONNX shape [1, ...] is held as [N, ...], which is what torch's layers, hooks and pruning
expect. A value of any other shape S, such as attention's [tokens, 1, C], is held as [N, *S].
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from torch import Tensor, nn

from dafl_core.errors import DaflError
from dafl_core.onnx_graphs.importer.static_graph import Shape, StaticGraph

type NodeConverter = Callable[[NodeContext], nn.Module]


class Operation(nn.Module):
    """A function without parameters, as a layer that a hook can be registered on."""

    def __init__(self, function: Callable[..., Tensor | Sequence[Tensor]]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Tensor | Sequence[Tensor]:
        return self.function(*inputs)


def has_unit_leading_axis(shape: Shape) -> bool:
    return shape[:1] == (1,)


class NodeContext:
    """A converter reads the node here, and declares which inputs and axes its layer uses."""

    def __init__(self, node: onnx.NodeProto, graph: StaticGraph) -> None:
        self._node, self._graph = node, graph
        self._attributes = {item.name: helper.get_attribute_value(item) for item in node.attribute}
        self._read_attribute_names: set[str] = set()
        self.operator, self.opset = node.op_type, graph.opset
        self.has_dynamic_size = graph.has_dynamic_size
        self.input_names = list(node.input[:1])  # the layer's arguments
        self.output_names = list(node.output[: None if self.operator == "Split" else 1])
        self.output_shapes = [graph.shapes[name] for name in self.output_names]
        self.input_shape, self.output_shape = self.get_input_shape(0), self.output_shapes[0]
        self.broadcast_rank = 0  # arguments of a lower rank get unit axes after the batch axis
        # True if the layer takes and returns [N, *S] even where S starts with 1.
        self.has_extra_batch_axis = not all(
            has_unit_leading_axis(graph.shapes[name])
            for name in (*node.input, *self.output_names)
            if name in graph.shapes
        )

    def get_attribute(self, name: str, default: Any = None) -> Any:
        self._read_attribute_names.add(name)
        value = self._attributes.get(name, default)
        return value.decode() if isinstance(value, bytes) else value

    def ignore_attributes(self, *names: str) -> None:
        """For attributes that the static shapes already reflect, or that change no result."""
        self._read_attribute_names.update(names)

    def list_unread_attributes(self) -> list[str]:
        """`Operator.name=value` for each that the converter did not read and is not the default."""
        return [
            f"{self.operator}.{name}={self.get_attribute(name)}"
            for name, value in self._attributes.items()
            if name not in self._read_attribute_names and value != self._get_default_value(name)
        ]

    def _get_default_value(self, name: str) -> Any:
        schema = onnx.defs.get_schema(self.operator, self.opset, self._node.domain)
        attribute = schema.attributes.get(name)
        return helper.get_attribute_value(attribute.default_value) if attribute else None

    def is_constant(self, index: int) -> bool:
        return self._node.input[index] in self._graph.constants

    def get_input_shape(self, index: int) -> Shape:
        name = self._node.input[index]
        return (
            self._graph.constants[name].shape
            if self.is_constant(index)
            else self._graph.shapes[name]
        )

    def get_optional_constant(self, index: int) -> np.ndarray | None:
        if index >= len(self._node.input) or not self._node.input[index]:
            return None
        return self.get_constant(index)

    def get_constant(self, index: int) -> np.ndarray:
        self.check_support(self.is_constant(index), f"input[{index}]=dynamic")
        return self._graph.constants[self._node.input[index]]

    def get_argument(self, name: str, index: int, default: Any = None) -> Any:
        """A value that is the attribute `name` in early opsets, and input `index` in later ones."""
        constant = self.get_optional_constant(index)
        return self.get_attribute(name, default) if constant is None else constant.tolist()

    def use_all_inputs(self) -> None:
        self.input_names = [name for name in self._node.input if name]

    def use_broadcast_inputs(self) -> None:
        self.use_all_inputs()
        self.broadcast_rank = len(self.output_shape)
        self.has_extra_batch_axis |= any(
            len(self._graph.shapes[name]) < self.broadcast_rank
            for name in self.input_names
            if name in self._graph.shapes
        )

    def use_axes(self, axes: Iterable[int]) -> list[int]:
        """The batched tensor's axes for all the ONNX `axes` that the layer operates on."""
        axes = [axis % len(self.input_shape) for axis in axes]
        self.has_extra_batch_axis |= 0 in axes
        return [axis + self.has_extra_batch_axis for axis in axes]

    def check_image_layout(self, ranks: tuple[int, ...] = (4,)) -> None:
        """For layers that take only [N, C, ...]."""
        is_supported = len(self.input_shape) in ranks and not self.has_extra_batch_axis
        self.check_support(is_supported, f"shape={list(self.input_shape)}")

    def check_attribute(self, name: str, *supported_values: Any) -> Any:
        """Returns the attribute. The first of `supported_values` is its default."""
        value = self.get_attribute(name, supported_values[0])
        self.check_support(value in supported_values, f"{name}={value}")
        return value

    def check_support(self, is_supported: bool, variant: str) -> None:
        if not is_supported:
            raise DaflError(
                t"--teacher: the ONNX operator {self.operator} is not supported with {variant}. "
                t"Export the model again without it, or give PyTorch weights if you have them."
            )
