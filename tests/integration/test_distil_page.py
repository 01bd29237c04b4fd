"""The Distil page and Present mode under AppTest. No worker is started."""

from copy import replace

import pytest

from dafl_core.config.presets import PRESETS
from dafl_core.config.run_config import RunConfig
from dafl_core.storage.control import read_control, update_control
from dafl_core.storage.schema import LossWeights, RunControl
from tests.helpers.app_testing import assert_no_exception, get_html, open_page
from tests.helpers.stored_runs import copy_recorded_run


def get_widget(app, name):
    widgets = [*app.select_slider, *app.selectbox, *app.number_input, *app.text_input]
    return next(widget for widget in widgets if widget.key.startswith(f"distil_{name}_"))


def get_weights(app):
    return tuple(get_widget(app, name).value for name in ("alpha", "beta", "onehot"))


def get_form_values(app):
    return get_weights(app), *(
        get_widget(app, name).value
        for name in ("teacher", "recipe", "steps", "seed", "temperature", "name")
    )


def test_page_opens_on_dafl_with_a_logarithmic_alpha_slider():
    app = open_page("distil")
    assert app.button(key="start").label == "Start dafl, 700 steps"
    assert get_widget(app, "alpha").options[1::3] == ["0.01", "0.1", "1", "10"]


def test_settings_survive_a_reload_and_a_language_change():
    app = open_page("distil")
    app.button(key="preset_collapse").click().run()
    get_widget(app, "teacher").select("fashion")
    get_widget(app, "init").select("inherit")
    get_widget(app, "seed").set_value(10)
    get_widget(app, "temperature").set_value(30.0)
    get_widget(app, "name").input("a&b 1.0").run()
    expected_values = ((0.1, 0, 1), "fashion", "dafl", 700, 10, 30, "a&b 1.0")
    assert get_form_values(app) == expected_values

    reloaded_app = open_page("distil", **app.query_params)
    app.query_params["lang"] = "ko"
    assert get_form_values(reloaded_app) == get_form_values(app.run()) == expected_values
    assert get_widget(reloaded_app, "init").value == "inherit"
    assert get_widget(app, "init").value == "inherit"


def test_link_to_a_run_shows_its_settings_even_between_slider_stops(store):
    run = copy_recorded_run(store, alpha=0.37, beta=50, onehot=0, seconds=7, student="0.1")
    app = open_page("distil", run=run.id)
    assert get_weights(app) == (0.37, 50, 0)
    assert app.button(key="start").label == "Start fast, 7 s"
    assert get_widget(app, "student").value == "0.1"
    assert app.query_params.keys() == {"run", "lang"}


def test_selecting_another_run_replaces_changed_settings(store):
    run = copy_recorded_run(store, alpha=2)
    app = open_page("distil", beta="0")
    assert get_weights(app.selectbox(key="selected_run").set_value(run.id).run()) == (2, 5, 1)


def test_invalid_query_parameters_are_ignored():
    invalid_values = {"alpha": "nan", "beta": "-1", "steps": "0", "seed": "x", "unit": "days"}
    invalid_values |= {"teacher": "model.pt", "recipe": "inversion", "present": "99", "seconds": ""}
    assert get_form_values(open_page("distil", **invalid_values)) == get_form_values(
        open_page("distil")
    )


def test_only_recipes_that_can_run_are_offered():
    app = open_page("distil")
    assert get_widget(app, "recipe").options == ["fast", "dafl", "paper", "noise"]
    get_widget(app, "data").input("digits.npz").run()
    assert get_widget(app, "recipe").options[4:] == ["proxy", "real", "labels"]
    get_widget(app, "recipe").select("proxy").run()
    assert_no_exception(get_widget(app, "data").input("").run())
    assert get_widget(app, "recipe").value == "dafl"


@pytest.mark.parametrize(
    ("query_params", "expected_texts"),
    [
        ({"beta": "0"}, ["Preview: collapse", "of dafl on mnist: α=0.1, β=0, one-hot=1"]),
        ({"beta": "0", "recipe": "fast"}, ["classes in use</h2>", "of fast on mnist: α=0.1, β=0"]),
        ({"teacher": "fashion", "beta": "0.5"}, ["of dafl on fashion: α=0.1, β=1,", "Trouser"]),
        ({"recipe": "paper"}, ["There is no preview of paper"]),
        ({"recipe": "noise"}, ["do not apply to the recipe noise"]),
    ],
)
def test_preview_is_of_the_selected_recipe_and_teacher(query_params, expected_texts):
    html = get_html(open_page("distil", **query_params))
    assert [text for text in expected_texts if text not in html] == []


def test_only_a_moved_slider_steers_the_active_run(store):
    run = store.create_run(PRESETS["paper"])
    app = open_page("distil", run=run.id, beta="0")
    assert get_weights(app) == (0.1, 5, 1)
    assert app.button(key="preset_collapse").disabled and app.button(key="start").disabled
    assert read_control(run) == RunControl()

    update_control(run, weights=LossWeights(onehot=0.5, alpha=0.1, beta=5))  # from another tab
    get_widget(app, "alpha").set_value(10.0).run()
    assert read_control(run).weights == LossWeights(onehot=0.5, alpha=10, beta=5)
    assert get_weights(app) == get_weights(open_page("distil", run=run.id)) == (10, 5, 0.5)


def test_remounted_slider_defaults_to_the_current_weight(store):
    """A browser that remounts a widget reports its default, which would steer the run."""
    app = open_page("distil", run=store.create_run(PRESETS["paper"]).id).run()
    slider = get_widget(app, "beta")
    assert slider.options[int(slider.proto.default[0])] == "5"


def test_pause_and_resume_reach_the_run(store):
    run = store.create_run(RunConfig())
    app = open_page("distil", run=run.id)
    assert "The run is paused" in get_html(app.button(key="pause").click().run())
    assert read_control(run).is_paused
    app.button(key="resume").click().run()
    assert not read_control(run).is_paused


def test_present_step_applies_its_preset_while_the_previous_step_still_runs(store):
    store.create_run(PRESETS["paper"])
    assert get_weights(open_page("distil", present="3")) == (0.1, 0, 1)


def test_present_step_selects_the_run_of_its_preset(store):
    run = store.create_run(PRESETS["collapse"])
    store.create_run(replace(PRESETS["collapse"], seed=1))
    assert open_page("distil", present="3").selectbox(key="selected_run").value == run.id
