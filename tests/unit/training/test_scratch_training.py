"""Teacher forcing, and students that start from random weights."""

import pytest
import torch
from torch import nn

from dafl_core.models.classifier import Classifier
from dafl_core.models.hooks import HookPoint, capture_activations
from dafl_core.synthesis.augmentation import apply_flip_and_shift
from dafl_core.training.teacher_forcing import compute_forcing_masks, force_block_outputs
from tests.helpers.photographs import create_gratings, save_photograph_teacher
from tests.helpers.training import distill_in_process, measure_accuracy


def test_forcing_replaces_the_next_input_but_not_the_matched_output():
    network = nn.Sequential(nn.Conv2d(1, 2, 1), nn.Flatten(), nn.Linear(32, 3))
    student, point = Classifier(network, (1, 4, 4), (0,), (1,)), HookPoint("0")
    images, features = torch.rand(2, 1, 4, 4), torch.rand(2, 2, 4, 4)
    with (
        capture_activations(student, [point]) as outputs,
        force_block_outputs(student, {point: features}, torch.tensor([[True, False]])),
    ):
        logits = student(images)
    torch.testing.assert_close(outputs[point], network[0](images))
    torch.testing.assert_close(logits[0], network[1:](features)[0])
    torch.testing.assert_close(logits[1], student(images)[1])


def test_forcing_starts_with_every_image_and_ends_before_training_does():
    noise = torch.rand(4, 500, generator=torch.Generator().manual_seed(0))
    first, middle, last = (compute_forcing_masks(noise, f, 0.5) for f in (0, 0.25, 0.9))
    assert first.all() and 0.4 < middle.float().mean() < 0.7 and not len(last)


@pytest.mark.parametrize("seed", range(3))
def test_flip_and_shift_moves_whole_pixels_within_an_eighth_of_a_side(seed):
    torch.manual_seed(seed)
    coordinates = torch.stack(torch.meshgrid(torch.arange(17), torch.arange(33), indexing="ij"))
    images = apply_flip_and_shift(coordinates.expand(200, -1, -1, -1))
    assert set(images[:, 0, 8, 16].tolist()) == set(range(6, 11))
    assert set(images[:, 1, 8, 16].tolist()) == set(range(12, 21))
    assert set((images[:, 1, 8, 17] - images[:, 1, 8, 16]).tolist()) == {-1, 1}


def test_student_from_scratch_learns_the_classes(tmp_path, monkeypatch):
    monkeypatch.setattr("dafl_core.models.device.select_cpu_batch_size", lambda _: 16)
    trainer = distill_in_process(**save_photograph_teacher(tmp_path), init="scratch", steps=160)
    assert measure_accuracy(trainer.student, *create_gratings(128, seed=1)) > 0.7
