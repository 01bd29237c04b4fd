"""Finds the channel groups that must be pruned together, and ranks their channels."""

import copy
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch_pruning
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from dafl_core.compression.grouped_layers import (
    count_channel_blocks,
    is_grouped_convolution,
    prune_grouped_inputs,
    view_by_input_channel,
)
from dafl_core.errors import DaflError, summarize_exception
from dafl_core.models.classifier import Classifier
from dafl_core.models.hooks import WEIGHTED_LAYER_TYPES, HookPoint, list_layer_names, trace_shapes

_SPLIT_FUNCTIONS = (torch.roll, torch.chunk, Tensor.chunk, torch.split, Tensor.split)
_RESHAPE_FUNCTIONS = (Tensor.view, Tensor.reshape, torch.reshape)


@dataclass(frozen=True, kw_only=True)
class LayerDependency:
    """The input or output indices of one layer that belong to a group."""

    layer: str
    prune: Callable[[nn.Module, list[int]], object]
    is_output: bool
    layer_indices: Tensor
    channel_indices: Tensor  # the group's channel at each of `layer_indices`


@dataclass(frozen=True, kw_only=True, eq=False)
class PruningGroup:
    """Channels that are kept or removed together in several layers."""

    dependencies: list[LayerDependency]
    # Channel indices, most important first. Consecutive entries come from different blocks.
    ranking: Tensor
    is_coupled: bool  # several layers produce it, as in a residual connection
    # By name, the layers that read every channel, and their input indices [channels, positions].
    # A flattened channel has several positions.
    consumers: dict[str, Tensor]
    block_count: int  # contiguous blocks of channels that must keep equal widths

    @property
    def width(self) -> int:
        return len(self.ranking)

    def scale_width(self, ratio: float) -> int:
        return self.block_count * max(1, round(self.width // self.block_count * ratio))

    def with_ranking(self, ranking: Tensor) -> Self:
        """Interleaves the blocks, so that any valid width is a prefix of the ranking."""
        block_order = (ranking // (self.width // self.block_count)).argsort(stable=True)
        return replace(self, ranking=ranking[block_order].view(self.block_count, -1).T.flatten())


def find_pruning_groups(teacher: Classifier) -> list[PruningGroup]:
    """All groups except the class scores, in layer order and ranked by weight magnitude."""
    traced = copy.deepcopy(teacher).requires_grad_()
    names = {layer: name for name, layer in traced.network.named_modules()}
    try:
        with warnings.catch_warnings(action="ignore"), torch.enable_grad():
            graph = torch_pruning.DependencyGraph().build_dependency(
                traced, traced.create_dummy_input(2), _forward_with_detach, verbose=False
            )
            graph_groups = list(graph.get_all_groups())
    except Exception as error:
        raise DaflError(
            t"The teacher's layers cannot be traced ({summarize_exception(error)}). "
            t"Name an architecture with --student: NAME or FILE.py:FACTORY."
        ) from error
    groups = [
        [
            LayerDependency(
                layer=names[item.dep.target.module],
                is_output=(is_output := graph.is_out_channel_pruning_fn(item.dep.handler)),
                prune=prune_grouped_inputs
                if is_grouped_convolution(item.dep.target.module) and not is_output
                else item.dep.handler,
                layer_indices=torch.tensor(item.idxs, device=teacher.device),
                channel_indices=torch.tensor(item.root_idxs, device=teacher.device),
            )
            for item in group
            if isinstance(item.dep.target.module, nn.Module) and item.dep.target.module in names
        ]
        for group in graph_groups
    ]
    # The graph's order depends on memory addresses; the result must be deterministic.
    layer_order = list(names.values())
    groups.sort(
        key=lambda group: min(layer_order.index(item.layer) for item in group if item.is_output)
    )
    shapes = trace_shapes(teacher, map(HookPoint, list_layer_names(teacher)))
    # Channels that no layer consumes are the class scores.
    return [
        _create_group(teacher.network, dependencies, shapes)
        for dependencies in groups
        if not all(dependency.is_output for dependency in dependencies)
    ]


class _DetachMode(TorchFunctionMode):
    """Cuts the autograd graph where channels are split or shuffled, or windows or heads are formed.

    Torch-Pruning fails or does not terminate there. A group that reaches a cut is incomplete, so
    it fails the checks and is left whole.
    """

    def __init__(self) -> None:
        super().__init__()
        self.detached_tensors: list[Tensor] = []

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        output = func(*args, **(kwargs or {}))
        is_shuffle = func in _RESHAPE_FUNCTIONS and output.ndim > 4
        if not (is_shuffle or func in _SPLIT_FUNCTIONS) or not args[0].requires_grad:
            return output
        self.detached_tensors.append(args[0])
        return func(args[0].detach(), *args[1:], **(kwargs or {}))


def _forward_with_detach(model: Classifier, images: Tensor) -> list[Tensor]:
    """Also returns the tensors before each cut, so that the layers behind them are traced."""
    with _DetachMode() as cutter:
        return [model(images), *cutter.detached_tensors]


def _create_group(
    network: nn.Module,
    dependencies: list[LayerDependency],
    output_shapes: dict[HookPoint, torch.Size],
) -> PruningGroup:
    """A channel's importance is its squared output scale times its consumers' squared weights."""
    root_indices = dependencies[0].channel_indices
    width = int(root_indices.max()) + 1
    # Sums of squared weights for each channel.
    producer_sums, scale_sums, consumer_sums = torch.zeros(3, width, device=root_indices.device)
    producer_shapes, consumers = [], {}
    for dependency in dependencies:
        layer = network.get_submodule(dependency.layer)
        if isinstance(layer, _BatchNorm | nn.GroupNorm) and layer.affine:
            # After normalization, a channel's magnitude depends only on the scale parameter.
            sums, squares = scale_sums, layer.weight.square()
        elif isinstance(layer, WEIGHTED_LAYER_TYPES) and not _is_depthwise(layer):
            by_input = view_by_input_channel(layer).flatten(0, 1)
            weight = layer.weight if dependency.is_output else by_input
            sums = producer_sums if dependency.is_output else consumer_sums
            squares = weight.flatten(1).square().sum(1)
            shape = output_shapes.get(HookPoint(dependency.layer))
            if dependency.is_output:
                producer_shapes.append(shape or torch.Size())
            elif (
                shape
                and (indices := _arrange_input_indices(dependency, width, len(squares))) is not None
            ):
                consumers[dependency.layer] = indices
        else:
            continue
        in_range = dependency.layer_indices < len(squares)
        sums.index_add_(
            0,
            dependency.channel_indices[in_range],
            squares.detach()[dependency.layer_indices[in_range]],
        )
    importance = (scale_sums if scale_sums.any() else producer_sums) * consumer_sums
    block_count = math.lcm(
        *(count_channel_blocks(network.get_submodule(item.layer)) for item in dependencies)
    )
    # A squeeze-and-excitation gate has one position, and only scales another producer's channels.
    spatial_count = sum(shape[2:].numel() > 1 for shape in producer_shapes)
    ranking = importance.argsort(descending=True, stable=True)
    return PruningGroup(
        # If the blocks do not divide the group, as after a concatenation, no channel is removed.
        block_count=width if width % block_count else block_count,
        dependencies=dependencies,
        ranking=ranking,
        is_coupled=(spatial_count or len(producer_shapes)) > 1,
        consumers=consumers,
    ).with_ranking(ranking)


def _arrange_input_indices(
    dependency: LayerDependency, width: int, input_count: int
) -> Tensor | None:
    """[channels, positions], or None if the layer does not read all channels equally often."""
    channels, indices = dependency.channel_indices, dependency.layer_indices
    if len(channels.bincount(minlength=width).unique()) > 1 or indices.max() >= input_count:
        return None
    return indices[(channels * (indices.max() + 1) + indices).argsort()].view(width, -1)


def _is_depthwise(layer: nn.Module) -> bool:
    return getattr(layer, "groups", 1) > 1 and not is_grouped_convolution(layer)
