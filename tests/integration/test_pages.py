"""Each page, opened directly, on runs in every state."""

import json
import shutil
from copy import replace

import numpy as np
import pytest
from markupsafe import escape

from dafl_core.config.run_config import RunConfig
from dafl_core.config.sweep_config import EXPERIMENTS
from dafl_core.reporting.i18n import LANGUAGES, Translator
from dafl_core.storage.arrays import LayerComparison, Predictions, read_arrays, write_arrays
from dafl_core.storage.run import Run
from dafl_core.storage.schema import Evaluation, LossWeights, State, Status, WeightChange
from dafl_core.storage.sweep_results import read_recorded_results
from tests.helpers.app_testing import PAGES, assert_no_exception, click_button, get_html, open_page
from tests.helpers.stored_runs import copy_recorded_run

FAILURE_MESSAGE = "<b>No</b> teacher."
ENGLISH = Translator("en")


def copy_run(store, run, ignored_patterns=()):
    ignore = shutil.ignore_patterns(*ignored_patterns)
    return Run(shutil.copytree(run.directory, store.runs_directory / "copy", ignore=ignore))


def create_unfinished_run(store, finished_run, state):
    final_files = ("*.onnx", "*.pt2", "insights.npz", "answers.npz", "samples.npz", "layers")
    run = copy_run(store, finished_run, final_files)
    run.set_status(replace(finished_run.status, state=state, final_metrics=None))
    return run


def create_scenario(scenario, store, finished_run):
    """Fills `store`, and returns the query parameters that select the scenario's run."""
    match scenario:
        case "empty store":
            return {}
        case "unknown":
            return {"run": "../nothing"}
        case "finished":
            run = copy_run(store, finished_run)
        case "queued":
            run = store.create_run(RunConfig())
        case "running" | "interrupted":
            run = create_unfinished_run(store, finished_run, State(scenario))
        case "failed":
            run = store.create_run(RunConfig())
            run.set_status(Status(state=State.FAILED, message=FAILURE_MESSAGE))
        case "damaged":
            run = copy_run(store, finished_run)
            for path in run.directory.rglob("*.npz"):
                path.write_bytes(b"PK")
    return {"run": run.id}


@pytest.mark.parametrize(
    "scenario",
    ["empty store", "unknown", "finished", "queued", "running", "interrupted", "failed", "damaged"],
)
@pytest.mark.parametrize("page_name", PAGES)
def test_page_opens_in_both_languages(page_name, scenario, store, finished_run):
    query_params = create_scenario(scenario, store, finished_run)
    for language in LANGUAGES:
        html = get_html(open_page(page_name, lang=language, **query_params))
        if {"en": "is damaged", "ko": "손상되어"}[language] in html:
            assert scenario == "damaged"
        else:
            assert "<h1>" in html
        not_found_message = Translator(language)("run.not_found", run="../nothing")
        assert (escape(not_found_message) in html) == (scenario == "unknown")
        assert FAILURE_MESSAGE not in html
        if scenario == "failed":
            assert escape(FAILURE_MESSAGE) in html


def test_chart_components_escape_class_names(store, finished_run):
    run = copy_run(store, finished_run)
    class_names = ["<b>0</b>", *run.metadata.class_names[1:]]
    run.write_json("card.json", vars(run.metadata) | {"class_names": class_names})
    html = get_html(open_page("generated", run=run.id))
    assert "<svg" in html
    assert escape("<b>0</b>") in html
    assert "<b>0</b>" not in html


