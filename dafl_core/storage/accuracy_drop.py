"""Confidence bounds on the accuracy that a student loses, in all and in each class."""

import math
from collections.abc import Callable, Sequence
from statistics import NormalDist

from dafl_core.storage.schema import ClassRecall


def compute_drop_bound(lost_count: int, gained_count: int, count: int, quantile: float) -> float:
    """A bound on the teacher's accuracy minus the student's, from `count` paired predictions.

    Only the teacher is right on `lost_count` of them, and only the student on `gained_count`.
    This is the adjusted Wald interval of Bonett and Price (2012).
    """
    lost, gained = ((value + 1) / (count + 2) for value in (lost_count, gained_count))
    variance = (lost + gained - (lost - gained) ** 2) / (count + 2)
    return lost - gained + NormalDist().inv_cdf(quantile) * math.sqrt(variance)


def find_harmed_class(
    recalls: Sequence[ClassRecall],
    get_limit: Callable[[ClassRecall], float],
    significance: float = 0.05,
) -> ClassRecall | None:
    """The class whose recall falls furthest beyond its limit, if its count can show that.

    `significance` is shared among the classes (Bonferroni).
    """

    def compute_excess(item: ClassRecall) -> float:
        gained_count = item.lost_count - round((item.teacher_recall - item.recall) * item.count)
        quantile = significance / max(2, len(recalls))
        bound = compute_drop_bound(item.lost_count, gained_count, item.count, quantile)
        return bound - get_limit(item)

    worst = max(recalls, key=compute_excess, default=None)
    return worst if worst and compute_excess(worst) > 0 else None
