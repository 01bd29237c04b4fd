"""The recipe that a trainer resolves, and the progress that it reports."""

import itertools

import numpy as np
import pytest

from dafl_core.config.run_config import RunConfig
from dafl_core.models.teacher_loading import load_teacher
from dafl_core.training.budget import TrainingBudget
from dafl_core.training.trainer_factory import create_trainer
from tests.helpers import photographs, user_models
from tests.helpers.training import build_trainer


def test_student_from_scratch_has_one_recipe_however_it_began(tmp_path):
    student = f"{user_models.__file__}:create_four_class_cnn"
    options = photographs.save_photograph_teacher(tmp_path) | {"student": student, "steps": 1}
    expected = build_trainer(**options, init="scratch")
    assert expected.config.temperature == 12
    teacher, metadata = load_teacher(config := RunConfig(**options))
    resumed = create_trainer(
        teacher, metadata, config, resumed_student=expected.student, is_resumed_from_scratch=True
    )
    for trainer in (build_trainer(**options), resumed):
        assert trainer.describe_recipe() == expected.describe_recipe()
        assert trainer.source.context.is_from_scratch
        assert list(map(type, trainer.optimizers)) == list(map(type, expected.optimizers))


def test_time_left_of_a_step_budget_covers_the_warmup_and_the_steps(tmp_path, monkeypatch):
    options = photographs.save_photograph_teacher(tmp_path)
    trainer = build_trainer(**options, steps=20, without=("refit",))
    # A simulated clock: a generator update in the warmup takes 3 s, and a step 1 s.
    update_counter, update_generator = itertools.count(1), trainer.source.update_generator
    warmup_seconds = 0

    def update_and_count():
        nonlocal warmup_seconds
        if not trainer.optimizers and warmup_seconds < 24:
            warmup_seconds = 3 * next(update_counter)
        return update_generator()

    monkeypatch.setattr(trainer.source, "update_generator", update_and_count)
    monkeypatch.setattr(
        TrainingBudget, "seconds", property(lambda _: warmup_seconds + trainer.step)
    )
    trainer._step_seconds = 1
    reports = list(trainer.train(should_report=lambda _: True))
    fractions = [report.fraction for report in reports]
    assert fractions[0] > 0 and (np.diff(fractions) >= 0).all() and fractions[-1] == 1
    for report in reports:
        assert report.seconds + report.remaining_seconds == pytest.approx(44, abs=2)
