"""Least-squares repair of the layers that read pruned channels."""

from collections import Counter
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from dafl_core.models.classifier import Classifier
from dafl_core.models.device import to_highest_precision
from dafl_core.models.hooks import HookPoint, capture_activations, move_channels_last

_RIDGE_COEFFICIENT = 0.02
# A regression samples this many rows for each unknown. With fewer, its penalty grows.
_ROWS_PER_UNKNOWN = 16
_MIN_ROW_COUNT = 8192
_MAX_FAN_IN = 2048


@torch.no_grad()
def reconstruct_input_weights(
    layer: nn.Module, input_indices: Tensor, second_moments: Tensor, kept_channels: Tensor
) -> None:
    """Makes `layer` read the least-squares estimate of all channels from `kept_channels`.

    The estimate has no intercept, so it also holds in a convolution's zero padding.
    """
    kept_rows = second_moments[kept_channels]  # [kept, channels]
    coefficients = torch.linalg.solve(kept_rows[:, kept_channels], kept_rows).float()
    weight = layer.get_parameter("weight")
    weight[:, input_indices[kept_channels]] = torch.einsum(
        "oc...,kc->ok...", weight[:, input_indices], coefficients
    )


@torch.no_grad()
def refit_layers(
    teacher: Classifier, student: Classifier, kept_outputs: dict[str, Tensor], images: Tensor
) -> None:
    """Regresses the teacher's output of each named layer on the student's own input to it.

    It takes one forward pass, so each layer also corrects the error of those before it.
    """
    layers = {name: student.network.get_submodule(name) for name in kept_outputs}
    points = [HookPoint(name) for name, layer in layers.items() if _is_refittable(layer)]
    call_counts: Counter[HookPoint] = Counter()

    def select_targets(point: HookPoint, output: Tensor) -> Tensor:
        call_counts[point] += 1
        return move_channels_last(layers[point.layer], output)[..., kept_outputs[point.layer]]

    with capture_activations(teacher, points, select_targets) as targets:
        teacher(images)

    def refit_layer(
        point: HookPoint, layer: nn.Module, arguments: tuple[Tensor, ...], output: Tensor
    ) -> Tensor:
        # A layer that runs several times has only the target of its last call.
        if call_counts[point] > 1:
            return output
        _reduce_error(layer, arguments[0], targets.pop(point) - move_channels_last(layer, output))
        refitted_output: Tensor = layer.forward(*arguments)
        return refitted_output

    with ExitStack() as stack:
        for point in points:
            hook = partial(refit_layer, point)
            stack.enter_context(layers[point.layer].register_forward_hook(hook))
        student(images)


def _is_refittable(layer: nn.Module) -> bool:
    if isinstance(layer, nn.Conv2d) and (layer.groups > 1 or layer.padding_mode != "zeros"):
        return False
    # A subclass may pad its input or standardize its weights.
    is_plain = type(layer) in (nn.Conv2d, nn.Linear)
    return is_plain and layer.get_parameter("weight")[0].numel() <= _MAX_FAN_IN


def _reduce_error(layer: nn.Module, inputs: Tensor, errors: Tensor) -> None:
    """Ridge regression of `errors` [..., outputs] on the layer's input, added to its weights."""
    weight, bias = layer.get_parameter("weight"), layer.bias
    if isinstance(layer, nn.Conv2d):
        inputs = _view_patches(layer, inputs)
    min_row_count = _ROWS_PER_UNKNOWN * weight[0].numel()
    position_shape = errors.shape[:-1]
    order = torch.randperm(position_shape.numel(), device=errors.device)
    positions = torch.unravel_index(order[: max(_MIN_ROW_COUNT, min_row_count)], position_shape)
    rows, errors = inputs[positions].flatten(1), errors[positions]
    if isinstance(bias, Tensor):
        mean = rows.mean(dim=0)
        rows -= mean
    gram = to_highest_precision(rows.T @ rows)
    coefficient = _RIDGE_COEFFICIENT * max(1, min_row_count / len(rows))
    gram.diagonal().add_(coefficient * gram.diagonal().mean() + 1e-30)
    factor = torch.linalg.cholesky(gram)
    change = torch.cholesky_solve(to_highest_precision(rows.T @ errors), factor).float().T
    weight.add_(change.reshape(weight.shape))
    if isinstance(bias, Tensor):
        bias.add_(errors.mean(dim=0) - change @ mean)


def _view_patches(layer: nn.Conv2d, inputs: Tensor) -> Tensor:
    """[N, output height, output width, C, kernel height, kernel width]."""
    patches = functional.pad(inputs, layer._reversed_padding_repeated_twice)
    for axis in (0, 1):
        dilation = layer.dilation[axis]
        span = dilation * (layer.kernel_size[axis] - 1) + 1
        patches = patches.unfold(2 + axis, span, layer.stride[axis])[..., ::dilation]
    return patches.movedim(1, 3)
