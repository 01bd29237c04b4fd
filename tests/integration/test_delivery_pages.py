"""The pages' downloads, evaluations, device setting, and runs that train no student."""

from copy import replace

import onnx
import pytest
from streamlit.elements.widgets.button import ButtonMixin

from dafl_core.config.run_config import RunConfig
from dafl_core.errors import DaflError, Message
from dafl_core.jobs import export_formats
from dafl_core.jobs.export_formats import ExportOptions, create_onnx_file
from dafl_core.reporting.i18n import Translator
from dafl_core.storage.arrays import Predictions, delete_arrays
from dafl_core.storage.run import DEMO_RUN, ModelFile
from dafl_core.storage.schema import Evaluation, TeacherInterface, TensorSpec
from tests.helpers.app_testing import assert_no_exception, click_button, get_html, open_page
from tests.helpers.stored_runs import copy_recorded_run

ENGLISH = Translator("en")


@pytest.fixture
def downloads(monkeypatch):
    """The function behind each enabled download button, by file name."""
    functions, render_button = {}, ButtonMixin.download_button

    def record_button(container, label, data, file_name, *arguments, **keywords):
        if not keywords.get("disabled"):
            functions[file_name] = data
        return render_button(container, label, data, file_name, *arguments, **keywords)

    monkeypatch.setattr(ButtonMixin, "download_button", record_button)
    return functions


@pytest.fixture
def launched_configs(monkeypatch):
    configs = []
    monkeypatch.setattr(
        "pages.shared.widgets.launch_run", lambda _store, config, _parent: configs.append(config)
    )
    monkeypatch.setattr("pages.shared.layout.PageContext.open_run", lambda _page, _run: None)
    return configs


def create_onnx_teacher_run(store):
    """The recorded run, as if its teacher were an ONNX file with the ports `image` and `scores`."""
    run = copy_recorded_run(store, teacher="/models/teacher.onnx")
    model = onnx.load_from_string(run.read_model_file(ModelFile.TEACHER_ONNX))
    new_names = {"pixels": "image", "logits": "scores"}
    for node in model.graph.node:
        for names in (node.input, node.output):
            names[:] = [new_names.get(name, name) for name in names]
    model.graph.input[0].name, model.graph.output[0].name = new_names.values()
    scores = TensorSpec(name="scores", shape=(-1, 10))
    interface = TeacherInterface(
        scores=scores, activation=None, has_single_logit=False, other_outputs={}
    )
    run.write_interface(interface, model.SerializeToString())
    return run


def get_input_name(content):
    return onnx.load_from_string(content).graph.input[0].name


@pytest.mark.parametrize(
    ("page_name", "stem"),
    [("overview", "student"), ("your_model", "student"), ("deploy", "student-float32-32")],
)
def test_download_is_the_exported_file(page_name, stem, store, downloads):
    run = create_onnx_teacher_run(store)
    app = open_page(page_name, run=run.id, view="code")
    content = downloads[f"{stem}.onnx"]()
    assert content == create_onnx_file(run, ExportOptions()).content
    assert get_input_name(content) == "image"
    if page_name != "overview":
        assert "image (float32" in get_html(app)
        assert_no_exception(app.selectbox(f"interface-{run.id}").set_value("pixels").run())
        assert get_input_name(downloads[f"{stem}.pixels.onnx"]()) == "pixels"
        assert "pixels (float32" in get_html(app)
    if page_name == "deploy":
        assert f"'{stem}.pixels.onnx'" in app.code[0].value and "{'pixels'" in app.code[0].value


def test_failed_file_is_a_warning_and_is_created_again_only_on_request(
    store, downloads, monkeypatch
):
    calls = []

    def fail_once(run, options):
        calls.append(options)
        if len(calls) == 1:
            raise DaflError("The graph is unusable.")
        return create_onnx_file(run, options)

    monkeypatch.setitem(export_formats.FILE_CREATORS, "onnx", fail_once)
    app = open_page("overview", run=copy_recorded_run(store).id).run()
    assert "The graph is unusable." in get_html(app)
    assert len(calls) == 1 and "student.onnx" not in downloads and "student.pt2" in downloads
    click_button(app, "Try again").run().run()
    assert len(calls) == 2 and "student.onnx" in downloads


def test_damaged_graph_is_a_warning_in_the_download_and_the_race(store):
    run = copy_recorded_run(store)
    run.write_model_file(ModelFile.STUDENT_ONNX, b"damaged")
    app = assert_no_exception(click_button(open_page("deploy", run=run.id), "Start the race").run())
    assert get_html(app).count('role="alert"') == 2


