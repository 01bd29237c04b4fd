"""Streaming evaluation of predict functions on labeled images. No result reaches training."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dafl_core.data.batching import PredictFunction
from dafl_core.data.dataset import ImageDataset, hash_images
from dafl_core.errors import DaflError, Message
from dafl_core.evaluation.class_statistics import ClassMeanAccumulator, create_thumbnails
from dafl_core.evaluation.metrics import (
    compute_accuracy,
    compute_class_accuracy,
    convert_to_predictions,
)
from dafl_core.evaluation.teacher_check import is_near_chance, list_teacher_warnings
from dafl_core.storage.arrays import Predictions, RealClassMeans
from dafl_core.storage.schema import ClassRecall, Evaluation

_MAX_DISAGREEMENT_COUNT = 40


@dataclass(frozen=True, kw_only=True)
class TeacherEvaluation:
    """The results of one pass of the teacher over the evaluation set."""

    dataset: ImageDataset
    images_id: str  # the same for the same images, in any file and any order
    labels: np.ndarray
    teacher_predictions: np.ndarray
    real_class_means: RealClassMeans
    online_mask: np.ndarray  # selects the subset that is evaluated during training
    online_images: np.ndarray
    class_count: int
    warnings: list[Message]  # the teacher check's, then the dataset's

    @property
    def teacher_accuracy(self) -> float:
        return compute_accuracy(self.teacher_predictions, self.labels)

    @property
    def online_teacher_accuracy(self) -> float:
        mask = self.online_mask
        return compute_accuracy(self.teacher_predictions[mask], self.labels[mask])

    def compute_online_accuracy(self, logits: np.ndarray) -> float:
        """`logits` are for `online_images`."""
        return compute_accuracy(_decide_labels(logits, self.dataset), self.labels[self.online_mask])

    def compute_online_class_accuracy(self, logits: np.ndarray) -> np.ndarray:
        predictions = _decide_labels(logits, self.dataset)
        return compute_class_accuracy(predictions, self.labels[self.online_mask], self.class_count)


def evaluate_teacher(
    predict: PredictFunction, dataset: ImageDataset, class_count: int, online_sample_count: int
) -> TeacherEvaluation:
    """Rejects a teacher near chance accuracy, whose student would converge and be useless."""
    evaluation = run_teacher(predict, dataset, online_sample_count)
    if is_near_chance(evaluation.teacher_predictions, evaluation.labels, class_count):
        raise DaflError(evaluation.warnings[0])
    return evaluation


def evaluate_student(
    predict: PredictFunction, teacher_evaluation: TeacherEvaluation
) -> Predictions:
    dataset = teacher_evaluation.dataset
    teacher_predictions = teacher_evaluation.teacher_predictions
    predictions = np.empty_like(teacher_predictions)
    disagreement_indices: list[int] = []
    disagreement_images: list[np.ndarray] = []
    for indices, batch in dataset.iterate_indexed_batches():
        predictions[indices] = _decide_labels(predict(batch), dataset)
        is_different = predictions[indices] != teacher_predictions[indices]
        mismatches = np.flatnonzero(is_different.reshape(len(batch), -1).any(axis=1))
        # The limit grows with each batch, so that a dataset sorted by class shows several classes.
        limit = math.ceil(_MAX_DISAGREEMENT_COUNT * indices.stop / dataset.size)
        for index in mismatches[: limit - len(disagreement_indices)]:
            disagreement_indices.append(indices.start + int(index))
            disagreement_images.append(create_thumbnails(batch[index]))
    return Predictions(
        labels=teacher_evaluation.labels,
        teacher=teacher_predictions,
        student=predictions,
        disagreement_indices=np.array(disagreement_indices, np.int64),
        disagreement_images=np.array(disagreement_images, np.uint8),
    )


def predict_labels(predictors: Sequence[PredictFunction], dataset: ImageDataset) -> np.ndarray:
    """Predictions as [predictor, image, ...], from one pass over `dataset`."""
    batches = [
        np.stack([_decide_labels(predict(batch), dataset) for predict in predictors])
        for _, batch in dataset.iterate_indexed_batches()
    ]
    return np.concatenate(batches, axis=1)


def create_evaluation(predictions: np.ndarray, teacher: TeacherEvaluation) -> Evaluation:
    """`predictions` are a student's, on the dataset of `teacher`."""
    dataset = teacher.dataset
    return Evaluation(
        accuracy=compute_accuracy(predictions, teacher.labels),
        teacher_accuracy=teacher.teacher_accuracy,
        agreement=compute_accuracy(predictions, teacher.teacher_predictions),
        eval_name=dataset.name,
        eval_size=dataset.size,
        eval_id=teacher.images_id,
        recall_by_class=compute_class_recalls(predictions, teacher.teacher_predictions, dataset),
        warnings=teacher.warnings,
    )


def compute_class_recalls(
    predictions: np.ndarray, teacher_predictions: np.ndarray, dataset: ImageDataset
) -> list[ClassRecall]:
    """For each class that has an image. Multi-label: among the images that have that label."""
    labels = dataset.labels
    assert labels is not None
    is_correct, is_teacher_correct = predictions == labels, teacher_predictions == labels

    def count_by_class(mask: np.ndarray) -> list[int]:
        if labels.ndim == 2:
            return list((mask & labels).sum(axis=0).tolist())
        return list(np.bincount(labels[mask], minlength=labels.max() + 1).tolist())

    masks = (
        np.ones_like(is_correct),
        is_correct,
        is_teacher_correct,
        is_teacher_correct & ~is_correct,
    )
    return [
        ClassRecall(
            name=dataset.class_names[index] if dataset.class_names else str(index),
            count=count,
            recall=correct_count / count,
            teacher_recall=teacher_count / count,
            lost_count=lost_count,
        )
        for index, (count, correct_count, teacher_count, lost_count) in enumerate(
            zip(*map(count_by_class, masks), strict=True)
        )
        if count
    ]


def run_teacher(
    predict: PredictFunction, dataset: ImageDataset, online_sample_count: int = 0
) -> TeacherEvaluation:
    """A teacher near chance accuracy gives a warning, not an error."""
    assert dataset.labels is not None
    online_mask = dataset.create_subset_mask(online_sample_count)
    accumulator = ClassMeanAccumulator(dataset.labels)
    predictions, online_batches, hashes = np.empty_like(dataset.labels), [], []
    for indices, batch in dataset.iterate_indexed_batches():
        logits = predict(batch)
        predictions[indices] = _decide_labels(logits, dataset)
        accumulator.add_batch(batch, dataset.labels[indices])
        hashes.append(hash_images(batch))
        online_batches.append(batch[online_mask[indices]])
    class_count = logits.shape[1]
    return TeacherEvaluation(
        dataset=dataset,
        images_id=hashlib.sha256(np.sort(np.concatenate(hashes)).tobytes()).hexdigest()[:12],
        labels=dataset.labels,
        teacher_predictions=predictions,
        real_class_means=accumulator.compute_means(),
        online_mask=online_mask,
        online_images=np.concatenate(online_batches),
        class_count=class_count,
        warnings=list_teacher_warnings(predictions, dataset, class_count) + dataset.warnings,
    )


def _decide_labels(logits: np.ndarray, dataset: ImageDataset) -> np.ndarray:
    """Predictions in the form of `dataset.labels`."""
    multi_label = dataset.labels is not None and dataset.labels.ndim == 2
    return convert_to_predictions(logits, multi_label=multi_label)
