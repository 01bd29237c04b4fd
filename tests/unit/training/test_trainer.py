import copy
import gc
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
from dafl_core.models.teacher_loading import load_teacher
from dafl_core.storage.run import ModelFile
from dafl_core.synthesis import priors
from dafl_core.training import budget, trainer_factory
from tests.helpers.training import (
    are_states_equal,
    build_trainer,
    run_trainer,
    save_random_rgb_teacher,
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
    trainer = run_trainer(**rgb_options, recipe=recipe, steps=6)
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
def test_priors_are_probed_once_and_only_if_used(recipe, rgb_options, monkeypatch):
    probe_calls = []

    def record_probe(*arguments):
        probe_calls.append(arguments)
        return priors.probe_priors(*arguments)

    monkeypatch.setattr(trainer_factory, "probe_priors", record_probe)
    build_recipe_trainer(recipe, **rgb_options)
    assert len(probe_calls) == (recipe == "fast")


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
    assert actual.measure_step_seconds() > 0
    torch.set_num_threads(2)
    list(actual.train())
    assert torch.get_num_threads() == 2
    assert are_states_equal(actual.student.state_dict(), expected.student.state_dict())


def test_stop_request_ends_training_after_the_current_step(build_threaded_trainer, rgb_options):
    trainer = build_threaded_trainer(**rgb_options, steps=10_000)
    reports = list(trainer.train(should_stop=lambda: trainer.step == 7))
    assert (reports[0].step, reports[-1].step) == (1, 7)


def test_report_request_ends_the_interval(build_threaded_trainer, rgb_options, monkeypatch):
    monkeypatch.setattr(budget, "time", SimpleNamespace(perf_counter=lambda: 0.0))
    trainer = build_threaded_trainer(**rgb_options, steps=11)
    reports = trainer.train(should_report=lambda step_count: step_count >= 3)
    assert [report.step for report in reports] == [1, 4, 7, 10, 11]


def test_time_budget_counts_only_training(build_threaded_trainer, rgb_options, monkeypatch):
    clock = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(budget, "time", SimpleNamespace(perf_counter=lambda: clock.seconds))
    trainer = build_threaded_trainer(**rgb_options, seconds=2)

    def advance_clock(*_):
        clock.seconds += 0.125

    trainer.student.register_forward_hook(advance_clock)
    reports = []
    for report in trainer.train():
        reports.append(report)
        clock.seconds += 100
    assert [report.step for report in reports] == [1, 5, 9, 13, 16]
    assert (reports[-1].seconds, reports[-1].fraction) == (2, 1)


def test_non_finite_loss_restores_the_last_finite_student(build_threaded_trainer):
    trainer = build_threaded_trainer(steps=12)
    reports = trainer.train()
    next(reports)
    expected = copy.deepcopy(trainer.student.state_dict())
    trainer.teacher.network.fc2.bias.fill_(torch.nan)
    with pytest.raises(NonFiniteLossError, match="distillation loss"):
        next(reports)
    assert are_states_equal(trainer.student.state_dict(), expected)


@pytest.mark.parametrize("recipe", SYNTHETIC_RECIPES)
def test_step_stays_on_its_device_and_reads_no_value(recipe, rgb_options, monkeypatch):
    """Meta tensors have no values, so anything that would synchronize with a GPU raises."""
    config = RunConfig(**rgb_options, recipe=recipe, match="features", steps=6)
    teacher, metadata = load_teacher(config)
    student = build_trainer(**rgb_options).student.to("meta")
    # Probing reads values, and precedes the first step.
    monkeypatch.setattr(priors, "_has_dataset_normalization", lambda _: False)
    monkeypatch.setattr(
        trainer_factory, "probe_priors", lambda model, _: priors.create_uniform_mixture(model)
    )
    # Autocast, fused Adam and batch_norm_update_stats have no meta kernels.
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    monkeypatch.setattr(torch.optim.Adam, "step", lambda _: None)
    monkeypatch.setattr(
        torch, "batch_norm_update_stats", lambda x, *_: torch.var_mean(x, (0, 2, 3))[::-1]
    )
    trainer = trainer_factory.create_trainer(
        teacher.to("meta"), metadata, config, resumed_student=student
    )
    for _ in range(6):
        assert all(term.is_meta for term in trainer.train_step().values())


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
