import numpy as np
import pytest

from dafl_core.errors import Message
from dafl_core.storage import file_warnings
from dafl_core.storage.accuracy_drop import compute_drop_bound, find_harmed_class
from dafl_core.storage.schema import AgreementEstimate, ClassRecall, Evaluation


def create_recall(name, count, lost_count, gained_count=0):
    return ClassRecall(
        name=name,
        count=count,
        teacher_recall=1 - gained_count / count,
        recall=1 - lost_count / count,
        lost_count=lost_count,
    )


@pytest.mark.parametrize(
    ("count", "lost", "gained"), [(30, 0.3, 0.1), (200, 0.02, 0.01), (50, 0, 0)]
)
def test_bounds_hold_at_their_confidence(count, lost, gained):
    draws = np.random.default_rng(0).multinomial(count, [lost, gained, 1 - lost - gained], 2000)
    for quantile, sign in ((0.05, 1), (0.95, -1)):
        bounds = np.array([compute_drop_bound(a, b, count, quantile) for a, b, _ in draws])
        assert (sign * bounds <= sign * (lost - gained)).mean() > 0.93
        assert abs(bounds.mean() - (lost - gained)) < 1.3 / np.sqrt(count)


def test_chance_does_not_blame_one_of_a_thousand_small_classes():
    draws = np.random.default_rng(0).multinomial(5, [0.1, 0.05, 0.85], 1000)
    recalls = [create_recall(str(i), 5, int(a), int(b)) for i, (a, b, _) in enumerate(draws)]
    assert find_harmed_class(recalls, lambda _: 0.05) is None


@pytest.mark.parametrize(("count", "lost_count", "is_named"), [(37, 24, True), (2, 2, False)])
def test_rare_class_is_judged_within_what_its_count_can_show(count, lost_count, is_named):
    evaluation = Evaluation(
        accuracy=1 - lost_count / 1000,
        teacher_accuracy=1,
        agreement=1 - lost_count / 1000,
        eval_name="test",
        eval_size=1000,
        recall_by_class=[
            create_recall("common", 1000 - count, 0),
            create_recall("rare", count, lost_count),
        ],
    )
    for warnings in (
        file_warnings.list_accuracy_warnings(evaluation, Message("")),
        file_warnings.list_exceeded_drops(evaluation, max_drop=5),
    ):
        assert ["class rare falls from 100.0% to 35.1%" in w for w in warnings] == [True] * is_named


def test_pessimistic_end_of_the_estimate_decides():
    estimate = AgreementEstimate(expected=0.94, low=0.63, high=0.99, logit_error=0.1)
    (excess,) = file_warnings.list_estimated_excess(estimate, max_drop=8)
    assert "may lose 37.00 points, 29.00 more" in excess
    assert file_warnings.list_estimated_excess(estimate, max_drop=37) == []
    assert "up to 37%" in file_warnings.list_estimate_warnings(estimate)[0]
