"""Teacher forcing, the adversarial term and the decoder that batches share."""

import copy

import pytest
import torch
from torch import nn

from dafl_core.losses import compute_adversarial_loss, compute_distillation_loss
from dafl_core.models.classifier import Classifier
from dafl_core.models.hooks import HookPoint, capture_activations
from dafl_core.synthesis.augmentation import apply_flip_and_shift
from dafl_core.training.teacher_forcing import compute_forcing_masks, force_block_outputs
from tests.helpers.photographs import create_gratings, save_photograph_teacher
from tests.helpers.training import are_states_equal, build_trainer, measure_accuracy, run_trainer


@pytest.fixture
def options(monkeypatch):
    monkeypatch.setattr("dafl_core.models.device.select_cpu_batch_size", lambda _: 4)
    return {"teacher": "cifar100", "student": "resnet20", "init": "scratch"}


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
    first, middle, last = (compute_forcing_masks(noise, f) for f in (0, 0.25, 0.9))
    assert first.all() and 0.4 < middle.float().mean() < 0.7 and not len(last)


@pytest.mark.parametrize("seed", range(4))
def test_adversarial_loss_counts_only_images_on_which_both_agree(seed):
    torch.manual_seed(seed)
    student, teacher = torch.randn(2, 64, 3)
    agrees = student.argmax(dim=1) == teacher.argmax(dim=1)
    expected = -compute_distillation_loss(student[agrees], teacher[agrees], 1) * agrees.sum() / 64
    torch.testing.assert_close(compute_adversarial_loss(student, teacher), expected)


@pytest.mark.parametrize("seed", range(3))
def test_flip_and_shift_moves_whole_pixels_within_an_eighth_of_a_side(seed):
    torch.manual_seed(seed)
    coordinates = torch.stack(torch.meshgrid(torch.arange(17), torch.arange(33), indexing="ij"))
    images = apply_flip_and_shift(coordinates.expand(200, -1, -1, -1))
    assert set(images[:, 0, 8, 16].tolist()) == set(range(6, 11))
    assert set(images[:, 1, 8, 16].tolist()) == set(range(12, 21))
    assert set((images[:, 1, 8, 17] - images[:, 1, 8, 16]).tolist()) == {-1, 1}


def test_decoder_is_kept_between_batches(options):
    source = build_trainer(**options).source
    decoder = source._decoder
    states = []
    for _ in range(2):
        buffer_length = len(source.replay_buffer)
        while len(source.replay_buffer) == buffer_length:
            source.update_generator()
        states.append(copy.deepcopy(decoder.state_dict()))
    assert source._decoder is decoder and not are_states_equal(*states)


def test_adversarial_term_reads_a_copy_whatever_the_threads_timing(options, monkeypatch):
    monkeypatch.setattr("dafl_core.training.trainer._STUDENT_COPY_INTERVAL", 6)
    monkeypatch.setattr("dafl_core.training.trainer._MIN_ADVERSARIAL_IMAGE_COUNT", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    first, second = (run_trainer(**options, steps=20) for _ in range(2))
    assert first.device_config.prefetch_enabled
    assert are_states_equal(first.student.state_dict(), second.student.state_dict())
    assert "adversarial" in first.source.update_generator()
    assert not are_states_equal(first.source.student_copy.state_dict(), first.student.state_dict())


def test_student_from_scratch_learns_the_classes(tmp_path, monkeypatch):
    monkeypatch.setattr("dafl_core.models.device.select_cpu_batch_size", lambda _: 16)
    trainer = run_trainer(**save_photograph_teacher(tmp_path), init="scratch", steps=160)
    assert measure_accuracy(trainer.student, *create_gratings(128, seed=1)) > 0.7
