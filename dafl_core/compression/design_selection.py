"""Times a few predicted designs, and picks the most accurate one that is fast enough."""

import math
import statistics
from collections.abc import Callable

from dafl_core.compression.student_designs import StudentDesign
from dafl_core.errors import DaflError

# A measured speed-up in this range of the request ends the search.
_MIN_SPEEDUP_RATIO, _MAX_SPEEDUP_RATIO = 0.985, 1.06
# Designs to time: the first count if one of them is fast enough, and otherwise the second.
_USUAL_TRIAL_COUNT, _MAX_TRIAL_COUNT = 3, 6
_MARGIN_PER_TRIAL = 0.012


def select_design(
    designs: list[StudentDesign], speedup: float, measure_ratio: Callable[[StudentDesign], float]
) -> StudentDesign:
    """`measure_ratio` gives a design's latency as a fraction of the teacher's."""
    ratios: dict[StudentDesign, float] = {}
    # By precision, the mean of measured over predicted latency, which corrects the predictions.
    factors: dict[str, float] = {}

    def predict_ratio(design: StudentDesign) -> float:
        return ratios.get(design, design.latency_ratio * factors.get(design.precision, 1))

    def find_most_accurate(candidates: list[StudentDesign], max_ratio: float) -> StudentDesign:
        """The fastest, if none is fast enough."""
        return min(
            (design for design in candidates if predict_ratio(design) <= max_ratio),
            key=lambda design: design.logit_error,
            default=min(candidates, key=predict_ratio),
        )

    max_ratio = 1 / (_MIN_SPEEDUP_RATIO * speedup)
    for trial_count in range(1, _MAX_TRIAL_COUNT + 1):
        # The last trial is the fastest design, so that the error below states the true limit.
        target_ratio = max_ratio * (1 - _MARGIN_PER_TRIAL * trial_count)
        design = find_most_accurate(designs, target_ratio * (trial_count < _MAX_TRIAL_COUNT))
        if design in ratios:
            break
        ratios[design] = measure_ratio(design)
        factors[design.precision] = statistics.fmean(
            ratio / d.latency_ratio
            for d, ratio in ratios.items()
            if d.precision == design.precision
        )
        slowest_ratio = max((r for r in ratios.values() if r <= max_ratio), default=0)
        is_near = slowest_ratio * speedup * _MAX_SPEEDUP_RATIO >= 1
        if is_near or (slowest_ratio and trial_count >= _USUAL_TRIAL_COUNT):
            break
    if ratios[design := find_most_accurate(list(ratios), max_ratio)] > max_ratio:
        raise DaflError(
            t"--speedup: {speedup:g} cannot be reached on this machine. The fastest student is "
            t"{math.floor(10 / ratios[design]) / 10:g} times as fast as the teacher."
        )
    return design
