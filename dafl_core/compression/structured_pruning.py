"""Channel pruning: a narrower copy of a network that keeps its most important channels."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dafl_core.compression.channel_ranking import (
    GroupSensitivity,
    measure_error_curves,
    rank_groups,
)
from dafl_core.compression.pruning_groups import LayerDependency, PruningGroup, find_pruning_groups
from dafl_core.compression.reconstruction import reconstruct_input_weights, refit_layers
from dafl_core.compression.verification import matches_masked_teacher
from dafl_core.compression.width_allocation import CostModel
from dafl_core.config.limits import HALF_FLOP_RATIO
from dafl_core.config.recipes import SearchConfig
from dafl_core.errors import DaflError
from dafl_core.models.classifier import Classifier

type Widths = dict[PruningGroup, int]
# Iterates over items while it reports progress. It may end early, after the first.
type Tracker = Callable[[Sequence[Any]], Iterable[Any]]

# At width ratio r, a student has at most r times this factor of the teacher's parameters.
_PARAMETER_TOLERANCE = 1.1
_RATIO_STEP = 0.05
# If the ratio itself saves too little, it is lowered by up to this factor.
_MIN_RATIO_FACTOR = 0.4
_MAX_MEASURED_WIDTH = 4096
_BATCH_PIXELS = 2**17


@dataclass(frozen=True)
class ChannelRanking:
    """The groups that were measured on `images`, each with its error at every width."""

    teacher: Classifier
    images: Tensor
    sensitivities: list[GroupSensitivity]
    error_curves: list[Tensor]
    refits_layers: bool

    @property
    def groups(self) -> list[PruningGroup]:
        return [sensitivity.group for sensitivity in self.sensitivities]

    def create_student(
        self, widths: Sequence[int], other_widths: Widths | None = None
    ) -> Classifier:
        """`widths` are of `groups`. The layers that read removed channels are reconstructed."""
        teacher = self.teacher
        all_widths = dict(zip(self.groups, widths, strict=True)) | (other_widths or {})
        student = _require_student(_prune_groups(teacher, all_widths, self.sensitivities))
        if self.refits_layers:
            refit_layers(teacher, student, _list_kept_outputs(teacher, all_widths), self.images)
        return student


def rank_teacher(
    teacher: Classifier,
    groups: list[PruningGroup],
    images: Tensor,
    config: SearchConfig,
    track: Tracker = iter,
) -> ChannelRanking:
    """With `config.allocates_widths`, the error curves take half of `images`."""
    batch_size = max(1, _BATCH_PIXELS // images.shape[2:].numel())
    first, *others = (
        track(part.split(batch_size) if groups else ())
        for part in images.chunk(1 + config.allocates_widths)
    )
    sensitivities = rank_groups(
        teacher, groups, first, uses_forward_selection=config.uses_forward_selection
    )
    curves = measure_error_curves(teacher, sensitivities, others[0]) if others else []
    return ChannelRanking(teacher, images, sensitivities, curves, config.refits_layers)


def list_inner_groups(teacher: Classifier) -> list[PruningGroup]:
    """The measurable groups outside residual connections. Empty if the teacher cannot be traced."""
    try:
        groups = find_pruning_groups(teacher)
    except DaflError:
        return []
    groups = [group for group in groups if is_measurable(group) and not group.is_coupled]
    return _find_prunable_groups(teacher, groups, 0.5)


@dataclass(frozen=True)
class PruningPlan:
    """The groups that can be pruned, with uniform widths that satisfy `max_costs`."""

    teacher: Classifier
    widths: Widths
    max_costs: np.ndarray  # as CostModel.predict_costs returns them

    def create_student(self) -> Classifier:
        """Ranks channels by their weights, and copies the kept ones unchanged."""
        return _require_student(_prune_groups(self.teacher, self.widths))


def plan_pruning(teacher: Classifier, ratio: float, *, limits_flops: bool = False) -> PruningPlan:
    """Keeps `ratio` of each uncoupled group, and narrows coupled groups only as far as needed.

    With `limits_flops`, the student has at most HALF_FLOP_RATIO of the FLOPs if that is possible.
    """
    all_groups = find_pruning_groups(teacher)
    cost_model = CostModel(teacher, all_groups)

    @cache
    def get_prunable_groups(is_coupled: bool) -> list[PruningGroup]:
        candidates = [group for group in all_groups if group.is_coupled == is_coupled]
        return _find_prunable_groups(teacher, candidates, ratio)

    factors = np.arange(1, _MIN_RATIO_FACTOR - 1e-6, -_RATIO_STEP)
    ratio_pairs = [(ratio, coupled_ratio) for coupled_ratio in np.arange(1, ratio, -_RATIO_STEP)]
    ratio_pairs += [(factor * ratio, factor * ratio) for factor in factors]
    for max_flop_ratio in [HALF_FLOP_RATIO] * limits_flops + [np.inf]:
        max_costs = np.array([max_flop_ratio, ratio * _PARAMETER_TOLERANCE, np.inf])
        for free_ratio, coupled_ratio in ratio_pairs:
            widths = _scale_widths(get_prunable_groups(False), free_ratio)
            if coupled_ratio < 1:
                widths |= _scale_widths(get_prunable_groups(True), coupled_ratio)
            all_widths = np.array([widths.get(group, group.width) for group in all_groups])
            if (cost_model.predict_costs(all_widths) <= max_costs).all():
                return PruningPlan(teacher, widths, max_costs)
    raise DaflError(
        t"The teacher cannot be pruned to width ratio {ratio:g}: most of its widths are fixed by "
        t"its input, its output, attention or constants in `forward`. "
        t"Name an architecture with --student: NAME or FILE.py:FACTORY."
    )


def is_measurable(group: PruningGroup) -> bool:
    return bool(group.consumers) and group.width <= _MAX_MEASURED_WIDTH


def _scale_widths(groups: list[PruningGroup], ratio: float) -> Widths:
    return {group: group.scale_width(ratio) for group in groups}


def _find_prunable_groups(
    teacher: Classifier, groups: list[PruningGroup], ratio: float
) -> list[PruningGroup]:
    """The groups whose pruning neither breaks `forward` nor permutes channels, by bisection."""
    if not groups:
        return []
    widths = _scale_widths(groups, ratio)
    student = _prune_groups(teacher, widths)
    if student and matches_masked_teacher(teacher, student, _list_removals(widths)):
        return groups
    if len(groups) == 1:
        return []
    midpoint = len(groups) // 2
    return [
        *_find_prunable_groups(teacher, groups[:midpoint], ratio),
        *_find_prunable_groups(teacher, groups[midpoint:], ratio),
    ]


def _list_removals(widths: Widths) -> list[tuple[LayerDependency, Tensor]]:
    """Each dependency, with the indices that it loses."""
    removals = []
    for group, width in widths.items():
        for dependency in group.dependencies:
            is_removed = torch.isin(dependency.channel_indices, group.ranking[width:])
            removals.append((dependency, dependency.layer_indices[is_removed]))
    return removals


def _list_kept_outputs(teacher: Classifier, widths: Widths) -> dict[str, Tensor]:
    """For each layer that loses inputs, a mask of the outputs that it keeps."""
    names = [name for group, w in widths.items() if w < group.width for name in group.consumers]
    weights = {name: teacher.network.get_parameter(f"{name}.weight") for name in names}
    masks = {
        name: weight.new_ones(len(weight), dtype=torch.bool) for name, weight in weights.items()
    }
    for dependency, indices in _list_removals(widths):
        if dependency.is_output and dependency.layer in masks:
            masks[dependency.layer][indices] = False
    return masks


def _prune_groups(
    teacher: Classifier, widths: Widths, sensitivities: Iterable[GroupSensitivity] = ()
) -> Classifier | None:
    """None if the pruned network fails to run, or has a different class count."""
    network = copy.deepcopy(teacher.network)
    for sensitivity in sensitivities:
        group = sensitivity.group
        if widths[group] == group.width:
            continue
        consumers = zip(group.consumers.items(), sensitivity.second_moments, strict=True)
        for (name, indices), moments in consumers:
            if getattr(layer := network.get_submodule(name), "groups", 1) == 1:
                reconstruct_input_weights(layer, indices, moments, group.ranking[: widths[group]])
    # Each side of a layer is pruned once, because indices after a concatenation shift each time.
    removed_indices = defaultdict(set)
    for dependency, indices in _list_removals(widths):
        removed_indices[dependency.layer, dependency.prune].update(indices.tolist())
    try:
        for (layer_name, prune), index_set in removed_indices.items():
            prune(network.get_submodule(layer_name), sorted(index_set))
        student = teacher.wrap_network(network)
    except DaflError, RuntimeError, IndexError, AssertionError:
        return None
    return student if student.class_count == teacher.class_count else None


def _require_student(student: Classifier | None) -> Classifier:
    if student is None:
        raise DaflError(
            "The pruned network does not run, because `forward` requires particular widths. "
            "Name an architecture with --student: NAME or FILE.py:FACTORY."
        )
    return student.requires_grad_()
