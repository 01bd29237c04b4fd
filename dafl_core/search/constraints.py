"""What the user asks of the student, and the point of a frontier that each request selects."""

from collections.abc import Callable
from copy import replace
from dataclasses import dataclass

import numpy as np

from dafl_core.config.metadata import ImageDomain, ModelMetadata
from dafl_core.estimation.agreement import estimate_agreement
from dafl_core.search.selection import get_costs, get_error, select_by_speedup
from dafl_core.storage.schema import CandidateSpec, Frontier, FrontierPoint

# About half of the disagreements cost accuracy. Only labeled images can confirm that.
_DISAGREEMENTS_PER_DROP = 2

type Constraint = SizeLimit | SpeedupTarget | DropLimit


@dataclass(frozen=True)
class SizeLimit:
    """--student half, or a width ratio."""

    max_costs: np.ndarray  # as `get_costs` returns them


@dataclass(frozen=True)
class SpeedupTarget:
    speedup: float


@dataclass(frozen=True)
class DropLimit:
    max_drop: float  # from 0 to 1
    metadata: ModelMetadata
    domain: ImageDomain
    is_confirmed_on_labels: bool  # after training

    def accepts_point(self, point: FrontierPoint) -> bool:
        estimate = estimate_agreement(get_error(point), self.metadata, self.domain)
        if self.is_confirmed_on_labels:
            return (1 - estimate.expected) / _DISAGREEMENTS_PER_DROP <= self.max_drop
        return 1 - estimate.low <= self.max_drop


def select_candidate(
    points: list[FrontierPoint],
    constraint: Constraint,
    measure_ratio: Callable[[CandidateSpec], float],
) -> Frontier:
    """If no point meets `constraint`, the nearest is selected. Each timing is kept."""
    ratios: dict[FrontierPoint, float] = {}
    match constraint:
        case SizeLimit(max_costs):
            selected = min(points, key=lambda p: (max(1, *get_costs(p) / max_costs), get_error(p)))
        case SpeedupTarget(speedup):
            selected = select_by_speedup(
                points, speedup, lambda point: ratios.setdefault(point, measure_ratio(point.spec))
            )
        case DropLimit():
            accepted = filter(constraint.accepts_point, points)
            nearest = min(points, key=get_error)
            selected = min(accepted, key=lambda point: point.latency_ratio, default=nearest)
    points = [replace(point, measured_latency_ratio=ratios.get(point)) for point in points]
    return Frontier(points=points, selected=selected.spec)
