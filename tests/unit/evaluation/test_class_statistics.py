import numpy as np
import pytest

from dafl_core.evaluation.class_statistics import compute_class_mean_correlation, create_snapshot
from dafl_core.storage.arrays import RealClassMeans


@pytest.mark.parametrize("seed", range(4))
def test_correlation_counts_classes_that_match_their_real_mean(seed):
    images = np.random.default_rng(seed).integers(256, size=(4, 1, 8, 8), dtype=np.uint8)
    real_means = RealClassMeans(classes=np.arange(4), means=images / 255)
    identical = compute_class_mean_correlation(create_snapshot(images, np.eye(4), 4), real_means)
    assert identical == (4, 4, pytest.approx(1, abs=1e-3))
    swapped_snapshot = create_snapshot(images[[1, 0, 2, 3]], np.eye(4), 4)
    assert compute_class_mean_correlation(swapped_snapshot, real_means).matched_count == 2


def test_snapshot_of_many_classes_omits_those_without_images():
    images, logits = np.zeros((2, 1, 8, 8), np.uint8), np.eye(30)[[29, 17]]
    assert create_snapshot(images, logits, 20).classes.tolist() == [17, 29]
    assert len(create_snapshot(images, logits, 30).classes) == 30
