"""Predicts a pruned network's costs, and searches for each group's width."""

import copy
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Self

import numpy as np
from torch import Tensor

from dafl_core.compression.pruning_groups import PruningGroup
from dafl_core.models.classifier import Classifier
from dafl_core.models.hooks import HookPoint, list_layer_names, trace_shapes
from dafl_core.models.profiling import count_flops, count_parameters

_WIDE_GROUP_MULTIPLE = 8
_MIN_WIDTH_RATIO = 0.06
# The weights of FLOPs against parameters that the search tries, if both are limited.
_FLOP_WEIGHTS = (0.0, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 1.0)


class CostModel:
    """Costs are (FLOPs, parameters, latency), as fractions of the teacher's.

    A tensor's cost is proportional to its kept inputs times its kept outputs.
    """

    def __init__(
        self,
        teacher: Classifier,
        groups: list[PruningGroup],
        fixed_widths: Mapping[PruningGroup, int] | None = None,
    ) -> None:
        """Methods take the widths of `groups`. Other groups have `fixed_widths`, or are whole."""
        self.widths = np.array([group.width for group in groups], int)
        fixed_widths = fixed_widths or {}
        groups = [*groups, *fixed_widths]
        shapes = trace_shapes(teacher, map(HookPoint, list_layer_names(teacher)))
        names = {p: name.rpartition(".")[0] for name, p in teacher.network.named_parameters()}
        rows = {parameter: row for row, parameter in enumerate(names)}
        self._layer_names = list(names.values())
        # 2 FLOPs for each multiply-add, and each shape is that of 2 images.
        flops = [
            shapes[point].numel() * parameter[0].numel()
            if (point := HookPoint(name)) in shapes and parameter.ndim > 1
            else 0
            for parameter, name in names.items()
        ]
        flop_fractions = np.divide(flops, max(1, count_flops(teacher)))
        size_fractions = np.divide([p.numel() for p in names], count_parameters(teacher))
        self._costs = np.stack([flop_fractions, size_fractions, flop_fractions])
        self._removed_costs = np.zeros(3)
        # [(inputs, outputs), tensor, group]: the fraction of that side which is in the group.
        fractions = np.zeros((2, len(rows), len(groups)))
        for column, group in enumerate(groups):
            for dependency in group.dependencies:
                layer = teacher.network.get_submodule(dependency.layer)
                for parameter in layer.parameters(recurse=False):
                    if dependency.is_output or parameter.ndim > 1:
                        size = len(parameter)
                        if not dependency.is_output:
                            size = parameter.shape[1] * getattr(layer, "groups", 1)
                        fraction = min(1, len(dependency.layer_indices) / size)
                        fractions[int(dependency.is_output), rows[parameter], column] += fraction
        self._channel_fractions, fixed_fractions = np.split(fractions, [len(self.widths)], axis=2)
        self._fixed_pruned_fractions = fixed_fractions @ [
            1 - width / group.width for group, width in fixed_widths.items()
        ]

    def specialize(
        self, latency_fractions: Mapping[str, float], removed_layers: Collection[str]
    ) -> Self:
        """A copy without `removed_layers`. If no layer is timed, latency follows the FLOPs."""
        model = copy.copy(self)
        model._costs = costs = self._costs.copy()
        is_removed = [name in removed_layers for name in self._layer_names]
        model._removed_costs = costs[:, is_removed].sum(axis=1)
        if latency_fractions:
            costs[2] = (costs[0] > 0) * [latency_fractions.get(n, 0) for n in self._layer_names]
            model._removed_costs[2] = sum(latency_fractions.get(n, 0) for n in removed_layers)
        costs[:, is_removed] = 0
        return model

    def predict_costs(self, widths: np.ndarray) -> np.ndarray:
        inputs, outputs = self._compute_kept_fractions(widths)
        return np.asarray(1 - self._removed_costs - self._costs @ (1 - inputs * outputs))

    def compute_channel_costs(self, widths: np.ndarray) -> np.ndarray:
        """[3, groups]: the derivative of `predict_costs`."""
        other_sides = self._compute_kept_fractions(widths)[::-1, None]
        derivatives = ((self._costs * other_sides) @ self._channel_fractions).sum(axis=0)
        return np.asarray(derivatives / self.widths)

    def _compute_kept_fractions(self, widths: np.ndarray) -> np.ndarray:
        pruned_fractions = self._channel_fractions @ (1 - widths / self.widths)
        return np.asarray(1 - self._fixed_pruned_fractions - pruned_fractions)


