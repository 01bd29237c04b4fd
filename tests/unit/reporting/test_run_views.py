"""What the headline, the report and the weight sentence state about a stored run."""

import re
from copy import replace

import numpy as np
import pytest

from dafl_core.config.bundled import BUNDLED_TEACHERS, get_object_scale
from dafl_core.config.presets import PRESETS
from dafl_core.reporting import html, run_views, svg_charts, weight_views
from dafl_core.reporting.colormaps import normalize_brightness
from dafl_core.reporting.i18n import Translator
from dafl_core.reporting.report import render_report
from dafl_core.reporting.weight_effects import format_weight_effects
from dafl_core.storage.arrays import (
    Predictions,
    RealClassMeans,
    read_arrays,
    read_last_snapshot,
    write_arrays,
)
from dafl_core.storage.previews import find_recorded_sweep, read_preview_grid
from dafl_core.storage.run import DEMO_RUN, Run
from dafl_core.storage.schema import Evaluation, LossWeights, WeightChange
from tests.helpers.stored_runs import copy_recorded_run

ENGLISH = Translator("en")


def set_metrics(run, **values):
    run.set_status(replace(run.status, final_metrics=replace(run.status.final_metrics, **values)))


def set_seconds(run, seconds):
    run.set_status(replace(run.status, progress=replace(run.status.progress, seconds=seconds)))


def change_beta(run, step, beta):
    weights = LossWeights(onehot=1, alpha=0.1, beta=beta)
    run.append_weight_change(WeightChange(step=step, seconds=1, weights=weights))


def test_runs_with_equal_settings_and_times_have_different_labels(store):
    runs = [copy_recorded_run(store, index) for index in range(2)]
    assert len({run_views.format_run_label(run, ENGLISH) for run in runs}) == 2


def test_headline_beside_a_warning_claims_no_success(store):
    run = copy_recorded_run(store)
    assert " kept " in run_views.format_run_summary(run, ENGLISH)
    set_metrics(run, accuracy=0.25)
    assert run_views.format_run_summary(run, ENGLISH).startswith("Check this result")
    assert "25.0%" in run_views.build_run_warnings(run, ENGLISH)[0]


def test_short_budget_forecast_ends_with_the_run(store):
    run = copy_recorded_run(store)
    profile = replace(run.profile, expected_steps=1, suggested_seconds=30)
    run.write_json("forecast.json", profile)
    assert "about 1 step," in run_views.format_budget_warnings(profile, ENGLISH)[0]
    assert run_views.build_run_warnings(Run(run.directory), ENGLISH) == []


def test_continued_run_reports_its_whole_history(store):
    parent = copy_recorded_run(store, 0, recipe="real", data="/images")
    set_seconds(parent, 30)
    set_metrics(parent, real_image_count=500)
    run = copy_recorded_run(store, 1)
    set_seconds(run, 3)
    history = {"parent": parent.id, "ancestors": parent.list_history()}
    run.write_json("config.json", run.read_json("config.json", dict) | history)
    report = render_report(store, Run(run.directory), ENGLISH)
    assert "after 33 seconds on 500 real images" in report
    assert "this one took 3.0 s" in report and "Not data-free" in report


def test_report_has_every_evaluation_and_one_accuracy_for_each(store):
    run = copy_recorded_run(store)
    set_metrics(run, accuracy=0.9712)
    run.append_evaluation(
        Evaluation(
            accuracy=0.9125, teacher_accuracy=0.93, agreement=0.95, eval_name="usps", eval_size=80
        )
    )
    report = render_report(store, run, ENGLISH)
    assert "<td>usps</td><td>80</td><td>91.25%</td>" in report
    assert set(re.findall(r"Student (\d+\.\d)%", report)) == {"97.1"}


def test_report_shortens_paths_but_not_class_names(store):
    run = copy_recorded_run(store, classes="T-shirt/top,Trouser", eval="C:\\Users\\me\\test.npz")
    report = render_report(store, run, ENGLISH)
    assert "<td>T-shirt/top,Trouser</td>" in report and "<td>test.npz</td>" in report