def test_trial_exports_its_graphs_only_on_request(store, downloads):
    run = copy_recorded_run(store)
    run.delete_model_file(ModelFile.STUDENT_ONNX)
    app = open_page("overview", run=run.id)
    assert ENGLISH("download.export") in [button.label for button in app.button]
    assert not run.has_model_file(ModelFile.STUDENT_ONNX) and "student.onnx" not in downloads


def test_quantize_ignores_the_student_and_waits_for_a_warning(launched_configs, monkeypatch):
    profile = replace(DEMO_RUN.profile, budget_seconds=None, warnings=[Message("Wrong mean.")])
    monkeypatch.setattr("dafl_core.jobs.launcher.profile_in_worker", lambda *_: profile)
    app = open_page("your_model", device="cpu")
    app.text_input("model_teacher").set_value("fashion")
    app.text_input("model_speedup").set_value("4")
    assert "Wrong mean." in get_html(click_button(app, "Quantize it").run())
    assert launched_configs == []
    assert_no_exception(click_button(app, "Quantize despite").run())
    assert launched_configs == [RunConfig.for_quantization({"teacher": "fashion", "device": "cpu"})]


@pytest.mark.parametrize(
    ("page_name", "label"),
    [("overview", "Run it live"), ("distil", "Start"), ("your_model", "Continue")],
)
def test_run_uses_the_selected_device(page_name, label, store, launched_configs):
    app = open_page(page_name, run=copy_recorded_run(store, device="cuda").id)
    app.selectbox("selected_device").set_value("cpu")
    assert_no_exception(click_button(app, label).run())
    assert [config.device for config in launched_configs] == ["cpu"]


def test_sweep_uses_the_selected_device_and_trains_a_student(store, monkeypatch):
    configs = []
    monkeypatch.setattr(
        "pages.tabs.sweep_controls._start_sweep", lambda _, config: configs.append(config)
    )
    run = copy_recorded_run(store, student="teacher")
    app = open_page("compare", run=run.id, tab="sweep", device="cpu")
    assert_no_exception(click_button(app, ENGLISH("sweep.start")).run())
    assert [(item.base_config.device, item.base_config.student) for item in configs] == [
        ("cpu", "half")
    ]


def test_continue_refuses_a_changed_speedup(store, launched_configs):
    app = open_page("your_model", run=copy_recorded_run(store, speedup=2).id)
    app.text_input("model_speedup").set_value("4")
    assert "“Speed-up” cannot change" in get_html(click_button(app, "Continue").run())
    assert launched_configs == []


def test_teacher_weights_cannot_be_continued(store):
    run = copy_recorded_run(store, max_drop=0)
    run.set_profile(replace(run.profile, is_student_teacher=True))
    app = open_page("your_model", run=run.id)
    assert "no training to continue" in get_html(app)
    assert not any(button.label.startswith("Continue") for button in app.button)


def test_evaluate_passes_the_class_names(store, monkeypatch):
    calls = []
    monkeypatch.setattr(
        "pages.forms.run_result.evaluate_in_worker", lambda *arguments: calls.append(arguments[2:])
    )
    app = open_page("your_model", run=copy_recorded_run(store).id)
    app.text_input("model_eval").set_value("images.zip")
    app.text_input("model_classes").set_value("alphabetical")
    assert_no_exception(click_button(app, "Evaluate").run())
    assert calls == [("images.zip", "alphabetical")]


def test_one_of_two_evaluations_of_one_name_is_removed(store):
    run = copy_recorded_run(store)
    evaluation = Evaluation(
        accuracy=0.99, teacher_accuracy=0.99, agreement=1, eval_name="test.npz", eval_size=80
    )
    for eval_id in ("aaaa", "bbbb"):
        run.append_evaluation(replace(evaluation, eval_id=eval_id))
    app = open_page("your_model", run=run.id)
    (selectbox,) = (item for item in app.selectbox if item.key.startswith("evaluation-"))
    assert selectbox.options == ["test.npz (aaaa)", "test.npz (bbbb)"]
    selectbox.set_value("aaaa").run()
    assert_no_exception(click_button(app, "Remove").run())
    assert [item.eval_id for item in run.list_evaluations() if not item.is_own] == ["bbbb"]
    assert next(button for button in app.button if button.label == "Remove").disabled


def test_try_it_explains_removed_predictions(store):
    run = copy_recorded_run(store)
    delete_arrays(run, Predictions)
    assert "are not stored" in get_html(open_page("try_it", run=run.id))