@pytest.mark.parametrize(
    ("page_name", "parameter", "tab_name", "expected_figure_count", "expected_html"),
    [
        ("losses", "view", "compare", 0, "<table>"),
        ("losses", "view", "soft", 0, "<table>"),
        ("losses", "view", "gradient", 2, "<table>"),
        ("losses", "view", "plateau", 1, None),
        ("losses", "view", "temperature", 0, "<img"),
        ("losses", "view", "dafl", 0, "<svg"),
        ("filters", "view", "maps", 0, "<img"),
        ("filters", "view", "matrix", 1, None),
        ("filters", "view", "cka", 1, None),
        ("try_it", "view", "disputed", 0, "<img"),
        ("try_it", "view", "confusion", 1, None),
        ("try_it", "view", "per_class", 1, None),
        ("compare", "view", "differences", 0, "<svg"),
        ("compare", "view", "curves", 1, None),
        ("compare", "tab", "sweep", 1, "dafl sweep"),
        ("compare", "tab", "experiments", 1, "dafl experiment"),
    ],
)
def test_tab_in_the_url_renders_its_content(
    page_name, parameter, tab_name, expected_figure_count, expected_html
):
    app = open_page(page_name, **{parameter: tab_name})
    label = app.session_state[f"url_{parameter}"]
    tab = next(tab for tab in app.tabs if tab.label == label)
    assert len(tab.get("plotly_chart")) == expected_figure_count
    if expected_html:
        assert expected_html in get_html(tab)


@pytest.mark.parametrize("page_name", PAGES)
def test_page_shows_the_warning_of_a_poor_student(page_name, store):
    run = copy_recorded_run(store)
    assert "far below" not in get_html(open_page(page_name, run=run.id))
    run.append_evaluation(
        Evaluation(accuracy=0.25, teacher_accuracy=0.99, agreement=0.25, eval_name="x", eval_size=8)
    )
    assert "25.0% on x, far below" in get_html(open_page(page_name, run=run.id))


@pytest.mark.parametrize(
    ("page_name", "view"),
    [(name, "") for name in PAGES] + [("try_it", "per_class"), ("losses", "temperature")],
)
def test_multi_label_run_opens(page_name, view, store):
    run = copy_recorded_run(store)
    run.write_json("card.json", vars(run.metadata) | {"multi_label": True})
    predictions, flags = read_arrays(run, Predictions), np.eye(10, dtype=bool)
    arrays = {
        name: flags[getattr(predictions, name)] | flags[0]
        for name in ("labels", "teacher", "student")
    }
    write_arrays(run, replace(predictions, **arrays))
    assert 'role="alert"' not in get_html(open_page(page_name, run=run.id, view=view))


@pytest.mark.parametrize("page_name", ["filters", "try_it"])
def test_only_an_active_run_promises_results(page_name, store, finished_run):
    run = create_unfinished_run(store, finished_run, State.RUNNING)
    assert ENGLISH("run.not_yet") in get_html(open_page(page_name, run=run.id))
    run.unregister_worker()
    html = get_html(open_page(page_name, run=run.id))
    assert ENGLISH("run.not_yet") not in html
    assert ENGLISH("data.continue_hint") in html


def test_live_filters_equal_those_of_the_final_analysis(store, finished_run):
    similarity = read_arrays(finished_run, LayerComparison).mean_similarity[0]
    run = create_unfinished_run(store, finished_run, State.RUNNING)
    assert f"Mean similarity: {similarity:.2f}" in get_html(open_page("filters", run=run.id))


def test_filters_page_does_not_call_a_student_from_scratch_inherited(store):
    run = copy_recorded_run(store)
    run.write_json("forecast.json", replace(run.profile, init="scratch"))
    html = get_html(open_page("filters", run=run.id))
    assert "started from random weights" in html
    assert "inherited" not in html


def test_generated_page_hides_given_images(store):
    run = copy_recorded_run(store, recipe="real", data="mnist-sample")
    html = get_html(open_page("generated", run=run.id))
    assert "Nothing was generated" in html
    assert "<img" not in html


def test_weight_change_is_marked_on_the_scrubber_and_the_curves(store):
    run = copy_recorded_run(store)
    event = run.read_events()[3]
    weights = LossWeights(onehot=1, alpha=0.1, beta=0)
    run.append_weight_change(WeightChange(step=event.step, seconds=event.seconds, weights=weights))
    assert f"β 5 → 0 at step {event.step}" in get_html(open_page("generated", run=run.id))
    (chart,) = open_page("compare", run=run.id, view="curves").get("plotly_chart")
    (annotation,) = json.loads(chart.proto.spec)["layout"]["annotations"]
    assert (annotation["x"], annotation["text"]) == (event.seconds, "β 5 → 0")


