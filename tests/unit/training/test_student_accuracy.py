"""Accuracy thresholds at small step counts. Each leaves a margin for other seeds and CPUs."""

import pytest
import torch

from dafl_core.config.bundled import BUNDLED_TEACHERS
from dafl_core.data.preprocessing import preprocess_images
from dafl_core.models import device
from tests.helpers import user_models
from tests.helpers.training import (
    build_trainer,
    load_sample,
    measure_accuracy,
    run_trainer,
    train_rgb_teacher,
)


@pytest.fixture(scope="module")
def digits(mnist_subset):
    images, labels = mnist_subset
    return preprocess_images(images[..., None], (1, 32, 32)), labels


@pytest.fixture(scope="module")
def rgb_teacher(tmp_path_factory):
    return train_rgb_teacher(tmp_path_factory.mktemp("rgb_teacher"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_fast_recovers_accuracy_in_each_precision(dtype, digits, monkeypatch):
    monkeypatch.setattr(device, "has_native_bfloat16", lambda _: dtype == torch.bfloat16)
    trainer = build_trainer(steps=40)
    initial_accuracy = measure_accuracy(trainer.student, *digits)
    output_dtypes = set()
    with trainer.student.network.fc2.register_forward_hook(
        lambda _module, _inputs, output: output_dtypes.add(output.dtype)
    ):
        list(trainer.train())
    assert output_dtypes == {dtype}
    assert {weight.dtype for weight in trainer.student.parameters()} == {torch.float32}
    assert measure_accuracy(trainer.student, *digits) > max(0.96, initial_accuracy)


def test_fast_default_student_is_close_to_the_teacher(finished_run):
    estimate = finished_run.estimate
    assert estimate.student.parameters == 15_738
    assert finished_run.status.final_metrics.accuracy > estimate.teacher_accuracy - 0.015


def test_dafl_accuracy(digits):
    assert measure_accuracy(run_trainer(recipe="dafl", steps=150).student, *digits) > 0.78


def test_proxy_accuracy_with_mirrored_digits(digits):
    images = load_sample("mnist-sample")[0][..., ::-1].copy()
    trainer = run_trainer(recipe="proxy", data="mnist-sample", images=images, steps=80)
    assert measure_accuracy(trainer.student, *digits) > 0.42


def test_labels_recipe_uses_ground_truth_labels(digits):
    images, labels = digits
    shifted_labels = (labels + 1) % 10
    trainer = run_trainer(
        recipe="labels", data="mnist-sample", images=images, labels=shifted_labels, steps=50
    )
    assert measure_accuracy(trainer.student, images, shifted_labels) > 0.95


@pytest.mark.parametrize(
    ("recipe", "steps", "min_accuracy"), [("fast", 160, 0.89), ("inversion", 400, 0.75)]
)
def test_batch_norm_rgb_teacher_accuracy(recipe, steps, min_accuracy, rgb_teacher):
    options, images, labels = rgb_teacher
    # A calibrated student starts at its final accuracy, which would hide a fault in training.
    without = ("refit",) if recipe == "fast" else None
    trainer = build_trainer(**options, recipe=recipe, steps=steps, without=without)
    initial_accuracy = measure_accuracy(trainer.student, images, labels)
    list(trainer.train())
    assert measure_accuracy(trainer.teacher, images, labels) > 0.93
    assert measure_accuracy(trainer.student, images, labels) > max(min_accuracy, initial_accuracy)


@pytest.mark.parametrize(
    "model_class", ["SoftmaxOutput", "LogSoftmaxOutput", "TupleOutput", "DictOutput"]
)
def test_other_output_forms_reach_the_accuracy_of_logits(model_class, digits):
    trainer = run_trainer(
        teacher=str(BUNDLED_TEACHERS["mnist"].weights_path),
        arch=f"{user_models.__file__}:{model_class}",
        steps=40,
    )
    assert measure_accuracy(trainer.student, *digits) > 0.96
