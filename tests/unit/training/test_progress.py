"""The progress that each stage reports, and a stop in each."""

import numpy as np
import pytest

from dafl_core.models.profiling import count_flops
from dafl_core.pipeline.stages import distill_student
from dafl_core.storage.schema import Stage
from dafl_core.training.budget import TrainingBudget
from dafl_core.training.monitor import StageMonitor
from tests.helpers import photographs
from tests.helpers.training import build_setup


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr("dafl_core.models.device.select_cpu_batch_size", lambda _: 16)


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    return photographs.save_photograph_teacher(tmp_path_factory.mktemp("teacher"))


def collect_reports(setup, reports, **hooks):
    """Returns the student."""
    monitor = StageMonitor(
        setup.budget,
        setup.recipe,
        on_progress=reports.append,
        should_report=lambda _: True,
        **hooks,
    )
    return distill_student(setup, monitor)


def test_time_left_of_a_step_budget_covers_the_warmup_and_the_steps(options, monkeypatch):
    setup, clock, reports = build_setup(**options, steps=20, without=("refit",)), [0], []
    # A simulated clock: a generator update in the warmup takes 3 s, and a step 1 s.
    update_generator = setup.source.update_generator

    def update_and_count():
        clock[0] += 3 * (clock[0] < 24)
        return update_generator()

    def count_step(_module, _inputs, output):
        clock[0] += output.requires_grad

    monkeypatch.setattr(setup.source, "update_generator", update_and_count)
    setup.student.register_forward_hook(count_step)
    monkeypatch.setattr(TrainingBudget, "seconds", property(lambda _: clock[0]))
    collect_reports(setup, reports, step_seconds=1)
    fractions = [report.fraction for report in reports]
    assert fractions[0] > 0 and (np.diff(fractions) >= 0).all() and fractions[-1] == 1
    for report in reports:
        assert report.seconds + report.remaining_seconds == pytest.approx(44, abs=2)


def test_each_stage_reports_in_order(options):
    collect_reports(build_setup(**options, steps=20), reports := [])
    keys = [(list(Stage).index(report.stage), report.stage_fraction) for report in reports]
    assert keys == sorted(keys) and {report.stage for report in reports} == set(Stage) - {"export"}
    assert len({fraction for index, fraction in keys if index == 1}) > 2


@pytest.mark.parametrize("stage", ["synthesis", "sensitivity", "search", "training"])
def test_stop_in_any_stage_keeps_a_half_student(stage, options):
    setup, reports = build_setup(**options, steps=60), []
    student = collect_reports(
        setup, reports, should_stop=lambda: any(report.stage == stage for report in reports)
    )
    assert reports[-1].step == 1 and sum(report.stage == stage for report in reports) <= 4
    assert student is not setup.student
    assert count_flops(student) <= 0.6 * count_flops(setup.teacher)