@pytest.mark.parametrize("recipe", ["fast", "proxy", "real", "labels"])
def test_report_shows_training_images_only_if_they_are_generated(store, recipe):
    run = copy_recorded_run(store, recipe=recipe, data=None if recipe == "fast" else "/images")
    report, snapshot = render_report(store, run, ENGLISH), read_last_snapshot(run)
    for image in (snapshot.examples[0, 0], normalize_brightness(snapshot.means)[0]):
        assert (html.build_image(image, "0") in report) == (recipe == "fast")


def test_report_omits_the_mean_of_few_real_images(store):
    run = copy_recorded_run(store)
    predictions = read_arrays(run, Predictions)
    labels = predictions.labels.copy()
    labels[np.flatnonzero(labels == 0)[9:]] = 1
    write_arrays(run, replace(predictions, labels=labels))
    means = normalize_brightness(read_arrays(run, RealClassMeans).means)
    report = render_report(store, run, ENGLISH)
    assert html.build_image(means[0], "0") not in report
    assert html.build_image(means[1], "1") in report


def test_weight_changes_are_marked_on_curves_and_steps(store):
    run = copy_recorded_run(store)
    for step, beta in ((100, 2), (100, 0), (200, 5)):
        change_beta(run, step, beta)
    labels = weight_views.format_step_labels(run, [50, 100, 200], ENGLISH)
    assert list(labels.values()) == ["50", "100 ◆ β 5 → 0", "200 ◆ β 0 → 5"]
    report = render_report(store, run, ENGLISH)
    assert "β 5 → 0</text>" in report and "<td>β 0 → 5</td>" in report


def test_weight_sentence_states_each_changed_weight_and_other_differences(store):
    previous_run, run = copy_recorded_run(store, 0), copy_recorded_run(store, 1, beta=0)
    set_metrics(previous_run, effective_classes=9.9, accuracy=0.96)
    set_metrics(run, effective_classes=2.0, accuracy=0.5)
    assert format_weight_effects(run, previous_run, ENGLISH) == (
        "Against the previous run, β 5 → 0 took the classes in use from 9.9 to 2.0; "
        "accuracy went from 96.0% to 50.0%."
    )
    other_run = copy_recorded_run(store, 2, alpha=1, onehot=0, recipe="dafl")
    sentence = format_weight_effects(other_run, previous_run, ENGLISH)
    assert "α 0.1 → 1 took" in sentence and "one-hot 1 → 0 took" in sentence
    assert "β" not in sentence and sentence.endswith("(also different: “Recipe”).")
    assert format_weight_effects(store.create_run(DEMO_RUN.config), run, ENGLISH) == ""


def test_shared_histogram_limit_fits_the_tallest_bar():
    uniform, collapsed = np.ones(10), np.eye(10)[0]
    assert svg_charts.compute_histogram_limit([uniform]) == 0.2
    assert svg_charts.compute_histogram_limit([uniform, collapsed]) == 1
    # 256 images in 25 of 1,000 classes.
    assert (
        svg_charts.compute_histogram_limit([np.bincount(np.arange(256) % 25, minlength=1000)])
        == 0.05
    )


@pytest.mark.parametrize("recipe", ["dafl", "fast"])
@pytest.mark.parametrize("teacher", list(filter(get_object_scale, BUNDLED_TEACHERS)))
def test_each_gray_teacher_has_a_preview_of_each_preset(recipe, teacher):
    grid = read_preview_grid(recipe, teacher)
    for preset in PRESETS.values():
        expected = LossWeights(onehot=preset.onehot, alpha=preset.alpha, beta=preset.beta)
        assert grid.find_nearest_cell(preset)[1] == expected


def test_recorded_accuracy_is_only_for_the_recorded_cell():
    assert find_recorded_sweep(replace(PRESETS["collapse"], seed=4))
    for changes in ({"beta": 4.5}, {"onehot": 0}, {"recipe": "fast"}, {"student": "0.25"}):
        assert find_recorded_sweep(replace(PRESETS["paper"], **changes)) is None
