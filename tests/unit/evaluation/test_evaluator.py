from dataclasses import replace

import numpy as np
import pytest

from dafl_core.data.dataset import ImageDataset
from dafl_core.errors import DaflError
from dafl_core.evaluation.evaluator import (
    create_evaluation,
    evaluate_student,
    evaluate_teacher,
    run_teacher,
)

# Sorted by class; every pixel of an image equals its label.
LABELS = np.arange(4).repeat(256)
IMAGES = np.tile(LABELS.astype(np.uint8)[:, None, None, None], (1, 1, 2, 2))
DATASET = ImageDataset(
    name="sorted",
    size=len(LABELS),
    labels=LABELS,
    iterate_batches=lambda batch_size: iter(np.split(IMAGES, len(IMAGES) // batch_size)),
)


def create_predictor(predicted_classes):
    """Predicts `predicted_classes[label]` for an image of class `label`."""
    return lambda images: np.eye(4)[predicted_classes][images[:, 0, 0, 0]]


def compare_models(student, teacher, dataset):
    teacher_evaluation = run_teacher(teacher, dataset)
    return create_evaluation(
        evaluate_student(student, teacher_evaluation).student, teacher_evaluation
    )


def test_teacher_evaluation_has_accuracy_class_means_and_online_subset():
    evaluation = evaluate_teacher(create_predictor([0, 1, 2, 0]), DATASET, 4, 100)
    online_labels = evaluation.online_images[:, 0, 0, 0]
    assert evaluation.teacher_accuracy == 0.75
    assert len(online_labels) == 100
    assert set(online_labels) == {0, 1, 2, 3}
    assert evaluation.online_teacher_accuracy == (online_labels != 3).mean()
    means = evaluation.real_class_means.means[:, 0, 0, 0]
    np.testing.assert_allclose(255 * means, np.arange(4), atol=0.01)


def test_teacher_near_chance_is_rejected():
    with pytest.raises(DaflError, match=r"25\.0% on sorted .* near chance"):
        evaluate_teacher(create_predictor([0, 0, 0, 0]), DATASET, 4, 100)


def test_disagreements_are_sampled_from_every_class():
    evaluation = evaluate_teacher(create_predictor([0, 1, 2, 3]), DATASET, 4, 100)
    predictions = evaluate_student(create_predictor([1, 2, 3, 0]), evaluation)
    indices = predictions.disagreement_indices
    assert np.bincount(LABELS[indices]).tolist() == [10] * 4
    assert np.array_equal(predictions.disagreement_images, IMAGES[indices])


def test_comparison_separates_accuracy_from_agreement():
    result = compare_models(create_predictor([0, 0, 0, 0]), create_predictor([0, 1, 2, 0]), DATASET)
    assert (result.accuracy, result.teacher_accuracy, result.agreement) == (0.25, 0.75, 0.5)
    recalls = [
        (item.recall, item.teacher_recall, item.lost_count / item.count)
        for item in result.recall_by_class
    ]
    assert recalls == [(1, 1, 0), (0, 1, 1), (0, 1, 1), (0, 0, 0)]


def test_swapped_classes_are_named():
    dataset = replace(DATASET, class_names=("ant", "bee", "cat", "dog"))
    (warning,) = evaluate_teacher(create_predictor([0, 1, 3, 2]), dataset, 4, 1).warnings
    assert "cat → dog, dog → cat" in warning
    assert warning.field == "classes"


@pytest.mark.parametrize("predicted_classes", [[0, 1, 2, 3], [0, 1, 2, 0]])
def test_ordinary_errors_give_no_warning(predicted_classes):
    assert evaluate_teacher(create_predictor(predicted_classes), DATASET, 4, 1).warnings == []


@pytest.mark.parametrize(("classes", "text"), [([0, 0, 0, 0], "chance"), ([0, 1, 0, 0], "only")])
def test_comparison_warns_of_low_teacher_accuracy(classes, text):
    result = compare_models(create_predictor(classes), create_predictor(classes), DATASET)
    assert text in result.warnings[0]


def test_image_folder_order_is_detected():
    labels = np.arange(12)
    images = labels.astype(np.uint8).reshape(-1, 1, 1, 1)
    dataset = replace(DATASET, size=12, labels=labels, iterate_batches=lambda _: iter([images]))
    logits = np.eye(12)[[0, 1, 4, 5, 6, 7, 8, 9, 10, 11, 2, 3]]
    with pytest.raises(DaflError, match="--classes to alphabetical"):
        evaluate_teacher(lambda _: logits, dataset, 12, 1)


def test_multi_label_metrics_are_means_over_labels():
    targets = np.array([[0, 0], [0, 1], [1, 0], [1, 1]], bool)
    dataset = replace(DATASET, labels=targets[LABELS])

    def predict_targets(images):
        return targets[images[:, 0, 0, 0]] - 0.5

    def predict_first_label(images):
        return predict_targets(images) - [0, 1]

    result = compare_models(predict_first_label, predict_targets, dataset)
    assert (result.accuracy, result.teacher_accuracy, result.warnings) == (0.75, 1, [])
    assert [(item.count, item.recall) for item in result.recall_by_class] == [
        (dataset.size / 2, 1),
        (dataset.size / 2, 0),
    ]
    evaluation = evaluate_teacher(predict_targets, dataset, 2, dataset.size)
    assert evaluation.compute_online_class_accuracy(predict_first_label(IMAGES)).tolist() == [
        1,
        0.5,
    ]


@pytest.mark.parametrize(("size", "expected_classes"), [(9, []), (265, [0]), (266, [0, 1])])
def test_class_mean_requires_ten_images(size, expected_classes):
    dataset = replace(
        DATASET, size=size, labels=LABELS[:size], iterate_batches=lambda _: iter([IMAGES[:size]])
    )
    means = evaluate_teacher(create_predictor([0, 1, 2, 3]), dataset, 4, 1).real_class_means
    assert means.classes.tolist() == expected_classes
    assert means.means.shape == (len(expected_classes), 1, 2, 2)
