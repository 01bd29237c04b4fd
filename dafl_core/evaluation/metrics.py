"""Metrics of predictions and of class histograms."""

import numpy as np

# A histogram is collapsed if its effective class count is at most this fraction of the expected.
COLLAPSE_THRESHOLD = 0.6


def softmax(logits: np.ndarray) -> np.ndarray:
    exponentials = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return np.asarray(exponentials / exponentials.sum(axis=-1, keepdims=True))


def convert_to_predictions(logits: np.ndarray, *, multi_label: bool) -> np.ndarray:
    """Class indices [N], or bool [N, K] if `multi_label`."""
    return logits > 0 if multi_label else np.asarray(logits.argmax(axis=1))


def compute_accuracy(predictions: np.ndarray, labels: np.ndarray) -> float:
    """For multi-label arrays, the mean of the per-label accuracies."""
    return float((predictions == labels).mean())


def count_errors(predictions: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The number of wrong labels of each image."""
    return np.asarray((predictions != labels).reshape(len(labels), -1).sum(axis=1))


def compute_informedness(predictions: np.ndarray, labels: np.ndarray, default: float = 0) -> float:
    """Youden's J, averaged over classes. Unlike accuracy, it is 0 for any constant prediction.

    `default` is the result if no class has both positive and negative images.
    """
    if labels.ndim == 1:
        classes = np.unique(labels)
        predictions, labels = predictions[:, None] == classes, labels[:, None] == classes
    is_mixed = labels.any(axis=0) & ~labels.all(axis=0)
    if not is_mixed.any():
        return default
    predictions, labels = predictions[:, is_mixed], labels[:, is_mixed]
    return float((predictions.mean(0, where=labels) - predictions.mean(0, where=~labels)).mean())


def compute_top_k_accuracy(scores: np.ndarray, labels: np.ndarray, k: int) -> float:
    # A stable sort breaks ties as argmax does, so top-1 equals accuracy.
    top_classes = np.argsort(-scores, axis=1, kind="stable")[:, :k]
    return float((top_classes == labels[:, None]).any(axis=1).mean())


def compute_confusion_matrix(
    predictions: np.ndarray, labels: np.ndarray, classes: np.ndarray
) -> np.ndarray:
    """Counts as [true class, predicted class], restricted to `classes`."""
    return np.array(
        [(predictions[labels == label, None] == classes).sum(axis=0) for label in classes]
    )


def compute_class_accuracy(
    predictions: np.ndarray, labels: np.ndarray, class_count: int
) -> np.ndarray:
    """Accuracy within each class; NaN for a class with no images. Per label if multi-label."""
    if labels.ndim == 2:
        return np.asarray((predictions == labels).mean(axis=0))
    image_counts = np.bincount(labels, minlength=class_count)
    correct_counts = np.bincount(labels[predictions == labels], minlength=class_count)
    return np.asarray(correct_counts / np.where(image_counts > 0, image_counts, np.nan))


def compute_entropy(counts: np.ndarray) -> float:
    """In nats."""
    probabilities = counts[counts > 0] / counts.sum()
    return float(-(probabilities * np.log(probabilities)).sum()) + 0.0  # turns -0.0 into 0.0


def compute_effective_classes(counts: np.ndarray) -> float:
    """The perplexity: the size of a uniform distribution with the entropy of `counts`."""
    return float(np.exp(compute_entropy(counts)))


def is_collapsed(counts: np.ndarray) -> bool:
    class_count, image_count = len(counts), int(counts.sum())
    # The expected number of distinct classes in `image_count` uniform samples.
    expected_class_count = class_count * (1 - (1 - 1 / class_count) ** image_count)
    return bool(compute_effective_classes(counts) <= COLLAPSE_THRESHOLD * expected_class_count)