def test_losses_page_resolves_one_row_and_keeps_the_pasted_table():
    app = open_page("losses")
    app.pills[0].set_value("own").run()
    table = "a,b,label\n" + "0.9,0.1,a\n" * 996 + "0.9,0.1,b\n" * 4
    app.text_area[0].set_value(table).run()
    for view in ("soft", "compare"):
        app.query_params["view"] = view
        app.run()
    assert "<b>99.6%</b>" in get_html(app) and "<b>0.4%</b>" in get_html(app)


def test_losses_page_names_the_recorded_run_as_its_fallback(store):
    run = copy_recorded_run(store)
    (run.directory / "insights.npz").unlink()
    assert "no stored outputs" in get_html(open_page("losses", run=run.id, view="temperature"))


def test_losses_page_shows_first_example_and_reports_invalid_cells():
    app = open_page("losses")
    assert "0.1100" in get_html(app) and "0.5108" in get_html(app)
    app.pills[0].set_value("own").run()
    app.text_area[0].set_value("a,b,label\n-0.2,,0\n0.4,0.4,1").run()
    html = get_html(assert_no_exception(app))
    assert all(message in html for message in ("-0.2 is negative", "missing", "sums to 0.8"))
    assert "nan" not in html.lower()


def test_runs_table_has_unique_labels_and_follows_a_rename(store):
    runs = [copy_recorded_run(store, index, seed=7) for index in range(2)]
    table = open_page("compare").dataframe[0].value
    assert table["Run"].is_unique
    assert list(table["Seed"][:2]) == [7, 7]
    runs[1].rename("Tuesday")
    assert open_page("compare").dataframe[0].value["Run"][0].startswith("Tuesday")


def test_your_model_page_offers_no_recorded_run():
    assert not open_page("your_model").get("download_button")


def test_failed_evaluation_keeps_the_downloads(store):
    app = open_page("your_model", run=copy_recorded_run(store).id)
    assert_no_exception(click_button(app, "Evaluate").run())
    assert ENGLISH("model.need_images") in get_html(app.columns[2])
    assert len(app.get("download_button")) >= 3


@pytest.mark.parametrize(
    ("new_images", "expected_eval"), [("", "none"), ("fashion-sample", "fashion-sample")]
)
def test_continue_replaces_deleted_images(new_images, expected_eval, store, tmp_path, monkeypatch):
    configs = []
    monkeypatch.setattr(
        "pages.shared.widgets.start_run", lambda _page, config, parent: configs.append(config)
    )
    run = copy_recorded_run(store, eval=str(tmp_path / "deleted.npz"))
    app = open_page("your_model", run=run.id)
    app.text_input("model_eval").set_value(new_images)
    assert_no_exception(click_button(app, "Continue").run())
    assert [config.eval for config in configs] == [expected_eval]


@pytest.mark.parametrize(
    ("page_name", "button_label"),
    [("overview", "Run the noise baseline"), ("your_model", "Continue")],
)
def test_stored_factory_is_not_executed(page_name, button_label, store, finished_run):
    run = copy_run(store, finished_run)
    record = run.read_json("config.json", dict)
    run.write_json("config.json", record | {"settings": {"arch": "untrusted.py:create_model"}})
    app = click_button(open_page(page_name, run=run.id), button_label).run()
    assert "may not name code" in get_html(assert_no_exception(app))
    assert store.list_runs() == [run]


@pytest.mark.parametrize("language", LANGUAGES)
@pytest.mark.parametrize("kind", EXPERIMENTS)
def test_recorded_experiment_renders_with_its_command(kind, language):
    recorded_results = read_recorded_results(kind)
    assert recorded_results
    for results in recorded_results:
        app = open_page(
            "compare", lang=language, tab="experiments", experiment=kind, results=results.teacher
        )
        assert results.command in get_html(app)
        assert len(app.get("plotly_chart")) == 1
