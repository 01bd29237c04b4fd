import numpy as np
import pytest
import torch

from tests.helpers.training import build_trainer, train_student


def test_student_loss_depends_on_an_offset_that_softmax_ignores():
    def compute_loss(is_multi_label):
        trainer = build_trainer(recipe="noise", steps=1)
        trainer.teacher.is_multi_label = is_multi_label
        batch = trainer.prepare_batch(0)
        batch.targets.copy_(trainer.student(batch.images).detach() + 5)
        return trainer.train_step(batch)["distillation"].item()

    assert compute_loss(False) == pytest.approx(0, abs=1e-3)
    assert compute_loss(True) > 1


def test_target_class_loss_ignores_the_other_labels():
    source = build_trainer(recipe="noise").source
    source.teacher.is_multi_label = True
    loss = source.compute_target_class_loss(torch.tensor([[9.0, 0.0, -3.0]]), torch.tensor([1]))
    assert loss.item() == pytest.approx(np.log(2))


def test_labels_recipe_learns_several_labels_for_one_image():
    labels = np.array([[1, 0, 1, 1, 0, 0, 0, 0, 0, 1]])
    images = np.zeros((1, 1, 32, 32), dtype=np.uint8)
    trainer = build_trainer(
        recipe="labels", data="mnist-sample", images=images, labels=labels, steps=15
    )
    trainer.teacher.is_multi_label = True
    train_student(trainer)
    assert (trainer.student(torch.zeros(1, 1, 32, 32)) > 0).tolist() == labels.tolist()