class WidthSearch:
    """Narrows groups greedily, by summed squared error against the cost that is saved.

    Squaring spreads the error over the groups: the first-order curves underestimate deep pruning.
    """

    def __init__(
        self, groups: list[PruningGroup], error_curves: list[Tensor], width_multiple: int
    ) -> None:
        candidates = [list_candidate_widths(group, width_multiple) for group in groups]
        self._curves = [curve.cpu().double().numpy() for curve in error_curves]
        # One entry for each (group, candidate width).
        self._groups = np.repeat(range(len(groups)), list(map(len, candidates)))
        self._widths = np.concatenate(candidates)
        self._previous_widths = np.concatenate([np.append(0, w[:-1]) for w in candidates])
        pairs = zip(self._curves, candidates, strict=True)
        self._errors = np.concatenate([curve[widths] ** 2 for curve, widths in pairs])

    def get_errors(self, widths: np.ndarray) -> np.ndarray:
        return np.array([curve[width] for curve, width in zip(self._curves, widths, strict=True)])

    def iterate_widths(self, cost_model: CostModel, max_costs: np.ndarray) -> Iterator[np.ndarray]:
        """Paths from the teacher's widths, until they are within `max_costs` or at a minimum."""

        def is_within_limits(widths: np.ndarray) -> bool:
            return bool((cost_model.predict_costs(widths) <= max_costs).all())

        for flop_weight in _FLOP_WEIGHTS[: None if np.isfinite(max_costs).sum() > 1 else 1]:
            widths: np.ndarray | None = cost_model.widths
            while widths is not None and not is_within_limits(widths):
                yield widths
                is_exceeded = cost_model.predict_costs(widths) > max_costs
                weights = (
                    [flop_weight, 1 - flop_weight, 0] if is_exceeded.sum() > 1 else is_exceeded
                )
                channel_costs = np.asarray(weights) @ cost_model.compute_channel_costs(widths)
                widths = self.decrease_width(widths, channel_costs)
            while widths is not None:  # the limit that was met first may have slack
                yield widths
                widths = self.increase_width(widths, is_within_limits)

    def decrease_width(self, widths: np.ndarray, channel_costs: np.ndarray) -> np.ndarray | None:
        """One step toward the width of lowest error per cost. None if no step saves anything."""
        savings = channel_costs[self._groups] * (widths[self._groups] - self._widths)
        if not len(indices := np.flatnonzero(savings > 0)):
            return None
        error_to_saving_ratios = self._compute_error_increases(widths)[indices] / savings[indices]
        group_index = self._groups[indices[error_to_saving_ratios.argmin()]]
        return self._with_candidate(widths, indices[self._groups[indices] == group_index][-1])

    def increase_width(
        self, widths: np.ndarray, is_valid: Callable[[np.ndarray], bool]
    ) -> np.ndarray | None:
        """Restores the most valuable channels with which the widths stay valid, if any."""
        increases = self._compute_error_increases(widths)
        indices = np.flatnonzero((increases < 0) & (self._previous_widths == widths[self._groups]))
        order = indices[np.argsort(increases[indices], kind="stable")]
        return next(filter(is_valid, (self._with_candidate(widths, i) for i in order)), None)

    def _compute_error_increases(self, widths: np.ndarray) -> np.ndarray:
        return np.asarray(self._errors - self.get_errors(widths)[self._groups] ** 2)

    def _with_candidate(self, widths: np.ndarray, index: int) -> np.ndarray:
        widths = widths.copy()
        widths[self._groups[index]] = self._widths[index]
        return widths


def list_candidate_widths(group: PruningGroup, width_multiple: int) -> np.ndarray:
    """Ascending. A narrow group has finer steps, and a wide one coarser."""
    multiple = max(width_multiple, _WIDE_GROUP_MULTIPLE * (group.width // 256))
    step = math.lcm(
        group.block_count, min(multiple - multiple % width_multiple, max(1, group.width // 4))
    )
    widths = np.append(np.arange(step, group.width, step), group.width)
    return np.asarray(widths[widths >= _MIN_WIDTH_RATIO * group.width])
