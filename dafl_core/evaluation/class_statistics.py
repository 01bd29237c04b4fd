"""Class histograms and class-mean images of generated and real images."""

from typing import NamedTuple

import numpy as np

from dafl_core.data.preprocessing import resize_images
from dafl_core.evaluation.metrics import softmax
from dafl_core.evaluation.similarity import compute_cosine_similarity
from dafl_core.storage.arrays import RealClassMeans, Snapshot

THUMBNAIL_SIDE, EXAMPLE_SIDE = 64, 128
_EXAMPLES_PER_CLASS = 4
_MAX_REAL_CLASS_COUNT = 1000
# The mean of fewer images would disclose them in a report.
MIN_AVERAGED_IMAGE_COUNT = 10


class ClassMeanCorrelation(NamedTuple):
    matched_count: int  # generated means that correlate best with the real mean of their class
    class_count: int
    mean_correlation: float  # of each generated mean with the real mean of its class


class ClassMeanAccumulator:
    """Computes class means over a stream of labeled batches."""

    def __init__(self, labels: np.ndarray) -> None:
        """`labels` are those of the whole stream."""
        self._counts = labels.sum(axis=0) if labels.ndim == 2 else np.bincount(labels)
        classes = np.flatnonzero(self._counts >= MIN_AVERAGED_IMAGE_COUNT)
        self._classes = classes[:_MAX_REAL_CLASS_COUNT]
        self._sums: np.ndarray | None = None  # [class, C, H, W]

    def add_batch(self, images: np.ndarray, labels: np.ndarray) -> None:
        thumbnails = create_thumbnails(images)
        if self._sums is None:
            self._sums = np.zeros((len(self._classes), *thumbnails.shape[1:]), np.uint32)
        is_member = (  # [image, class]
            labels[:, self._classes] if labels.ndim == 2 else labels[:, None] == self._classes
        )
        for row in np.flatnonzero(is_member.any(axis=0)):
            self._sums[row] += thumbnails[is_member[:, row]].sum(axis=0, dtype=np.uint32)

    def compute_means(self) -> RealClassMeans:
        """Omits the classes with too few images, which may be all of them."""
        assert self._sums is not None
        means = self._sums / (255 * self._counts[self._classes, None, None, None])
        return RealClassMeans(classes=self._classes, means=means.astype(np.float16))


def create_thumbnails(images: np.ndarray, max_side: int = THUMBNAIL_SIDE) -> np.ndarray:
    scale = min(1, max_side / max(images.shape[-2:]))
    return resize_images(images, *(max(1, round(side * scale)) for side in images.shape[-2:]))


def create_snapshot(images: np.ndarray, logits: np.ndarray, max_class_count: int) -> Snapshot:
    """Groups `images` by predicted class, and keeps the `max_class_count` most frequent classes."""
    thumbnails, labels = create_thumbnails(images), logits.argmax(axis=1)
    image_confidence = softmax(logits).max(axis=1)
    counts = np.bincount(labels, minlength=logits.shape[1])
    classes = np.sort(np.argsort(-counts, kind="stable")[:max_class_count])
    if len(classes) < len(counts):  # the first page of many classes would otherwise be blank
        classes = classes[counts[classes] > 0]
    means = np.zeros((len(classes), *thumbnails.shape[1:]), np.float16)
    example_shape = create_thumbnails(images[:1], EXAMPLE_SIDE).shape[1:]
    examples = np.zeros((len(classes), _EXAMPLES_PER_CLASS, *example_shape), np.uint8)
    confidence = np.full((len(classes), _EXAMPLES_PER_CLASS), np.nan, np.float32)
    for row, label in enumerate(classes):
        if len(indices := np.flatnonzero(labels == label)):
            example_indices = indices[:_EXAMPLES_PER_CLASS]
            means[row] = thumbnails[indices].mean(axis=0) / 255
            examples[row, : len(example_indices)] = create_thumbnails(
                images[example_indices], EXAMPLE_SIDE
            )
            confidence[row, : len(example_indices)] = image_confidence[example_indices]
    return Snapshot(
        counts=counts, classes=classes, means=means, examples=examples, confidence=confidence
    )


def center_class_means(means: np.ndarray) -> np.ndarray:
    """Subtracts the mean over classes, which is similar for any dataset of centered objects."""
    return np.asarray(means - means.mean(axis=0, dtype=np.float32))


def compute_class_mean_correlation(
    snapshot: Snapshot, real_means: RealClassMeans
) -> ClassMeanCorrelation | None:
    """A class with no generated image counts as unmatched. None for fewer than two classes."""
    _, rows, real_rows = np.intersect1d(snapshot.classes, real_means.classes, return_indices=True)
    has_images = snapshot.counts[snapshot.classes[rows]] > 0
    if has_images.sum() < 2:
        return None
    generated = _subtract_pixel_mean(center_class_means(snapshot.means[rows[has_images]]))
    real = _subtract_pixel_mean(center_class_means(real_means.means[real_rows]))
    correlation = compute_cosine_similarity(generated, real)  # [generated class, real class]
    expected_columns = np.flatnonzero(has_images)
    same_class_correlation = correlation[np.arange(len(expected_columns)), expected_columns]
    return ClassMeanCorrelation(
        matched_count=int((correlation.argmax(axis=1) == expected_columns).sum()),
        class_count=len(rows),
        mean_correlation=float(same_class_correlation.sum() / len(rows)),
    )


def _subtract_pixel_mean(images: np.ndarray) -> np.ndarray:
    return np.asarray(images - images.mean(axis=(1, 2, 3), keepdims=True))
