"""Names the likely cause of a teacher's low accuracy, from its predictions on labeled images."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from dafl_core.data.dataset import ImageDataset
from dafl_core.errors import Message, format_truncated_list
from dafl_core.evaluation.metrics import compute_accuracy, compute_informedness

# Accuracies on a scale where chance is 0 and perfect is 1.
_NEAR_CHANCE_ACCURACY = 0.15
_LOW_ACCURACY = 0.5
# A class is mislabeled if over half of at least this many images get one other prediction.
_MIN_CLASS_IMAGE_COUNT = 3
_MIN_ALPHABETICAL_GAIN = 0.2


def is_near_chance(predictions: np.ndarray, labels: np.ndarray, class_count: int) -> bool:
    return _compute_adjusted_accuracy(predictions, labels, class_count) < _NEAR_CHANCE_ACCURACY


def list_teacher_warnings(
    predictions: np.ndarray, dataset: ImageDataset, class_count: int
) -> list[Message]:
    """At most one message: the most specific cause that the predictions support."""
    labels = dataset.labels
    assert labels is not None
    if labels.ndim == 1:
        class_names = dataset.class_names or [str(index) for index in range(class_count)]
        if cause := _check_alphabetical_order(
            predictions, labels, class_names, dataset.name
        ) or _check_permutation(predictions, labels, class_names, dataset.name):
            return [cause]
    accuracy = compute_accuracy(predictions, labels)
    if is_near_chance(predictions, labels, class_count):
        message = Message(
            t"The teacher scores {accuracy:.1%} on {dataset.name} ({dataset.size:,} images), near "
            t"chance. Check --mean, --std, --input-shape and the order of the classes."
        )
    elif _compute_adjusted_accuracy(predictions, labels, class_count) < _LOW_ACCURACY:
        message = Message(
            t"The teacher scores only {accuracy:.1%} on {dataset.name} ({dataset.size:,} images). "
            t"If it should score more, check --mean, --std, --input-shape and the labels."
        )
    else:
        return []
    return [message]


def _compute_adjusted_accuracy(
    predictions: np.ndarray, labels: np.ndarray, class_count: int
) -> float:
    if labels.ndim == 1:
        chance = 1 / class_count
        return (compute_accuracy(predictions, labels) - chance) / (1 - chance)
    # Youden's J, since predicting no label at all has a high accuracy on sparse labels.
    return compute_informedness(predictions, labels, default=compute_accuracy(predictions, labels))


def _check_alphabetical_order(
    predictions: np.ndarray, labels: np.ndarray, class_names: Sequence[str], dataset_name: str
) -> Message | None:
    """ImageFolder numbers the classes in the sort order of their directory names."""
    ranks = np.argsort(np.argsort(class_names, kind="stable"))
    accuracy = compute_accuracy(predictions, labels)
    sorted_accuracy = compute_accuracy(predictions, ranks[labels])
    # Two exchanged classes are better described by their names.
    is_reordered = (ranks != np.arange(len(ranks))).sum() > 2
    if not is_reordered or sorted_accuracy < max(2 * accuracy, accuracy + _MIN_ALPHABETICAL_GAIN):
        return None
    is_numeric = all(name.isdecimal() for name in class_names)
    value = "alphabetical" if is_numeric else format_truncated_list(sorted(class_names))
    return Message(
        t"The teacher scores {accuracy:.1%} on {dataset_name}, but {sorted_accuracy:.1%} with the "
        t"classes in alphabetical order, as ImageFolder numbers them. Set --classes to {value}.",
        field="classes",
    )


def _check_permutation(
    predictions: np.ndarray, labels: np.ndarray, class_names: Sequence[str], dataset_name: str
) -> Message | None:
    """Finds classes that exchange their majority predictions, in a sparse confusion matrix."""
    image_counts = np.bincount(labels)
    pair_counts = Counter(zip(labels.tolist(), predictions.tolist(), strict=True))
    majorities = {
        label: prediction
        for (label, prediction), count in sorted(pair_counts.items())
        if count >= _MIN_CLASS_IMAGE_COUNT and 2 * count > image_counts[label]
    }
    # A wrong input sends many classes to one prediction, whereas a wrong order is one-to-one.
    source_counts = Counter(majorities.values())
    moves = {
        label: prediction
        for label, prediction in majorities.items()
        if label != prediction and source_counts[prediction] == 1
    }
    # A move is evidence only as part of a chain or a cycle.
    targets = set(moves.values())
    moves = {
        label: target for label, target in moves.items() if target in moves or label in targets
    }
    if not moves:
        return None
    mapping = np.array([moves.get(label, label) for label in range(len(image_counts))])
    pairs = format_truncated_list(
        f"{class_names[label]} → {class_names[prediction]}" for label, prediction in moves.items()
    )
    return Message(
        t"{len(moves)} classes of {dataset_name} appear swapped (label → the teacher's usual "
        t"prediction): {pairs}. The teacher scores {compute_accuracy(predictions, labels):.1%}, "
        t"and {compute_accuracy(predictions, mapping[labels]):.1%} in that order. Check the order "
        t"of --classes and the labels.",
        field="classes",
    )
