"""Pruning of layers whose channels form equal blocks: grouped convolutions and GroupNorm."""

from typing import TypeGuard

import torch
from torch import Tensor, nn


def count_channel_blocks(layer: nn.Module) -> int:
    """The number of contiguous blocks that must each keep the same number of channels."""
    if isinstance(layer, nn.GroupNorm):
        return layer.num_groups
    return layer.groups if is_grouped_convolution(layer) else 1


def is_grouped_convolution(layer: nn.Module) -> TypeGuard[nn.Conv2d]:
    """False for a depthwise convolution, from which whole groups are removed."""
    return isinstance(layer, nn.Conv2d) and 1 < layer.groups != layer.out_channels


def view_by_input_channel(layer: nn.Conv2d | nn.Linear) -> Tensor:
    """The weight as [groups, inputs in a group, outputs in a group, ...], sharing its memory."""
    by_group: Tensor = layer.weight.detach().unflatten(0, (getattr(layer, "groups", 1), -1))
    return by_group.transpose(1, 2)


def create_input_mask(layer: nn.Conv2d | nn.Linear, indices: Tensor | list[int]) -> Tensor:
    """[groups, inputs in a group]: True at the input channels `indices`."""
    shape = view_by_input_channel(layer).shape[:2]
    mask = torch.zeros(shape.numel(), dtype=torch.bool, device=layer.weight.device)
    mask[indices] = True
    return mask.view(shape)


def prune_grouped_inputs(layer: nn.Module, indices: list[int]) -> None:
    """Torch-Pruning applies the first group's indices to every group, wrongly for the rest."""
    assert isinstance(layer, nn.Conv2d)
    is_kept = ~create_input_mask(layer, indices)
    weight = view_by_input_channel(layer)[is_kept].unflatten(0, (layer.groups, -1))
    layer.weight = nn.Parameter(weight.transpose(1, 2).flatten(0, 1).contiguous())
    layer.in_channels = int(is_kept.sum())
