"""Times a few predicted designs, and picks the most accurate one that is fast enough."""

import bisect
from collections.abc import Callable

from dafl_core.compression.student_designs import StudentDesign

_MIN_SPEEDUP_RATIO = 0.99  # of the request
# Fractions of the highest latency that passes: the target, and the lowest that ends a search.
_TARGET_FRACTION, _NEAR_FRACTION = 0.98, 0.94
_MAX_TRIAL_COUNT = 7


def select_design(
    designs: list[StudentDesign], speedup: float, measure_ratio: Callable[[StudentDesign], float]
) -> StudentDesign:
    """The fastest one, if none is fast enough.

    `measure_ratio` gives a design's latency as a fraction of the teacher's. Within a precision,
    the error of `designs` falls as their predicted latency rises.
    """
    max_ratio = 1 / (_MIN_SPEEDUP_RATIO * speedup)
    series = [
        sorted((d for d in designs if d.precision == precision), key=lambda d: d.latency_ratio)
        for precision in dict.fromkeys(design.precision for design in designs)
    ]
    ratios: dict[StudentDesign, float] = {}

    def find_best() -> StudentDesign | None:
        passes = (design for design, ratio in ratios.items() if ratio <= max_ratio)
        return min(passes, key=lambda design: design.logit_error, default=None)

    for trial_index in range(_MAX_TRIAL_COUNT):
        best = find_best()
        proposals = [
            (design, ratio)
            for design, ratio in filter(
                None, (_propose_design(s, ratios, max_ratio) for s in series)
            )
            if best is None or (design.logit_error < best.logit_error and ratio <= max_ratio)
        ]
        if not proposals:
            break
        design, _ = min(proposals, key=lambda p: (max(p[1], max_ratio), p[0].logit_error))
        if best is None and trial_index == _MAX_TRIAL_COUNT - 1:
            design = min((items[0] for items in series), key=lambda item: item.latency_ratio)
        ratios[design] = measure_ratio(design)
    return find_best() or min(ratios, key=ratios.__getitem__)


def _propose_design(
    designs: list[StudentDesign], ratios: dict[StudentDesign, float], max_ratio: float
) -> tuple[StudentDesign, float] | None:
    """The next design to time, between the slowest pass and the fastest miss, and its ratio."""
    measured = [(index, ratios[d]) for index, d in enumerate(designs) if d in ratios]
    low, pass_ratio = max((item for item in measured if item[1] <= max_ratio), default=(-1, 0))
    high = min((index for index, _ in measured if index > low), default=len(designs))
    if pass_ratio >= _NEAR_FRACTION * max_ratio or high - low < 2:
        return None
    # The line through the two measurements nearest to the target corrects the predictions.
    nearest = sorted(
        measured, key=lambda item: (item[0] not in (low, high), abs(item[1] - max_ratio))
    )
    points = sorted((designs[index].latency_ratio, ratio) for index, ratio in nearest[:2])
    (x0, y0), (x1, y1) = [(0.0, 0.0), *(points or [(1.0, 1.0)])][-2:]
    slope = (y1 - y0) / (x1 - x0) if x1 > x0 and y1 > y0 else y1 / max(x1, 1e-9)

    def predict_ratio(design: StudentDesign) -> float:
        return y1 + slope * (design.latency_ratio - x1)

    index = bisect.bisect_right(designs, _TARGET_FRACTION * max_ratio, key=predict_ratio) - 1
    design = designs[min(max(index, low + 1), high - 1)]
    return design, predict_ratio(design)
