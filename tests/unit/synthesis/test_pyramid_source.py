import pytest
import torch
from torchvision import models

from dafl_core.evaluation.metrics import compute_effective_classes
from dafl_core.models.classifier import Classifier
from dafl_core.models.resolution import select_crop_shape
from dafl_core.storage.arrays import Samples, read_arrays
from dafl_core.storage.run import PHOTOGRAPH_RUNS
from dafl_core.synthesis.augmentation import apply_random_crop
from tests.helpers.photographs import create_residual_network, save_photograph_teacher
from tests.helpers.training import (
    are_states_equal,
    build_trainer,
    distill_in_process,
    measure_accuracy,
)


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    return save_photograph_teacher(tmp_path_factory.mktemp("teacher"))


def synthesize_batch(options, **overrides):
    """The source, and the terms of its first and last update."""
    source = build_trainer(**options, **overrides).source
    source.generator_batch_size = 17
    first, *_, last = (source.update_generator() for _ in range(20))
    return source, first, last


def test_images_fit_the_statistics_and_cover_the_classes(options):
    source, first, last = synthesize_batch(options)
    assert last["statistics"] < 0.5 * first["statistics"]
    images, logits = source.pool.sample_for_display(99)
    assert len(images) == 16  # one is held out
    expected = source.teacher(torch.from_numpy(images) / 255)
    torch.testing.assert_close(torch.from_numpy(logits), expected, atol=0.1, rtol=0)
    assert compute_effective_classes(expected.argmax(dim=1).bincount().numpy()) > 2.8


def test_each_weight_lowers_its_term(options):
    def measure_terms(**weights):
        return synthesize_batch(options, **{"alpha": 0, "beta": 0, "onehot": 0} | weights)[2]

    baseline, unbalanced = measure_terms(), measure_terms(alpha=50)
    assert unbalanced["activation"] < baseline["activation"]
    assert measure_terms(onehot=5)["onehot"] < baseline["onehot"]
    # The baseline's entropy term is at its minimum already.
    assert measure_terms(alpha=50, beta=5000)["entropy"] < unbalanced["entropy"] - 0.02


def test_ablations_change_the_student_for_equal_random_numbers(options):
    def train_student(*without):
        trainer = build_trainer(**options, steps=2, without=without or None)
        # Reseeding keeps an extra random draw from causing the difference.
        for step in range(2):
            torch.manual_seed(step)
            batch = trainer.prepare_batch(0)
            trainer.train_step(batch)
        return trainer.student.state_dict()

    expected = train_student()
    assert are_states_equal(train_student("mixing"), expected)  # no pyramid uses it
    for ablation in ("quota", "statistics", "augmentation", "muon"):
        assert not are_states_equal(train_student(ablation), expected), ablation


def test_small_input_pyramid_gives_a_cifar10_student_near_its_teacher():
    """On the recording's images, which another run generated and this student never sees."""
    setup = distill_in_process(teacher="cifar10", steps=16)
    samples = read_arrays(PHOTOGRAPH_RUNS["cifar10"], Samples)
    assert setup.recipe.source.generator_uses_shifts
    # Pruned by magnitude and untrained, it scores 0.15.
    assert measure_accuracy(setup.student, samples.images, samples.labels) > 0.7


@pytest.mark.parametrize(
    ("shape", "expected"),
    [((3, 224, 224), (3, 128, 128)), ((3, 96, 384), (3, 96, 224)), ((3, 32, 32), (3, 32, 32))],
)
def test_crop_shape(shape, expected):
    assert select_crop_shape(Classifier(create_residual_network(), shape, (0,), (1,))) == expected


def test_fixed_size_network_is_not_cropped():
    network = models.VisionTransformer(224, 32, 1, 1, 8, 8, num_classes=3)
    assert select_crop_shape(Classifier(network, (3, 224, 224), (0,), (1,))) == (3, 224, 224)


@pytest.mark.parametrize("seed", range(3))
def test_crop_keeps_the_scale_of_each_axis(seed):
    torch.manual_seed(seed)
    ramps = torch.stack(torch.meshgrid(torch.arange(60), torch.arange(200), indexing="ij")) / 200
    crops = 200 * apply_random_crop(ramps.expand(9, -1, -1, -1), (40, 50), min_area=1)
    steps = crops[:, 0].diff(dim=1), crops[:, 1].diff(dim=2)
    assert [float(step.abs().median()) for step in steps] == pytest.approx([1, 1], abs=0.01)
