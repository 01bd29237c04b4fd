import copy
import gc
import sys
import weakref
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import dafl_core
from dafl_core.config.recipes import RECIPES
from dafl_core.config.run_config import RunConfig
from dafl_core.errors import DaflError, NonFiniteLossError
from dafl_core.pipeline import run_setup
from dafl_core.storage.run import ModelFile
from dafl_core.synthesis import priors
from dafl_core.teachers.loading import load_teacher
from dafl_core.training import budget
from dafl_core.training.eigenbasis_adam import EigenbasisAdam
from dafl_core.training.step_timing import measure_step_seconds
from dafl_core.training.trainer import DistillationTrainer
from tests.helpers.photographs import save_photograph_teacher
from tests.helpers.training import (
    are_states_equal,
    build_setup,
    build_trainer,
    distill_in_process,
    save_random_rgb_teacher,
    train_student,
)

SYNTHETIC_RECIPES = ["fast", "dafl", "noise", "inversion"]


@pytest.fixture(scope="module")
def rgb_options(tmp_path_factory):
    return save_random_rgb_teacher(tmp_path_factory.mktemp("teacher"))


@pytest.fixture
def single_thread():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture(params=[False, True], ids=["sequential", "prefetching"])
def build_threaded_trainer(request, single_thread):
    def build(**options):
        trainer = build_trainer(**options)
        trainer.device_config = replace(trainer.device_config, prefetch_enabled=request.param)
        return trainer

    return build


def build_recipe_trainer(recipe, **options):
    if RECIPES[recipe].source.requires_images:
        images = np.zeros((4, *options["input_shape"]), dtype=np.uint8)
        options |= {"data": "mnist-sample", "images": images, "labels": np.arange(4)}
    return build_trainer(recipe=recipe, **options)


def test_evaluation_data_does_not_affect_the_weights(finished_run, store):
    result = dafl_core.distill(steps=120, eval="none")
    assert result.accuracy is None
    actual, expected = (
        run.get_model_path(ModelFile.STUDENT_WEIGHTS).read_bytes()
        for run in (store.open_run(result.run), finished_run)
    )
    assert actual == expected


@pytest.mark.parametrize("recipe", SYNTHETIC_RECIPES)
def test_teacher_is_unchanged(recipe, rgb_options):
    trainer = distill_in_process(**rgb_options, recipe=recipe, steps=6)
    expected = torch.load(rgb_options["teacher"])
    assert are_states_equal(trainer.teacher.network.state_dict(), expected)


@pytest.mark.parametrize("init", ["inherit", "scratch"])
def test_every_recipe_starts_from_the_same_student(init, rgb_options):
    expected, *others = (
        build_recipe_trainer(recipe, **rgb_options, init=init).student.state_dict()
        for recipe in RECIPES
    )
    assert all(are_states_equal(expected, other) for other in others)


@pytest.mark.parametrize("recipe", RECIPES)
def test_priors_are_scored_once_and_only_if_used(recipe, rgb_options, monkeypatch):
    calls = []

    def record_call(*arguments):
        calls.append(arguments)
        return priors.score_priors(*arguments)

    monkeypatch.setattr(run_setup, "score_priors", record_call)
    build_recipe_trainer(recipe, **rgb_options)
    assert len(calls) == (recipe == "fast")


def test_inversion_requires_batch_norm():
    with pytest.raises(DaflError, match=r"--recipe inversion: .*BatchNorm"):
        build_trainer(recipe="inversion")


@pytest.mark.parametrize(("init", "is_updated"), [("scratch", True), ("inherit", False)])
def test_only_a_scratch_student_updates_batch_norm_statistics(init, is_updated, rgb_options):
    trainer = build_trainer(**rgb_options, init=init, steps=2)
    initial_mean = trainer.student.network[1].running_mean.clone()
    trainer.train_step()
    assert torch.equal(trainer.student.network[1].running_mean, initial_mean) != is_updated
    assert not any(layer.training for layer in trainer.student.modules())


def test_prefetching_and_timing_do_not_change_the_student(rgb_options, single_thread):
    expected = build_trainer(**rgb_options, steps=25)
    for _ in range(25):
        expected.train_step()
    actual = build_trainer(**rgb_options, steps=25)
    actual.device_config = replace(actual.device_config, prefetch_enabled=True)
    assert measure_step_seconds(actual.student, actual.recipe, actual.source.context) > 0
    torch.set_num_threads(2)
    train_student(actual)
    assert torch.get_num_threads() == 2
    assert are_states_equal(actual.student.state_dict(), expected.student.state_dict())


