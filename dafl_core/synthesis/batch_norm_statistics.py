"""The distance between a batch's statistics and the teacher's BatchNorm running statistics."""

from contextlib import AbstractContextManager

import torch
from torch import Tensor

from dafl_core.losses import compute_batch_norm_loss
from dafl_core.models.classifier import Classifier
from dafl_core.models.hooks import HookPoint, capture_activations, list_batch_norm_inputs


def capture_batch_norm_losses(
    teacher: Classifier,
) -> AbstractContextManager[dict[HookPoint, Tensor]]:
    """Yields a dict that each forward pass fills with one loss for each BatchNorm layer."""

    def compute_layer_loss(hook_point: HookPoint, inputs: Tensor) -> Tensor:
        layer = teacher.network.get_submodule(hook_point.layer)
        return compute_batch_norm_loss(
            inputs, layer.get_buffer("running_mean"), layer.get_buffer("running_var")
        )

    return capture_activations(teacher, list_batch_norm_inputs(teacher), compute_layer_loss)


def average_layer_losses(
    layer_losses: dict[HookPoint, Tensor], first_layer_weight_ratio: float = 1.0
) -> Tensor:
    """The weights fall geometrically, by `first_layer_weight_ratio` from first to last layer."""
    losses = torch.stack(list(layer_losses.values()))
    weights = first_layer_weight_ratio ** torch.linspace(1, 0, len(losses), device=losses.device)
    return (losses * weights).sum() / weights.sum()
