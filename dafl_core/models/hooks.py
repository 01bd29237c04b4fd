"""Activation capture and layer queries. Forward hooks leave the user's network unmodified."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from dafl_core.errors import DaflError, format_truncated_list
from dafl_core.models.classifier import Classifier

WEIGHTED_LAYER_TYPES = (nn.Conv2d, nn.Linear)


@dataclass(frozen=True)
class HookPoint:
    """The input or the output of a named layer."""

    layer: str
    is_input: bool = False


@contextmanager
def capture_activations(
    model: Classifier,
    hook_points: Iterable[HookPoint],
    transform: Callable[[HookPoint, Tensor], Tensor] | None = None,
) -> Iterator[dict[HookPoint, Tensor]]:
    """Yields a dict that each forward pass fills, in execution order.

    `transform` runs before a later in-place operation can modify the activation, and its result
    is stored instead.
    """
    activations: dict[HookPoint, Tensor] = {}

    def store_activation(
        point: HookPoint, _module: nn.Module, inputs: tuple[Any, ...], output: Any = None
    ) -> None:
        activation = inputs[0] if point.is_input and inputs else output
        if isinstance(activation, Tensor):
            activations[point] = transform(point, activation) if transform else activation

    with ExitStack() as handles:
        for point in hook_points:
            layer = model.network.get_submodule(point.layer)
            register_hook = (
                layer.register_forward_pre_hook if point.is_input else layer.register_forward_hook
            )
            handles.enter_context(register_hook(partial(store_activation, point)))
        yield activations


def move_channels_last(layer: nn.Module, tensor: Tensor) -> Tensor:
    """`tensor` is an input or an output of a Conv2d or a Linear `layer`."""
    return tensor.movedim(1, -1) if isinstance(layer, nn.Conv2d) else tensor


def list_layer_names(
    model: Classifier, layer_types: type | tuple[type, ...] = WEIGHTED_LAYER_TYPES
) -> list[str]:
    return [name for name, layer in model.network.named_modules() if isinstance(layer, layer_types)]


def trace_shapes(
    model: Classifier, hook_points: Iterable[HookPoint]
) -> dict[HookPoint, torch.Size]:
    """The shape at each hook point that a forward pass reaches, in execution order."""
    with torch.no_grad(), capture_activations(model, hook_points) as activations:
        model(model.create_dummy_input(2))
    return {point: activation.shape for point, activation in activations.items()}


def list_batch_norm_inputs(model: Classifier) -> list[HookPoint]:
    """The inputs of the BatchNorm layers that have running statistics."""
    return [
        HookPoint(name, is_input=True)
        for name, layer in model.network.named_modules()
        if isinstance(layer, _BatchNorm) and layer.running_mean is not None
    ]


def find_feature_layer(model: Classifier, layer_name: str | None = None) -> HookPoint:
    """The activation loss's target: `layer_name`'s output, or the fully connected head's input."""
    if layer_name is not None:
        names = [name for name in list_layer_names(model, nn.Module) if name]
        if layer_name not in names or not trace_shapes(model, [HookPoint(layer_name)]):
            raise DaflError(
                t"--features: expected a layer that the teacher executes; got {layer_name!r}. "
                t"Its last layers are {format_truncated_list(reversed(names))}."
            )
        return HookPoint(layer_name)
    shapes = trace_shapes(
        model, (HookPoint(name, is_input=True) for name in list_layer_names(model))
    )
    if not shapes:
        raise DaflError("The teacher has no Conv2d or Linear layer. Name a layer with --features.")
    points, convolution_names = list(shapes), list_layer_names(model, nn.Conv2d)
    last_convolution_index = max(
        (index for index, point in enumerate(points) if point.layer in convolution_names),
        default=len(points),
    )
    # A transformer's inner linear layers take tokens, [N, T, C], and are not part of its head.
    head_points = points[last_convolution_index + 1 :]
    return next((point for point in head_points if len(shapes[point]) == 2), points[-1])
