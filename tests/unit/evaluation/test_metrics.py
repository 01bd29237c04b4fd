import numpy as np
import pytest

from dafl_core.evaluation import metrics


def test_metrics_match_hand_computed_values():
    scores, labels = np.array([[0.5, 0.3, 0.2], [0.1, 0.2, 0.7]]), np.array([1, 2])
    predictions = scores.argmax(axis=1)
    assert [metrics.compute_top_k_accuracy(scores, labels, k) for k in (1, 2)] == [0.5, 1]
    confusion_matrix = metrics.compute_confusion_matrix(predictions, labels, np.arange(3))
    assert confusion_matrix.tolist() == [[0, 0, 0], [1, 0, 0], [0, 0, 1]]
    np.testing.assert_equal(metrics.compute_class_accuracy(predictions, labels, 3), [np.nan, 0, 1])
    assert metrics.compute_effective_classes(np.array([7, 7, 0, 7])) == pytest.approx(3)


def test_collapse_threshold_accounts_for_sample_size():
    assert metrics.is_collapsed(np.array([900, 90, 10] + [0] * 7))
    assert metrics.is_collapsed(np.array([990, 10]))
    assert not metrics.is_collapsed(np.array([1] * 32 + [0] * 968))
