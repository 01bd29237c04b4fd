"""Accuracy thresholds at small step counts. Each leaves a margin for other seeds and CPUs."""

import pytest
import torch

from dafl_core.config.bundled import BUNDLED_TEACHERS
from dafl_core.data.preprocessing import preprocess_images
from dafl_core.models import device
from dafl_core.pipeline.stages import distill_student
from dafl_core.training.monitor import StageMonitor
from tests.helpers import user_models
from tests.helpers.training import (
    build_setup,
    build_trainer,
    distill_in_process,
    load_sample,
    measure_accuracy,
    train_rgb_teacher,
    train_student,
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
    setup, initial_accuracies, output_dtypes = build_setup(steps=40), [], set()

    def record_dtype(_module, _inputs, output):
        if len(output) == setup.source.generator_batch_size and output.requires_grad:
            output_dtypes.add(output.dtype)

    def observe_student(student, _frontier):
        initial_accuracies.append(measure_accuracy(student, *digits))
        student.network.fc2.register_forward_hook(record_dtype)

    student = distill_student(setup, StageMonitor(setup.budget, setup.recipe), observe_student)
    assert output_dtypes == {dtype}
    assert {weight.dtype for weight in student.parameters()} == {torch.float32}
    assert measure_accuracy(student, *digits) > max(0.96, *initial_accuracies)


def test_fast_default_student_is_close_to_the_teacher(finished_run):
    profile = finished_run.profile
    assert profile.student.parameters == 15_738
    assert finished_run.status.final_metrics.accuracy > profile.teacher_accuracy - 0.015


def test_dafl_accuracy(digits):
    assert measure_accuracy(distill_in_process(recipe="dafl", steps=150).student, *digits) > 0.78


def test_proxy_accuracy_with_mirrored_digits(digits):
    images = load_sample("mnist-sample")[0][..., ::-1].copy()
    trainer = distill_in_process(recipe="proxy", data="mnist-sample", images=images, steps=80)
    assert measure_accuracy(trainer.student, *digits) > 0.42


def test_labels_recipe_uses_ground_truth_labels(digits):
    images, labels = digits
    shifted_labels = (labels + 1) % 10
    trainer = distill_in_process(
        recipe="labels", data="mnist-sample", images=images, labels=shifted_labels, steps=50
    )
    assert measure_accuracy(trainer.student, images, shifted_labels) > 0.95


@pytest.mark.parametrize(
    ("recipe", "steps", "min_accuracy"), [("fast", 160, 0.89), ("inversion", 400, 0.75)]
)
def test_batch_norm_rgb_teacher_accuracy(recipe, steps, min_accuracy, rgb_teacher):
    options, images, labels = rgb_teacher
    # With no search: a calibrated student's accuracy would hide a fault in training.
    trainer = build_trainer(**options, recipe=recipe, steps=steps)
    initial_accuracy = measure_accuracy(trainer.student, images, labels)
    train_student(trainer)
    assert measure_accuracy(trainer.teacher, images, labels) > 0.93
    assert measure_accuracy(trainer.student, images, labels) > max(min_accuracy, initial_accuracy)


@pytest.mark.parametrize(
    "model_class", ["SoftmaxOutput", "LogSoftmaxOutput", "TupleOutput", "DictOutput"]
)
def test_other_output_forms_reach_the_accuracy_of_logits(model_class, digits):
    trainer = distill_in_process(
        teacher=str(BUNDLED_TEACHERS["mnist"].weights_path),
        arch=f"{user_models.__file__}:{model_class}",
        steps=40,
    )
    assert measure_accuracy(trainer.student, *digits) > 0.96
