from dataclasses import replace

import numpy as np
import pytest
import torch

from dafl_core.config.recipes import ABLATION_OVERRIDES, RECIPES
from dafl_core.evaluation.metrics import compute_effective_classes
from dafl_core.models.inference import create_torch_predictor
from dafl_core.synthesis.image_pool import ImageOrigin
from dafl_core.synthesis.optimization import RestartSchedule
from dafl_core.synthesis.sources.dcgan import create_dcgan_generator
from tests.helpers import training
from tests.helpers.training import (
    are_states_equal,
    build_trainer,
    distill_in_process,
    save_random_rgb_teacher,
)


@pytest.fixture(scope="module")
def rgb_options(tmp_path_factory):
    return save_random_rgb_teacher(tmp_path_factory.mktemp("teacher"))


def update_source(update_count, **options):
    """Returns the source and the loss terms of its last update."""
    source = build_trainer(**options).source
    return source, [source.update_generator() for _ in range(update_count)][-1]


def test_beta_balances_the_class_histogram_of_fast():
    def count_effective_classes(beta):
        source, _ = update_source(30, beta=beta)
        logits = create_torch_predictor(source.teacher)(source.pool.sample_for_display(2000).images)
        return compute_effective_classes(np.bincount(logits.argmax(axis=1)))

    assert count_effective_classes(5) > max(9, count_effective_classes(0) + 0.3)


def test_alpha_lowers_the_activation_loss():
    without_alpha, with_alpha = (update_source(9, alpha=alpha)[1] for alpha in (0, 5))
    assert with_alpha["activation"] < without_alpha["activation"]


@pytest.mark.parametrize("recipe", ["fast", "dafl"])
def test_replaced_loss_weights_equal_configured_ones(recipe, rgb_options):
    expected = build_trainer(**rgb_options, recipe=recipe, onehot=0.5, alpha=1, beta=2, steps=6)
    training.train_student(expected)
    actual = build_trainer(**rgb_options, recipe=recipe, steps=6)
    actual.source.loss_weights = {"onehot": 0.5, "activation": 1, "entropy": 2}
    training.train_student(actual)
    assert are_states_equal(actual.student.state_dict(), expected.student.state_dict())


def test_target_class_loss_follows_beta_between_restarts():
    trainer = build_trainer(beta=0)
    for beta in (0, 2.5, 5, 0):
        trainer.source.loss_weights = {"onehot": 0, "activation": 0, "entropy": beta}
        terms = trainer.source.update_generator()
        assert ("quota" in terms) == (beta > 0)
        expected_loss = beta * terms["entropy"] + beta / 5 * terms.get("quota", 0)
        torch.testing.assert_close(terms["generator"], expected_loss)


def test_restart_schedule_uses_each_returned_interval():
    schedule, intervals, update_counts = RestartSchedule(), iter([2, 3, 4]), []
    for _ in range(6):
        schedule.begin_update(intervals.__next__)
        update_counts.append(schedule.update_count)
    assert update_counts == [1, 2, 1, 2, 3, 1]


@pytest.mark.parametrize("ablation", [name for name in ABLATION_OVERRIDES if name != "refit"])
def test_each_ablation_changes_the_student_for_equal_random_numbers(ablation, rgb_options):
    def train_student(**options):
        trainer = build_trainer(**rgb_options, steps=7, **options)
        # Reseeding each phase keeps an extra random draw from causing the difference.
        for step in range(7):
            torch.manual_seed(step)
            trainer.train_step()
        return trainer.student.state_dict()

    assert not are_states_equal(train_student(), train_student(without=(ablation,)))


def test_ablations_remove_their_component(rgb_options):
    def get_terms(*without):
        return update_source(1, **rgb_options, without=without)[1]

    def sample_first_batch(*without):
        return build_trainer(**rgb_options, without=without).prepare_batch(0).images

    full, without_statistics = get_terms(), get_terms("statistics")
    assert get_terms("generator") == {}
    assert full.keys() - get_terms("quota").keys() == {"quota"}
    assert full.keys() - get_terms("painters").keys() == {"quota", "statistics"}
    torch.testing.assert_close(
        full["generator"], without_statistics["generator"] + 100 * full["statistics"]
    )
    assert training.build_setup(**rgb_options, without=("refit",)).constraint is None
    # Replayed images that are not augmented are exact multiples of 1/255.
    levels = 255 * sample_first_batch("mixing", "augmentation")
    torch.testing.assert_close(levels, levels.round())
    mixture = build_trainer(**rgb_options, without=("probe",)).source.context.get_priors()
    assert len(set(mixture.mixture_weights)) == 1


@pytest.mark.parametrize(("paper_images", "is_reused"), [("reuse", True), ("fresh", False)])
def test_paper_reuses_the_generator_batch_by_default(paper_images, is_reused, monkeypatch):
    recipe = RECIPES["paper"]
    small_recipe = replace(recipe, trainer=replace(recipe.trainer, batch_size=8))
    monkeypatch.setitem(RECIPES, "paper", small_recipe)
    source = distill_in_process(recipe="paper", paper_images=paper_images, steps=1).source
    assert (
        torch.equal(source.generate_batch(8).images, source.generate_batch(8).images) == is_reused
    )


def test_dcgan_generator_has_the_authors_parameter_count():
    linear, batch_norms = 101 * 128 * 64, 2 * (128 + 128 + 64)
    convolutions = (128 * 9 + 1) * (128 + 64) + 64 * 9 + 1
    generator = create_dcgan_generator((1, 32, 32))
    actual = sum(weight.numel() for weight in generator.parameters())
    assert actual == linear + batch_norms + convolutions


def test_dataset_that_fills_the_memory_limit_keeps_every_image(monkeypatch):
    images = torch.arange(50, dtype=torch.uint8).view(-1, 1, 1, 1).repeat(1, 1, 32, 32)
    monkeypatch.setattr("dafl_core.models.device.MAX_RESIDENT_IMAGE_BYTES", images.numel())
    source = build_trainer(recipe="real", data="unused", images=images.numpy()).source
    assert source.pool.training.count_images(ImageOrigin.REAL) == 50
    assert torch.equal((255 * source.pool.training.select_images(50)).round(), images)
