from dataclasses import replace

import numpy as np
import pytest

from dafl_core.config.metadata import ModelMetadata
from dafl_core.data.batching import create_batched_predictor
from dafl_core.data.dataset import ImageDataset
from dafl_core.evaluation.evaluator import predict_labels
from dafl_core.evaluation.normalization_check import IMAGENET_NORMALIZATION, check_normalization

IMAGENET = ModelMetadata(
    arch="test",
    input_shape=(3, 4, 4),
    mean=IMAGENET_NORMALIZATION[0],
    std=IMAGENET_NORMALIZATION[1],
    class_names=tuple("abc"),
)
HALF = replace(IMAGENET, mean=(0.5,), std=(0.5,))
CAFFE = replace(IMAGENET, mean=(104, 116, 124), std=(1,), pixel_range=255, channel_order="bgr")
IMAGES = np.random.default_rng(0).integers(256, size=(1500, 3, 1, 1), dtype=np.uint8)
IMAGES = IMAGES.repeat(4, axis=2).repeat(4, axis=3)


def normalize_pixels(pixels, metadata):
    """The network's input [N, C] for the first pixel of each image."""
    values = pixels[:, :: -1 if metadata.channel_order == "bgr" else 1, 0, 0]
    return (values * metadata.pixel_range - metadata.mean) / metadata.std


def create_dataset(labels):
    return ImageDataset(
        name="test",
        size=len(labels),
        labels=labels,
        iterate_batches=lambda _batch_size: iter([IMAGES[: len(labels)]]),
    )


def create_problem(trained, stated, *, multi_label=False):
    """A nearest-centroid teacher, and images of which a tenth has a wrong label."""
    inputs = normalize_pixels(IMAGES / 255, trained)
    centroids = inputs[:12]
    radius = np.median(np.linalg.norm(inputs[:, None] - centroids, axis=2))

    def compute_logits(inputs):
        return radius - np.linalg.norm(inputs[:, None] - centroids, axis=2)

    labels = compute_logits(inputs) > 0 if multi_label else compute_logits(inputs).argmax(axis=1)
    labels[::10] = labels[1::10]
    return create_batched_predictor(lambda x: compute_logits(normalize_pixels(x, stated))), labels


def run_check(predict, stated, labels):
    dataset = create_dataset(labels)
    return check_normalization(predict, stated, dataset, predict_labels([predict], dataset)[0])


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize(
    ("trained", "stated", "expected_field", "expected_settings"),
    [
        (IMAGENET, HALF, "mean", "--mean 0.485,0.456,0.406 and --std 0.229,0.224,0.225"),
        (HALF, IMAGENET, "mean", "--mean 0.5 and --std 0.5"),
        (replace(HALF, channel_order="bgr"), HALF, "channel_order", "--channel-order bgr"),
        (HALF, replace(HALF, channel_order="bgr"), "channel_order", "--channel-order rgb"),
        (
            CAFFE,
            HALF,
            "pixel_range",
            "--channel-order bgr, --pixel-range 255, --mean 104,116,124 and --std 1",
        ),
        (
            replace(HALF, channel_order="bgr"),
            CAFFE,
            "pixel_range",
            "--pixel-range 1, --mean 0.5 and --std 0.5",
        ),
    ],
)
def test_names_the_training_settings_with_both_accuracies(
    trained, stated, expected_field, expected_settings, multi_label
):
    predict, labels = create_problem(trained, stated, multi_label=multi_label)
    predictors = [predict, create_problem(trained, trained, multi_label=multi_label)[0]]
    before, after = (
        (predictions == labels).mean()
        for predictions in predict_labels(predictors, create_dataset(labels))
    )
    (warning,) = run_check(predict, stated, labels)
    assert warning.field == expected_field
    assert f"{before:.1%} with the stated" in warning
    assert f"{after:.1%} with {expected_settings}, on 1,500" in warning


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize("metadata", [IMAGENET, HALF, CAFFE])
def test_correct_teacher_has_no_warning_and_costs_less_than_one_pass(metadata, multi_label):
    predict, labels = create_problem(metadata, metadata, multi_label=multi_label)
    dataset, image_counts = create_dataset(labels), []

    def count_and_predict(images):
        image_counts.append(len(images))
        return predict(images)

    predictions = predict_labels([predict], dataset)[0]
    assert check_normalization(count_and_predict, metadata, dataset, predictions) == []
    assert sum(image_counts) < dataset.size


def test_few_images_are_not_evidence():
    predict, labels = create_problem(IMAGENET, HALF)
    assert run_check(predict, HALF, labels[:8]) == []


def test_always_predicting_the_majority_class_is_not_a_gain():
    """The teacher flags 20% of the images to find a class of 4%; with std 1 it flags none."""

    def forward(pixels):
        scores = normalize_pixels(pixels, IMAGENET)[:, 0] - 1.4
        return np.stack([-scores, scores], axis=1)

    labels = (IMAGES[:, 0, 0, 0] > 245).astype(np.int64)
    assert run_check(create_batched_predictor(forward), IMAGENET, labels) == []
