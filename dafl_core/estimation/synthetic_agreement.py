"""Measures a student without labels: its agreement with the teacher on new synthetic images."""

import numpy as np

from dafl_core.evaluation.metrics import softmax

# Real images lie far from the decision boundaries, so only this fraction of each class counts.
_CONFIDENT_FRACTION = 0.5


def compute_synthetic_agreement(
    student_logits: np.ndarray, teacher_logits: np.ndarray, *, multi_label: bool
) -> float:
    if multi_label:
        return float(((teacher_logits > 0) == (student_logits > 0)).mean())
    labels, confidence = teacher_logits.argmax(axis=1), softmax(teacher_logits).max(axis=1)
    agreements, weights = [], []
    for label in np.unique(labels):
        indices = np.flatnonzero(labels == label)
        kept_count = int(np.ceil(_CONFIDENT_FRACTION * len(indices)))
        confident_indices = indices[np.argsort(-confidence[indices])[:kept_count]]
        agreements.append((student_logits[confident_indices].argmax(axis=1) == label).mean())
        # Between weighting images and weighting classes: a rare class counts, but is noisy.
        weights.append(np.sqrt(kept_count))
    return float(np.average(agreements, weights=weights))
