"""The module that executes a static graph on a batch of images."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from dafl_core.models.blocks import FlatBlock
from dafl_core.onnx_graphs.importer.dataflow import Segment, Step, split_steps
from dafl_core.onnx_graphs.importer.math_operators import MATH_CONVERTERS
from dafl_core.onnx_graphs.importer.node_context import NodeContext, has_unit_leading_axis
from dafl_core.onnx_graphs.importer.resize_operator import RESIZE_CONVERTERS
from dafl_core.onnx_graphs.importer.shape_operators import SHAPE_CONVERTERS
from dafl_core.onnx_graphs.importer.spatial_operators import SPATIAL_CONVERTERS
from dafl_core.onnx_graphs.importer.static_graph import StaticGraph, is_weight
from dafl_core.onnx_graphs.importer.weighted_layers import WEIGHTED_CONVERTERS

NODE_CONVERTERS = (
    WEIGHTED_CONVERTERS
    | SPATIAL_CONVERTERS
    | RESIZE_CONVERTERS
    | MATH_CONVERTERS
    | SHAPE_CONVERTERS
)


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

    These names are the state-dict keys of stored runs. Blocks are block_0, block_1, …
    """

    def __init__(self, graph: StaticGraph) -> None:
        super().__init__()
        self._input_name = graph.input_name
        self.output_names = graph.output_names  # of tensors in the original graph
        self.unread_attributes: set[str] = set()  # whose effect the layers lack
        self._layer_counts: Counter[str] = Counter()
        self._constant_layers: dict[str, str] = {}  # by value name
        steps = []
        for node in graph.nodes:
            context = NodeContext(node, graph)
            layer = NODE_CONVERTERS[node.op_type](context)
            self.unread_attributes.update(context.list_unread_attributes())
            for name in context.input_names:
                if name in graph.constants and name not in self._constant_layers:
                    constant = _Constant(graph.constants[name])
                    self._constant_layers[name] = self._add_layer("Constant", constant)
            inputs, outputs = (
                [(name, _count_unit_axes(graph, context, name)) for name in names]
                for names in (context.input_names, context.output_names)
            )
            steps.append(Step(node.op_type, self._add_layer(node.op_type, layer), inputs, outputs))
        self._last_readers = {name: step for step in steps for name, _ in step.inputs}
        self._segments = [
            (self._add_block(segment.steps), segment)
            for segment in split_steps(steps, self._input_name, self._constant_layers.keys())
        ]
        self.eval()

    def forward(self, images: Tensor) -> Tensor | tuple[Tensor, ...]:
        outputs = self.compute_tensors(images, self.output_names)
        return outputs[0] if len(outputs) == 1 else outputs

    def compute_tensors(self, images: Tensor, names: Sequence[str]) -> tuple[Tensor, ...]:
        """`names` are those of the original graph's tensors."""
        values = {self._input_name: images}

        def run_segment(segment: Segment, inputs: Tensor) -> Tensor:
            values[segment.input_name] = inputs
            for step in segment.steps:
                self._run_step(step, values, names)
            return values[segment.output_name]

        for block_name, segment in self._segments:
            block = getattr(self, block_name)
            values[segment.output_name] = block(
                values[segment.input_name], partial(run_segment, segment)
            )
        return tuple(self._get_value(name, values) for name in names)

    def _run_step(self, step: Step, values: dict[str, Tensor], kept_names: Sequence[str]) -> None:
        arguments = [
            value[(slice(None), *[None] * count)] if count else value
            for value, count in ((self._get_value(name, values), n) for name, n in step.inputs)
        ]
        result = getattr(self, step.layer_name)(*arguments)
        results = [result] if isinstance(result, Tensor) else result
        for (name, count), tensor in zip(step.outputs, results, strict=True):
            values[name] = tensor.squeeze(1) if count else tensor
        for name, _ in step.inputs:
            if self._last_readers[name] is step and name not in kept_names:
                values.pop(name, None)  # frees the activation

    def _get_value(self, name: str, values: dict[str, Tensor]) -> Tensor:
        layer_name = self._constant_layers.get(name)
        return getattr(self, layer_name)() if layer_name else values[name]

    def _add_layer(self, operator: str, layer: nn.Module) -> str:
        layer_name = f"{operator.lower()}_{self._layer_counts[operator]}"
        self._layer_counts[operator] += 1
        self.add_module(layer_name, layer)
        return layer_name

    def _add_block(self, steps: list[Step]) -> str:
        """Constants stay outside, as several blocks may read one."""
        return self._add_layer("Block", FlatBlock([step.layer_name for step in steps]))


def _count_unit_axes(graph: StaticGraph, context: NodeContext, name: str) -> int:
    """How many more axes the value has in the node's layer than between layers."""
    if name in graph.constants or not context.has_extra_batch_axis:
        return 0
    shape = graph.shapes[name]
    return has_unit_leading_axis(shape) + max(context.broadcast_rank - len(shape), 0)
