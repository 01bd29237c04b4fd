"""Selects points of a frontier. It needs no torch, so it also serves a stored run."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterable
from copy import replace

import numpy as np

from dafl_core.config.choices import PRECISIONS
from dafl_core.onnx_graphs.resizing import list_resolutions
from dafl_core.storage.schema import CandidateSpec, Frontier, FrontierPoint, RunProfile

_MIN_SPEEDUP_RATIO = 0.99  # of the request
# Fractions of the highest latency that passes: the target, and the lowest that ends a search.
_TARGET_FRACTION, _NEAR_FRACTION = 0.98, 0.94
MAX_TRIAL_COUNT = 7


def get_costs(point: FrontierPoint) -> np.ndarray:
    return np.array([point.flop_ratio, point.parameter_ratio, point.latency_ratio])


def get_error(point: FrontierPoint) -> float:
    return math.inf if point.logit_error is None else point.logit_error


def list_pareto_points(
    points: Iterable[FrontierPoint], get_cost: Callable[[FrontierPoint], float]
) -> list[FrontierPoint]:
    """By rising cost and falling error."""
    kept: list[FrontierPoint] = []
    for point in sorted(points, key=lambda point: (get_cost(point), get_error(point))):
        if not kept or get_error(point) < get_error(kept[-1]):
            kept.append(point)
    return kept


def add_trained_points(
    frontier: Frontier, profile: RunProfile, teacher: CandidateSpec, student: CandidateSpec
) -> Frontier:
    """Adds the files of a run's two networks, at each precision and resolution."""
    points = {point.spec: point for point in frontier.points if point.spec.model != "student"}
    for stored, model in ((teacher, profile.teacher), (student, profile.student)):
        resolutions = [stored.resolution, *list_resolutions(teacher.resolution)]
        for precision, resolution in itertools.product(PRECISIONS, resolutions):
            flops = model.flops * math.prod(resolution) / math.prod(stored.resolution)
            point = FrontierPoint(
                spec=replace(stored, precision=precision, resolution=resolution),
                flop_ratio=(flop_ratio := flops / max(1, profile.teacher.flops)),
                parameter_ratio=model.parameters / max(1, profile.teacher.parameters),
                latency_ratio=flop_ratio,
            )
            points.setdefault(point.spec, point)
    return replace(frontier, points=list(points.values()))


def list_series(frontier: Frontier, model: str, precision: str) -> list[FrontierPoint]:
    """The points of one network and precision, by falling resolution."""
    points = (p for p in frontier.points if (p.spec.model, p.spec.precision) == (model, precision))
    return sorted(points, key=lambda point: point.spec.resolution, reverse=True)


def select_lowest_resolution(
    frontier: Frontier, start: CandidateSpec, exceeds_limit: Callable[[CandidateSpec], bool]
) -> list[CandidateSpec]:
    """Of the series of `start`: itself if it is within the limit, and the lowest other that is."""
    specs = [point.spec for point in list_series(frontier, start.model, start.precision)]
    index = specs.index(start)
    passed, specs = ([], specs[:index]) if exceeds_limit(start) else ([start], specs[index + 1 :])
    # The error grows as the resolution falls.
    return passed + specs[: bisect.bisect_left(specs, True, key=exceeds_limit)][-1:]


def select_for_deployment(frontier: Frontier, student: CandidateSpec) -> list[CandidateSpec]:
    """The teacher at three resolutions and at the student's FLOPs, and the student at two."""
    teacher_points, student_points = [], []
    for precision in PRECISIONS:
        teachers, students = (list_series(frontier, m, precision) for m in ("teacher", "student"))
        index = [point.spec.resolution for point in students].index(student.resolution)
        teacher_points += teachers[:5:2]
        student_points += students[index : index + 3 : 2]
        if precision == student.precision:
            distances = [abs(point.flop_ratio - students[index].flop_ratio) for point in teachers]
            teacher_points.append(teachers[np.argmin(distances)])
    return [
        point.spec
        for points in (teacher_points, student_points)
        for point in sorted(points, key=lambda point: point.spec.resolution, reverse=True)
    ]


def select_by_speedup(
    points: list[FrontierPoint], speedup: float, measure_ratio: Callable[[FrontierPoint], float]
) -> FrontierPoint:
    """The point of least error that is measured as fast enough, or else the fastest.

    `measure_ratio` gives a point's latency as a fraction of the teacher's.
    """
    max_ratio = 1 / (_MIN_SPEEDUP_RATIO * speedup)
    series = [
        list_pareto_points(
            (p for p in points if p.spec.precision == precision), lambda p: p.latency_ratio
        )
        for precision in dict.fromkeys(point.spec.precision for point in points)
    ]
    ratios: dict[FrontierPoint, float] = {}

    def find_best() -> FrontierPoint | None:
        passes = (point for point, ratio in ratios.items() if ratio <= max_ratio)
        return min(passes, key=get_error, default=None)

    for trial_index in range(MAX_TRIAL_COUNT):
        best = find_best()
        proposals = [
            (point, ratio)
            for point, ratio in filter(None, (_propose_point(s, ratios, max_ratio) for s in series))
            if best is None or (get_error(point) < get_error(best) and ratio <= max_ratio)
        ]
        if not proposals:
            break
        point, _ = min(proposals, key=lambda p: (max(p[1], max_ratio), get_error(p[0])))
        if best is None and trial_index == MAX_TRIAL_COUNT - 1:
            point = min((items[0] for items in series), key=lambda item: item.latency_ratio)
        ratios[point] = measure_ratio(point)
    return find_best() or min(ratios, key=ratios.__getitem__)


def _propose_point(
    points: list[FrontierPoint], ratios: dict[FrontierPoint, float], max_ratio: float
) -> tuple[FrontierPoint, float] | None:
    """The next point to time, between the slowest pass and the fastest miss, and its ratio."""
    measured = [(index, ratios[p]) for index, p in enumerate(points) if p in ratios]
    low, pass_ratio = max((item for item in measured if item[1] <= max_ratio), default=(-1, 0))
    high = min((index for index, _ in measured if index > low), default=len(points))
    if pass_ratio >= _NEAR_FRACTION * max_ratio or high - low < 2:
        return None
    # The line through the two measurements nearest to the target corrects the predictions.
    nearest = sorted(
        measured, key=lambda item: (item[0] not in (low, high), abs(item[1] - max_ratio))
    )
    pairs = sorted((points[index].latency_ratio, ratio) for index, ratio in nearest[:2])
    (x0, y0), (x1, y1) = [(0.0, 0.0), *(pairs or [(1.0, 1.0)])][-2:]
    slope = (y1 - y0) / (x1 - x0) if x1 > x0 and y1 > y0 else y1 / max(x1, 1e-9)

    def predict_ratio(point: FrontierPoint) -> float:
        return y1 + slope * (point.latency_ratio - x1)

    index = bisect.bisect_right(points, _TARGET_FRACTION * max_ratio, key=predict_ratio) - 1
    point = points[min(max(index, low + 1), high - 1)]
    return point, predict_ratio(point)
