"""The module that executes a static graph on a batch of images."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from dafl_core.models.onnx_import.math_operators import MATH_CONVERTERS
from dafl_core.models.onnx_import.node_context import NodeContext, has_unit_leading_axis
from dafl_core.models.onnx_import.resize_operator import RESIZE_CONVERTERS
from dafl_core.models.onnx_import.shape_operators import SHAPE_CONVERTERS
from dafl_core.models.onnx_import.spatial_operators import SPATIAL_CONVERTERS
from dafl_core.models.onnx_import.static_graph import StaticGraph, is_weight
from dafl_core.models.onnx_import.weighted_layers import WEIGHTED_CONVERTERS

NODE_CONVERTERS = (
    WEIGHTED_CONVERTERS
    | SPATIAL_CONVERTERS
    | RESIZE_CONVERTERS
    | MATH_CONVERTERS
    | SHAPE_CONVERTERS
)


@dataclass(frozen=True)
class _Step:
    """One layer call. Each value's name maps to its count of unit axes after the batch axis."""

    layer_name: str
    inputs: list[tuple[str, int]]  # inserted before the call
    outputs: list[tuple[str, int]]  # removed after the call


class _Constant(nn.Module):
    """A tensor that belongs to no layer, such as a position embedding or the input's mean."""

    value: Tensor

    def __init__(self, array: np.ndarray) -> None:
        super().__init__()
        self.shape = array.shape
        # Stored flat, because `Module.to(memory_format=channels_last)` rejects rank 5.
        value = torch.from_numpy(array.flatten())
        self.value = nn.Parameter(value) if is_weight(array) else nn.Buffer(value)

    def forward(self) -> Tensor:
        return self.value.view(self.shape)


class OnnxNetwork(nn.Module):
    """Layers are named by operator and execution order: conv_0, relu_0, conv_1, …

    These names are the state-dict keys of stored runs.
    """

    def __init__(self, graph: StaticGraph) -> None:
        super().__init__()
        self._input_name = graph.input_name
        self.output_names = graph.output_names  # of tensors in the original graph
        self.unread_attributes: set[str] = set()  # whose effect the layers lack
        self._steps: list[_Step] = []
        self._layer_counts: Counter[str] = Counter()
        pending_constants = dict(graph.constants)
        for node in graph.nodes:
            context = NodeContext(node, graph)
            layer = NODE_CONVERTERS[node.op_type](context)
            self.unread_attributes.update(context.list_unread_attributes())
            for name in context.input_names:
                if name in pending_constants:
                    constant = _Constant(pending_constants.pop(name))
                    self._add_step("Constant", constant, [], [(name, 0)])
            inputs, outputs = (
                [(name, _count_unit_axes(graph, context, name)) for name in names]
                for names in (context.input_names, context.output_names)
            )
            self._add_step(node.op_type, layer, inputs, outputs)
        self._last_uses = {
            name: index for index, step in enumerate(self._steps) for name, _ in step.inputs
        }
        self.eval()

    def forward(self, images: Tensor) -> Tensor | tuple[Tensor, ...]:
        outputs = self.compute_tensors(images, self.output_names)
        return outputs[0] if len(outputs) == 1 else outputs

    def compute_tensors(self, images: Tensor, names: Sequence[str]) -> tuple[Tensor, ...]:
        """`names` are those of the original graph's tensors."""
        values = {self._input_name: images}
        for index, step in enumerate(self._steps):
            arguments = [
                values[name][(slice(None), *[None] * count)] if count else values[name]
                for name, count in step.inputs
            ]
            result = getattr(self, step.layer_name)(*arguments)
            results = [result] if isinstance(result, Tensor) else result
            for (name, count), tensor in zip(step.outputs, results, strict=True):
                values[name] = tensor.squeeze(1) if count else tensor
            for name, _ in step.inputs:
                if self._last_uses[name] == index and name not in names:
                    values.pop(name, None)  # frees the activation
        return tuple(values[name] for name in names)

    def _add_step(
        self,
        operator: str,
        layer: nn.Module,
        inputs: list[tuple[str, int]],
        outputs: list[tuple[str, int]],
    ) -> None:
        layer_name = f"{operator.lower()}_{self._layer_counts[operator]}"
        self._layer_counts[operator] += 1
        self.add_module(layer_name, layer)
        self._steps.append(_Step(layer_name, inputs, outputs))


def _count_unit_axes(graph: StaticGraph, context: NodeContext, name: str) -> int:
    """How many more axes the value has in the node's layer than between layers."""
    if name in graph.constants or not context.has_extra_batch_axis:
        return 0
    shape = graph.shapes[name]
    return has_unit_leading_axis(shape) + max(context.broadcast_rank - len(shape), 0)
