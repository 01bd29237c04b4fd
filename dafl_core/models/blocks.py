"""Finds a network's blocks: those that a student can match, and those that it can omit."""

from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from dafl_core.models.classifier import Classifier
from dafl_core.models.hooks import (
    WEIGHTED_LAYER_TYPES,
    HookPoint,
    capture_activations,
    trace_shapes,
)
from dafl_core.models.output_selection import iterate_ancestors

_SEQUENCE_TYPES = (nn.Sequential, nn.ModuleList)
# Autograd nodes that an identity shortcut may pass through.
_VIEW_NODES = ("Alias", "Clone", "Permute", "Slice", "Squeeze", "Transpose", "Unsqueeze", "View")


class FlatBlock(nn.Module):
    """A block of a flat graph. Its layers are its siblings, and `run_layers` calls them."""

    def __init__(self, layer_names: list[str]) -> None:
        super().__init__()
        self.layer_names = layer_names

    def forward(self, inputs: Tensor, run_layers: Callable[[Tensor], Tensor]) -> Tensor:
        return run_layers(inputs)


def get_block_modules(network: nn.Module, name: str) -> dict[str, nn.Module]:
    """By name: the block, and every module that it runs."""
    roots = [name, *getattr(network.get_submodule(name), "layer_names", ())]
    return {
        module_name: module
        for root in roots
        for module_name, module in network.get_submodule(root).named_modules(prefix=root)
    }


def find_residual_blocks(model: Classifier) -> list[str]:
    """The innermost blocks that add their own input to a branch, on the autograd graph."""
    names = _list_block_names(model.network)
    points = [HookPoint(name, is_input) for name in names for is_input in (True, False)]
    nodes: dict[HookPoint, Node | None] = {}

    def record_node(point: HookPoint, tensor: Tensor) -> Tensor:
        nodes[point] = tensor.grad_fn  # a later in-place operation would replace it
        return tensor

    with torch.enable_grad(), capture_activations(model, points, record_node) as tensors:
        logits = model(model.create_dummy_input(2).requires_grad_())
    additions = defaultdict(set)  # by operand
    for node in iterate_ancestors(logits.grad_fn):
        for operand, _ in node.next_functions if node.name() == "AddBackward0" else ():
            additions[_skip_views(operand)].add(node)

    def is_residual(name: str) -> bool:
        source, target = HookPoint(name, is_input=True), HookPoint(name)
        if not {source, target} <= tensors.keys() or tensors[source].shape != tensors[target].shape:
            return False
        shortcuts = additions.get(_skip_views(nodes[source]))
        return bool(shortcuts and not shortcuts.isdisjoint(iterate_ancestors(nodes[target])))

    return _select_innermost(list(filter(is_residual, names)))


def find_shared_blocks(teacher: Classifier, student: Classifier) -> dict[HookPoint, HookPoint]:
    """The student's innermost blocks, each with the teacher's that has its position and shape.

    Only members of a sequence or of the root have a position.
    """
    student_modules = dict(student.network.named_modules())
    teacher_modules = dict(teacher.network.named_modules())

    def get_teacher_name(name: str) -> str | None:
        """Index i of n maps to index round(i · (m − 1) / (n − 1)) of m."""
        parent_name, separator, index = name.rpartition(".")
        own, other = student_modules[parent_name], teacher_modules.get(parent_name)
        if not isinstance(own, _SEQUENCE_TYPES):
            return None if parent_name else name
        own_count = len(list(own.children()))
        if not (index.isdecimal() and isinstance(other, _SEQUENCE_TYPES)) or own_count == len(
            other
        ):
            return name
        position = int(index) / (own_count - 1) if own_count > 1 else 1
        return f"{parent_name}{separator}{round(position * (len(other) - 1))}"

    pairs = {
        HookPoint(name): HookPoint(teacher_name)
        for name in _list_block_names(student.network)
        if (teacher_name := get_teacher_name(name)) and teacher_name in teacher_modules
    }
    teacher_shapes = trace_shapes(teacher, set(pairs.values()))
    shared_names = [
        block.layer
        for block, shape in trace_shapes(student, pairs).items()
        if len(shape) > 2 and teacher_shapes.get(pairs[block]) == shape
    ]
    return {block: pairs[block] for block in map(HookPoint, _select_innermost(shared_names))}


def _list_block_names(network: nn.Module) -> list[str]:
    """The modules that run at least two weighted layers."""

    def count_layers(name: str) -> int:
        modules = get_block_modules(network, name).values()
        return sum(isinstance(module, WEIGHTED_LAYER_TYPES) for module in modules)

    return [name for name, _ in network.named_modules() if name and count_layers(name) > 1]


def _select_innermost(names: list[str]) -> list[str]:
    return [name for name in names if not any(inner.startswith(f"{name}.") for inner in names)]


def _skip_views(node: Node | None) -> Node | None:
    while node is not None and node.name().startswith(_VIEW_NODES):
        node = node.next_functions[0][0]
    return node
