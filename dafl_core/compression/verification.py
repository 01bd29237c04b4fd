"""Checks numerically that a pruned network's remaining channels are connected as before."""

import copy
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from dafl_core.compression.grouped_layers import create_input_mask, view_by_input_channel
from dafl_core.compression.pruning_groups import LayerDependency
from dafl_core.models.classifier import Classifier
from dafl_core.models.hooks import WEIGHTED_LAYER_TYPES

_RELATIVE_TOLERANCE = 1e-3
# These normalize across channels, so removing any channel changes the others.
_CROSS_CHANNEL_TYPES = (nn.LayerNorm, nn.GroupNorm)


@torch.no_grad()
def matches_masked_teacher(
    teacher: Classifier, student: Classifier, removals: list[tuple[LayerDependency, Tensor]]
) -> bool:
    """True if `student` equals the teacher with the removed inputs of each layer set to zero.

    A dependency graph misses a channel shuffle, a slice or a reshape into attention heads, and the
    pruned network may then run with its channels permuted.
    """
    masked_teacher = copy.deepcopy(teacher)
    bypassed_names = set()
    for dependency, indices in removals:
        layer = masked_teacher.network.get_submodule(dependency.layer)
        if isinstance(layer, _CROSS_CHANNEL_TYPES):
            bypassed_names.add(dependency.layer)
        elif not dependency.is_output and isinstance(layer, WEIGHTED_LAYER_TYPES):
            view_by_input_channel(layer)[create_input_mask(layer, indices)] = 0
    generator = torch.Generator().manual_seed(0)
    images = torch.rand(2, *teacher.input_shape, generator=generator).to(teacher.device)
    expected, actual = (
        _compute_logits(model, images, bypassed_names) for model in (masked_teacher, student)
    )
    return bool((actual - expected).abs().max() <= _RELATIVE_TOLERANCE * expected.abs().max())


def _compute_logits(model: Classifier, images: Tensor, bypassed_names: set[str]) -> Tensor:
    with ExitStack() as stack:
        # TF32 convolutions, the default on CUDA, are less precise than the tolerance.
        stack.enter_context(torch.backends.cudnn.flags(enabled=False))
        for name in bypassed_names:
            layer = model.network.get_submodule(name)
            stack.enter_context(layer.register_forward_hook(lambda _, inputs, __: inputs[0].tanh()))
        logits: Tensor = model(images)
    return logits