def test_stop_request_ends_training_after_the_current_step(build_threaded_trainer, rgb_options):
    trainer = build_threaded_trainer(**rgb_options, steps=10_000)
    reports = train_student(trainer, should_stop=lambda: trainer.step == 7)
    assert (reports[0].step, reports[-1].step) == (1, 7)


def test_report_request_ends_the_interval(build_threaded_trainer, rgb_options, monkeypatch):
    monkeypatch.setattr(budget, "time", SimpleNamespace(perf_counter=lambda: 0.0))
    trainer = build_threaded_trainer(**rgb_options, steps=11)
    reports = train_student(trainer, should_report=lambda step_count: step_count >= 3)
    assert [report.step for report in reports] == [1, 4, 7, 10, 11]


def test_time_budget_counts_only_training(build_threaded_trainer, rgb_options, monkeypatch):
    clock = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(budget, "time", SimpleNamespace(perf_counter=lambda: clock.seconds))
    trainer = build_threaded_trainer(**rgb_options, seconds=2)

    def advance_clock(_module, _inputs, output):
        clock.seconds += 0.125 * (len(output) > 2)  # shapes are traced with two images

    trainer.student.register_forward_hook(advance_clock)
    reports = train_student(trainer, lambda _: setattr(clock, "seconds", clock.seconds + 100))
    assert [report.step for report in reports] == [1, 5, 9, 13, 16]
    assert (reports[-1].seconds, reports[-1].fraction) == (2, 1)


def test_non_finite_loss_restores_the_last_finite_student(build_threaded_trainer):
    trainer = build_threaded_trainer(steps=12)
    states = []

    def corrupt_teacher(_progress):
        states.append(copy.deepcopy(trainer.student.state_dict()))
        trainer.teacher.network.fc2.bias.fill_(torch.nan)

    with pytest.raises(NonFiniteLossError, match="distillation loss"):
        train_student(trainer, corrupt_teacher)
    (expected,) = states
    assert are_states_equal(trainer.student.state_dict(), expected)


@pytest.mark.parametrize(
    ("recipe", "is_large"), [*((name, False) for name in SYNTHETIC_RECIPES), ("fast", True)]
)
def test_step_stays_on_its_device_and_reads_no_value(
    recipe, is_large, rgb_options, tmp_path, monkeypatch
):
    """Meta tensors have no values, so anything that would synchronize with a GPU raises."""
    options = save_photograph_teacher(tmp_path) if is_large else rgb_options
    config = RunConfig(**options, recipe=recipe, match="features", steps=6)
    teacher, metadata = load_teacher(config)
    student = build_setup(**options).student.to("meta")
    # These read values, before the first step.
    monkeypatch.setattr(priors, "_has_dataset_normalization", lambda _: False)
    monkeypatch.setattr(
        run_setup, "score_priors", lambda model, _: priors.create_uniform_mixture(model)
    )
    monkeypatch.setattr("dafl_core.training.optimizer._freeze_unchanged_layers", lambda *_: None)
    # Autocast, fused Adam and batch_norm_update_stats have no meta kernels.
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    monkeypatch.setattr(torch, "_fused_adam_", lambda *_, **__: None)
    monkeypatch.setattr(
        sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", lambda _: None
    )
    monkeypatch.setattr(
        torch, "batch_norm_update_stats", lambda x, *_: torch.var_mean(x, (0, 2, 3))[::-1]
    )
    setup = run_setup.create_setup(teacher.to("meta"), metadata, config, resumed_student=student)
    trainer = DistillationTrainer(student, setup.source, setup.recipe, setup.budget)
    for _ in range(6):
        assert all(term.is_meta for term in trainer.train_step().values())
    assert isinstance(trainer.optimizers[0], EigenbasisAdam) == is_large


def test_trainer_and_source_are_freed_without_the_garbage_collector():
    trainer = build_trainer(steps=1)
    trainer.train_step()
    references = weakref.ref(trainer), weakref.ref(trainer.source)
    gc.disable()
    try:
        del trainer
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()
