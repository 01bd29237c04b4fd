import pytest
import torch

import dafl_core
from dafl_core.models.cuda_graphs import GraphedPass
from tests.helpers.training import (
    build_trainer,
    distill_in_process,
    measure_accuracy,
    save_random_rgb_teacher,
    train_rgb_teacher,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a CUDA device")


def test_auto_selects_cuda_and_the_student_continues_on_a_cpu():
    assert dafl_core.forecast().device == "cuda"
    run = dafl_core.distill(steps=120)
    assert (run.state, run.message) == ("finished", "")
    assert run.accuracy > 0.96
    assert dafl_core.evaluate(run, "mnist-sample").accuracy == pytest.approx(run.accuracy, abs=2e-3)
    assert dafl_core.resume(run, steps=20, device="cpu").accuracy > 0.96


@pytest.mark.parametrize(
    ("recipe", "data", "steps", "min_accuracy"),
    [
        ("dafl", None, 300, 0.8),
        ("paper", None, 1000, 0.3),
        ("proxy", "fashion-sample", 300, 0.25),
        ("labels", "mnist-sample", 100, 0.95),
    ],
)
def test_recipe_accuracy(recipe, data, steps, min_accuracy):
    assert dafl_core.distill(recipe=recipe, data=data, steps=steps).accuracy > min_accuracy


@pytest.mark.parametrize("recipe", ["fast", "inversion"])
def test_batch_norm_rgb_teacher_accuracy(recipe, tmp_path):
    options, images, labels = train_rgb_teacher(tmp_path)
    trainer = distill_in_process(**options, device="cuda", recipe=recipe, steps=400)
    assert measure_accuracy(trainer.student, images, labels) > 0.7


@pytest.mark.parametrize("match", ["blocks", "features", "fsp"])
@pytest.mark.parametrize("recipe", ["fast", "dafl", "noise", "inversion"])
def test_no_step_synchronizes_with_the_host(recipe, match, tmp_path):
    options = save_random_rgb_teacher(tmp_path)
    # Enough steps for each generator to restart.
    trainer = build_trainer(**options, device="cuda", recipe=recipe, match=match, steps=205)
    # Caches are filled and graphs captured first; a capture does synchronize.
    for _ in range(25):
        trainer.train_step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        while trainer.step < trainer.budget.max_steps:
            trainer.train_step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(
        weight.is_cuda and weight.isfinite().all() for weight in trainer.student.parameters()
    )


@pytest.mark.parametrize("synchronizes", [False, True])
def test_graphed_pass_equals_the_eager_pass(synchronizes):
    weight = torch.ones(3, device="cuda", requires_grad=True)

    def compute_gradient(inputs):
        loss = (weight * inputs).sum() * (float(inputs.max() > -1) if synchronizes else 1)
        loss.backward()
        return {"loss": loss}

    gradient_pass = GraphedPass([weight])
    for row_count in [2] * 6 + [5, 2, 2]:
        inputs = torch.rand(row_count, 3, device="cuda")
        torch.testing.assert_close(
            gradient_pass.run(compute_gradient, inputs)["loss"], inputs.sum()
        )
        torch.testing.assert_close(weight.grad, inputs.sum(dim=0))
    assert gradient_pass.is_captured != synchronizes


def test_student_from_scratch_replays_graphs_without_synchronizing():
    options = {"teacher": "cifar10", "student": "resnet20", "init": "scratch", "steps": 700}
    trainer = build_trainer(**options, device="cuda")
    # By then forcing has ended, with a new capture.
    first, *_ = (trainer.train_step()["features"] for _ in range(400))
    torch.cuda.set_sync_debug_mode("error")
    try:
        *_, last = (trainer.train_step()["features"] for _ in range(300))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert trainer._gradient_pass.is_captured and last < 0.2 * first


def test_inherited_student_steps_without_synchronizing():
    trainer = build_trainer(teacher="cifar10", steps=100, device="cuda")
    first, *_ = (trainer.train_step()["features"] for _ in range(70))
    torch.cuda.set_sync_debug_mode("error")
    try:
        *_, last = (trainer.train_step()["features"] for _ in range(30))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert type(trainer.optimizers[0]).__name__ == "EigenbasisAdam" and last < first
