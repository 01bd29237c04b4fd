"""What is stated about recall, warnings, missed targets, progress and untrained results."""

import re
from copy import replace

import pytest

from dafl_core.errors import Message
from dafl_core.reporting import deployment_views, evaluation_views, model_views, run_views
from dafl_core.reporting.comparison_views import create_run_row
from dafl_core.reporting.i18n import Translator
from dafl_core.reporting.live_view import build_progress
from dafl_core.reporting.report import render_report
from dafl_core.storage.quality_warnings import list_missed_targets
from dafl_core.storage.queries import find_matching_evaluation, supports_noise_baseline
from dafl_core.storage.run import DEMO_RUN
from dafl_core.storage.schema import ClassRecall, Evaluation, Progress, Stage, State, Status
from tests.helpers.stored_runs import copy_recorded_run

ENGLISH = Translator("en")
EVALUATION = Evaluation(
    accuracy=0.99, teacher_accuracy=0.99, agreement=1, eval_name="test.npz", eval_size=80
)


def create_recall(name, recall):
    return ClassRecall(
        name=name, count=5, recall=recall, teacher_recall=1, lost_count=round(5 * (1 - recall))
    )


@pytest.mark.parametrize("class_count", [2, 1000])
def test_recall_table_starts_with_the_largest_loss(class_count):
    recalls = [create_recall(str(index), 1) for index in range(class_count - 1)]
    recalls.append(create_recall("<rare>", 0.2))
    table = evaluation_views.build_recall_table(recalls, "Student", ENGLISH)
    visible, _, collapsed = str(table).partition("<details>")
    assert re.findall("<td>(.*?)</td>", visible)[:5] == [
        *("&lt;rare&gt;", "5", "100.0%", "20.0%", "-80.0")
    ]
    assert visible.count("<tr><td>") == min(class_count, 10)
    assert collapsed.count("<tr><td>") == max(class_count - 10, 0)


def test_report_has_recall_only_where_it_is_stored(store):
    run = copy_recorded_run(store)
    run.append_evaluation(replace(EVALUATION, recall_by_class=[create_recall("rare", 1)]))
    run.append_evaluation(replace(EVALUATION, eval_name="old.npz"))
    report = render_report(store, run, ENGLISH)
    assert "Recall by class on test.npz" in report and "Recall by class on old" not in report


@pytest.mark.parametrize(
    ("settings", "precision", "expected"),
    [
        ({"student": "teacher", "precision": "int8"}, "int8", "the teacher itself, in int8"),
        ({"max_drop": 5}, "float32", "Nothing faster stayed within the limit"),
    ],
)
def test_teacher_weights_are_not_called_a_trained_student(settings, precision, expected, store):
    run = copy_recorded_run(store, **settings)
    run.set_profile(replace(run.profile, is_student_teacher=True, precision=precision))
    report = render_report(store, run, ENGLISH)
    assert expected in run_views.format_run_summary(run, ENGLISH)
    for text in ("strongest units", "An inherited student", "copies the answers"):
        assert text not in report
    assert not supports_noise_baseline(run)


def test_missed_target_is_stated_once(store):
    run = copy_recorded_run(store, speedup=1000)
    run.set_status(replace(run.status, state=State.FAILED, message=list_missed_targets(run)[0]))
    report, row = render_report(store, run, ENGLISH), create_run_row(run, ENGLISH)
    assert "<h1>The target was missed." in report and ENGLISH("trouble.failed") not in report
    assert report.count("was missed by") == row.warning.count("was missed by") == 1
    assert row.state_label == "Target missed"


@pytest.mark.parametrize("source", ["teacher check", "candidate"])
def test_deploy_headline_asks_for_a_check_beside_a_warning(source):
    deployment, warnings = DEMO_RUN.read_deployment(), [Message("Something is wrong.")]
    candidate = replace(deployment.candidates[-1], warnings=[])
    assert "Check" not in deployment_views.format_headline(DEMO_RUN, deployment, candidate, ENGLISH)
    if source == "candidate":
        candidate = replace(candidate, warnings=warnings)
    else:
        deployment = replace(deployment, warnings=warnings)
    arguments = DEMO_RUN, deployment, candidate, ENGLISH
    assert deployment_views.format_headline(*arguments).startswith("Check this result.")
    (notice,) = deployment_views.build_warnings(*arguments)
    assert warnings[0] in notice


def test_check_shows_student_warnings_first_and_file_sizes():
    profile = DEMO_RUN.profile
    profile = replace(
        profile,
        teacher=replace(profile.teacher, file_bytes=7_770_000),
        student=replace(profile.student, file_bytes=333_000),
        student_warnings=[Message("An output is lost.")],
    )
    elements = model_views.build_profile(profile, ENGLISH)
    assert "An output is lost." in elements[0]
    assert "333 kB" in elements[-1] and "7.77 MB" in elements[-1]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"remaining_seconds": 8.2}, "before the first step · 9 s left"),
        ({"stage": Stage.SEARCH, "stage_fraction": 0.4}, "Choosing the student (40%)"),
        ({"step": 7}, "Training · 7 steps"),
        ({"step": 7, "fraction": 0.995, "remaining_seconds": 20}, "Training · 20 s left · 7 steps"),
    ],
)
def test_progress_states_the_phase_and_only_a_known_time(values, expected, store):
    run = store.create_run(DEMO_RUN.config)
    run.set_status(Status(state=State.RUNNING, progress=Progress(seconds=1, **values)))
    assert f"{expected}</b>" in build_progress(run, ENGLISH)


def test_evaluations_match_by_content_where_both_have_an_id(store):
    run = copy_recorded_run(store)
    run.append_evaluation(stored := replace(EVALUATION, eval_id="aaaa"))
    assert find_matching_evaluation(run, replace(stored, eval_name="renamed.npz")) == stored
    assert find_matching_evaluation(run, replace(stored, eval_id="bbbb")) is None
    assert find_matching_evaluation(run, EVALUATION) == stored
