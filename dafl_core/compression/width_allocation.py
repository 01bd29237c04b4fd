"""Predicts a pruned network's FLOPs and parameters, and chooses each group's width."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np
from torch import Tensor

from dafl_core.compression.pruning_groups import PruningGroup
from dafl_core.models.classifier import Classifier
from dafl_core.models.hooks import HookPoint, list_layer_names, trace_shapes
from dafl_core.models.profiling import count_flops, count_parameters

# The float32 lanes of an AVX2 register. Kernels pad other widths, which saves no time.
_WIDTH_MULTIPLE = 8
_MIN_WIDTH_RATIO = 0.06
# The weights of FLOPs against parameters that the search tries.
_FLOP_WEIGHTS = (0.0, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 1.0)


class CostModel:
    """Costs are (FLOPs, parameters), as fractions of the teacher's.

    A tensor's cost is proportional to its kept inputs times its kept outputs.
    """

    def __init__(
        self,
        teacher: Classifier,
        groups: list[PruningGroup],
        fixed_widths: Mapping[PruningGroup, int] | None = None,
    ) -> None:
        """Methods take the widths of `groups`. Other groups have `fixed_widths`, or are whole."""
        self.widths = np.array([group.width for group in groups])
        fixed_widths = fixed_widths or {}
        groups = [*groups, *fixed_widths]
        shapes = trace_shapes(teacher, map(HookPoint, list_layer_names(teacher)))
        rows = {parameter: row for row, parameter in enumerate(teacher.parameters())}
        costs = np.zeros((2, len(rows)))
        self._matrix_rows: dict[str, int] = {}  # by layer name
        # [(inputs, outputs), tensor, group]: the fraction of that side which is in the group.
        self._shares = np.zeros((2, len(rows), len(groups)))
        for column, group in enumerate(groups):
            for dependency in group.dependencies:
                layer = teacher.network.get_submodule(dependency.layer)
                shape = shapes.get(HookPoint(dependency.layer))
                for parameter in layer.parameters(recurse=False):
                    row, is_matrix = rows[parameter], parameter.ndim > 1
                    costs[1, row] = parameter.numel()
                    if shape and is_matrix:
                        # 2 FLOPs for each multiply-add, and `shape` is that of 2 images.
                        costs[0, row] = shape.numel() * parameter[0].numel()
                        self._matrix_rows[dependency.layer] = row
                    if dependency.is_output or is_matrix:
                        size = len(parameter)
                        if not dependency.is_output:
                            size = parameter.shape[1] * getattr(layer, "groups", 1)
                        share = min(1, len(dependency.layer_indices) / size)
                        self._shares[int(dependency.is_output), row, column] += share
        self._shares, fixed_shares = np.split(self._shares, [len(self.widths)], axis=2)
        self._fixed_cuts = fixed_shares @ [1 - w / group.width for group, w in fixed_widths.items()]
        self._costs = costs / [[max(1, count_flops(teacher))], [count_parameters(teacher)]]

    def set_layer_costs(self, costs: Mapping[str, float]) -> None:
        """Replaces the FLOPs with each layer's fraction of another cost, such as latency."""
        for name, row in self._matrix_rows.items():
            self._costs[0, row] = costs.get(name, 0)

    def predict_costs(self, widths: np.ndarray) -> np.ndarray:
        inputs, outputs = self._compute_kept_fractions(widths)
        return np.asarray(1 - self._costs @ (1 - inputs * outputs))

    def compute_channel_costs(self, widths: np.ndarray) -> np.ndarray:
        """[2, groups]: the derivative of `predict_costs`."""
        other_sides = self._compute_kept_fractions(widths)[::-1, None]
        return np.asarray(((self._costs * other_sides) @ self._shares).sum(axis=0) / self.widths)

    def _compute_kept_fractions(self, widths: np.ndarray) -> np.ndarray:
        return np.asarray(1 - self._fixed_cuts - self._shares @ (1 - widths / self.widths))


class WidthSearch:
    """Narrows groups greedily, by summed squared error against the cost that is saved.

    Squaring spreads the error over the groups: the first-order curves underestimate a deep cut.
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

    def narrow_once(self, widths: np.ndarray, channel_costs: np.ndarray) -> np.ndarray | None:
        """One candidate toward the cheapest cut. None if no cut saves anything."""
        savings = channel_costs[self._groups] * (widths[self._groups] - self._widths)
        if not len(indices := np.flatnonzero(savings > 0)):
            return None
        prices = self._compute_error_increases(widths)[indices] / savings[indices]
        group_index = self._groups[indices[prices.argmin()]]
        return self._with_candidate(widths, indices[self._groups[indices] == group_index][-1])

    def widen_once(
        self, widths: np.ndarray, is_valid: Callable[[np.ndarray], bool]
    ) -> np.ndarray | None:
        """Returns the most valuable channels with which the widths stay valid, if there are any."""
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


def allocate_widths(
    cost_model: CostModel,
    groups: list[PruningGroup],
    error_curves: list[Tensor],
    max_costs: np.ndarray,
) -> np.ndarray | None:
    """The widths of least summed squared error within `max_costs`, or None if there are none."""
    search = WidthSearch(groups, error_curves, _WIDTH_MULTIPLE)

    def is_within_limits(widths: np.ndarray) -> bool:
        return bool((cost_model.predict_costs(widths) <= max_costs).all())

    def allocate(flop_weight: float) -> Iterator[np.ndarray]:
        widths = cost_model.widths
        while (is_exceeded := cost_model.predict_costs(widths) > max_costs).any():
            weights = np.array([flop_weight, 1 - flop_weight]) if is_exceeded.all() else is_exceeded
            narrower = search.narrow_once(
                widths, weights @ cost_model.compute_channel_costs(widths)
            )
            if narrower is None:
                return
            widths = narrower
        # The limit that was met first may have slack.
        while (wider := search.widen_once(widths, is_within_limits)) is not None:
            widths = wider
        yield widths

    return min(
        itertools.chain.from_iterable(map(allocate, _FLOP_WEIGHTS)),
        key=lambda widths: np.square(search.get_errors(widths)).sum(),
        default=None,
    )


def list_candidate_widths(group: PruningGroup, width_multiple: int) -> np.ndarray:
    """Ascending. A narrow group has finer steps, and a wide one coarser."""
    multiple = max(width_multiple, _WIDTH_MULTIPLE * (group.width // 256))
    step = math.lcm(
        group.block_count, min(multiple - multiple % width_multiple, max(1, group.width // 4))
    )
    widths = np.append(np.arange(step, group.width, step), group.width)
    return np.asarray(widths[widths >= _MIN_WIDTH_RATIO * group.width])
