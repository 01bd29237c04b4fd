"""Finds the class scores in a network's output."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node

from dafl_core.errors import DaflError

_SCORE_KEYS = ("logits", "logit", "out", "output", "scores")
# Parts of autograd node names.
_RESHAPE_NODES = ("view", "squeeze", "select", "transpose", "clone")
_HEAD_SUFFIX_NODES = (*_RESHAPE_NODES, "softmax", "sigmoid", "expbackward", "mulbackward")
_LAYER_NODES = ("mmbackward", "convolution")


def get_outputs(output: Any) -> dict[str, Tensor]:
    """The floating-point tensors in a tensor, a tuple or a dict, by index or key."""
    if isinstance(output, Tensor):
        return {"": output}
    items = output.items() if isinstance(output, Mapping) else enumerate(output)
    return {
        str(key): value
        for key, value in items
        if isinstance(value, Tensor) and value.ndim > 0 and value.is_floating_point()
    }


def select_output(outputs: dict[str, Tensor], stated: str | None, class_count: int | None) -> str:
    """The key of the class scores. `outputs` must have an autograd graph."""
    if len(outputs) == 1:
        return next(iter(outputs))
    if stated in outputs:
        return stated
    widths = {key: tensor.shape[1:].numel() for key, tensor in outputs.items()}
    if stated is None:
        if named_keys := [key for key in _SCORE_KEYS if key in outputs]:
            return named_keys[0]
        keys = [key for key in outputs if max(widths[key], 2) == class_count] or list(outputs)
        # Class scores come straight from a layer, and an embedding feeds the layer that gives them.
        heads = [
            key
            for key in keys
            if _has_source_operator(outputs[key], _LAYER_NODES, _HEAD_SUFFIX_NODES)
        ]
        embeddings = [
            key
            for key in heads
            if any(
                widths[other] != widths[key] and _is_autograd_ancestor(outputs[key], outputs[other])
                for other in heads
            )
        ]
        heads = [key for key in heads if key not in embeddings]
        if len({widths[key] for key in heads}) <= 1:
            return min(heads or keys, key=widths.__getitem__)
    choices = ", ".join(f"{key} ({width})" for key, width in widths.items())
    raise DaflError(
        t"--output: say which of the model's outputs holds the class scores. Their positions and "
        t"widths are {choices}."
    )


def _has_source_operator(
    tensor: Tensor, names: tuple[str, ...], skipped_names: tuple[str, ...]
) -> bool:
    node = tensor.grad_fn
    while node is not None and any(name in node.name().lower() for name in skipped_names):
        node = node.next_functions[0][0]
    return node is not None and any(name in node.name().lower() for name in names)


def _is_autograd_ancestor(source: Tensor, target: Tensor) -> bool:
    return any(node is source.grad_fn for node in iterate_ancestors(target.grad_fn))


def iterate_ancestors(root: Node | None) -> Iterator[Node]:
    """`root`, and every autograd node from which it is computed."""
    pending, visited = [root], set()
    while pending:
        if (node := pending.pop()) is not None and node not in visited:
            visited.add(node)
            pending += [parent for parent, _ in node.next_functions]
            yield node
