import shutil
from copy import replace

import numpy as np
import pytest
from markupsafe import escape

from dafl_core.config.run_config import RunConfig
from dafl_core.reporting import comparison_views, plotly_charts
from dafl_core.reporting.i18n import LANGUAGES, Translator
from dafl_core.reporting.live_view import build_live_view
from dafl_core.reporting.report import render_report
from dafl_core.storage.arrays import Predictions, read_arrays
from dafl_core.storage.run import DEMO_NOISE_RUN, DEMO_RUN, Run
from dafl_core.storage.schema import State

ENGLISH = Translator("en")


@pytest.mark.parametrize("language", LANGUAGES)
def test_report_contains_both_accuracies_and_no_external_resource(store, language):
    report = render_report(store, DEMO_RUN, Translator(language))
    assert f'<html lang="{language}">' in report
    for run in (DEMO_RUN, DEMO_NOISE_RUN):
        assert f"<b>{run.status.final_metrics.accuracy:.2%}</b>" in report
    assert report.count("src=") == report.count('src="data:') > 0
    assert "<script" not in report and "href=" not in report


def test_report_escapes_the_name_and_the_error_message(store, tmp_path):
    run = Run(shutil.copytree(DEMO_RUN.directory, tmp_path / "run"))
    name, message = "<script>name</script>", "<script>message</script>"
    run.rename(name)
    run.set_status(replace(run.status, state=State.FAILED, message=message))
    report = render_report(store, run, ENGLISH)
    assert "<script" not in report
    assert escape(name) in report and escape(message) in report


@pytest.mark.parametrize(
    ("overrides", "expected_names"),
    [
        ({}, ["onehot", "activation", "entropy", "quota", "distillation"]),
        ({"beta": 0}, ["onehot", "activation", "entropy", "distillation"]),
        ({"recipe": "noise"}, ["distillation"]),
    ],
)
def test_queued_run_has_a_panel_for_each_loss_term(tmp_path, overrides, expected_names):
    view = build_live_view(Run.create(tmp_path / "run", RunConfig(**overrides)), None, ENGLISH)
    names = ("onehot", "activation", "entropy", "quota", "distillation")
    actual_names = [name for name in names if f"<h2>{ENGLISH(f'term.{name}')}</h2>" in view]
    assert actual_names == expected_names


def test_config_diff_lists_only_unequal_fields():
    table = comparison_views.build_config_diff_table([DEMO_RUN, DEMO_NOISE_RUN], ENGLISH)
    assert "<td>--recipe</td><td>fast</td><td>noise</td>" in table
    assert "--teacher" not in table


def test_confusion_chart_escapes_class_names_and_keeps_duplicates():
    predictions = read_arrays(DEMO_RUN, Predictions)
    figure = plotly_charts.create_confusion_chart(predictions, ["<b>"] * 10, ENGLISH)
    assert figure.layout.xaxis.ticktext == ("&lt;b&gt;",) * 10
    assert np.trace(figure.data[0].z) == (predictions.student == predictions.labels).sum()
