"""Runs whose images are learned before the first step, and whose student is pruned on them."""

import numpy as np
import pytest
import torch
from torchvision import models

import dafl_core
from dafl_core.config.run_config import RunConfig
from dafl_core.jobs.run_job import RunCallback, RunRequest, execute_run
from dafl_core.models.profiling import count_parameters
from dafl_core.pipeline.artifacts import load_stored_models
from dafl_core.reporting.i18n import Translator
from dafl_core.reporting.live_view import build_live_view, build_progress
from dafl_core.storage.arrays import read_last_snapshot
from tests.helpers import photographs
from tests.helpers.training import build_trainer, distill_in_process, measure_accuracy


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    return photographs.save_photograph_teacher(tmp_path_factory.mktemp("teacher"))


def test_learned_images_give_a_better_student_than_procedural_ones(options):
    images, _ = test_set = photographs.create_gratings(200, seed=1)
    learned, procedural = (
        distill_in_process(**options, steps=40, without=without)
        for without in (None, ("generator",))
    )

    @torch.no_grad()
    def measure_error(setup):
        pixels = torch.from_numpy(images) / 255
        return (setup.student(pixels) - setup.teacher(pixels)).square().mean()

    assert measure_accuracy(learned.student, *test_set) > 0.95
    assert measure_error(learned) < 0.7 * measure_error(procedural)
    # The stem precedes every pruned layer.
    assert torch.equal(learned.student.network[0].weight, learned.teacher.network[0].weight)


def test_warmup_is_shown_and_can_be_stopped(options, store, tmp_path):
    images, labels = photographs.create_gratings(40, seed=1)
    np.savez(tmp_path / "test.npz", images=images, labels=labels)
    views = []

    class StopInWarmup(RunCallback):
        def on_progress(self, progress):
            (run,) = store.list_runs()
            translate = Translator("en")
            views.append(build_progress(run, translate) + build_live_view(run, None, translate))
            run.request_stop()

    config = RunConfig(**options, seconds=600, eval=str(tmp_path / "test.npz"))
    run = execute_run(store, RunRequest(config=config), StopInWarmup())
    assert "Learning images" in views[0] and "<img" in views[0]
    assert (run.status.state, run.status.message, run.status.progress.step) == ("stopped", "", 1)
    accuracies = [event.accuracy for event in run.read_events() if not event.step]
    assert accuracies == [None, run.profile.initial_accuracy] != [None, None]
    _, student = load_stored_models(run, arch=options["arch"])
    assert run.profile.student.parameters == count_parameters(student)
    assert run.profile.min_useful_steps == 100


def test_cropped_run_exports_samples_at_the_input_size(store, tmp_path, monkeypatch):
    monkeypatch.setattr("dafl_core.models.device.select_cpu_batch_size", lambda _: 8)
    teacher = photographs.create_residual_network(class_count=1000)
    teacher[-1].bias.data[7] = 50
    arguments = {"input_shape": (3, 160, 224), "mean": 0.5, "std": 0.25, "steps": 2}
    run = dafl_core.distill(teacher=teacher, **arguments)
    assert (run.state, run.message) == ("finished", "")
    # That bias gives every image one class, which the student must reproduce.
    assert run.synthetic_agreement > 0.9
    assert read_last_snapshot(store.open_run(run.run)).examples.shape[-2:] == (128, 128)
    dafl_core.export(run, samples=tmp_path / "samples.npz")
    assert np.load(tmp_path / "samples.npz")["images"].shape[1:] == (160, 224, 3)


@pytest.mark.parametrize("match", ["blocks", "features"])
def test_transformer_matches_its_blocks(match):
    torch.manual_seed(0)
    network = models.VisionTransformer(72, 12, 2, 2, 16, 512, num_classes=4)
    torch.nn.init.normal_(network.heads.head.weight)
    options = {"input_shape": photographs.SHAPE, "mean": (0.5,), "std": (0.25,), "match": match}
    trainer = build_trainer(teacher="module:vit", teacher_module=network, **options, steps=2)
    trainer.train_step()
    assert trainer.train_step().keys() == {"distillation", "features"}
    assert "roughness" in trainer.source.update_generator()
