"""--speedup, --max-drop, --precision and `deploy`, through the API, the CLI and the page."""

import json
import shutil

import numpy as np
import pytest
import torch

import dafl_core
from dafl_core import DaflError
from dafl_core.evaluation.onnx_inference import create_onnx_predictor
from dafl_core.jobs.run_artifacts import format_onnx_snippet
from dafl_core.storage.run import DEMO_RUN, ModelFile, Run
from tests.helpers import photographs
from tests.helpers.app_testing import assert_no_exception, click_button, get_html, open_page

IMAGES, LABELS = photographs.create_gratings(200, seed=1)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def options(tmp_path):
    np.savez("test.npz", images=IMAGES, labels=LABELS)
    return photographs.save_photograph_teacher(tmp_path)


def predict_with_file(path):
    return create_onnx_predictor(path.read_bytes())(IMAGES).argmax(axis=1)


def test_speedup_student_is_scored_on_the_exported_file(options, tmp_path, invoke_cli, capsys):
    summary = dafl_core.distill(
        **options, speedup=1.3, precision="int8", latency_batch=16, steps=20, eval="test.npz"
    )
    assert (summary.state, summary.precision, summary.data_free) == ("finished", "int8", True)
    assert summary.speedup == summary.teacher_latency_ms / summary.latency_ms
    dafl_core.export(summary, onnx="student.onnx")
    assert b"QuantizeLinear" in (tmp_path / "student.onnx").read_bytes()
    assert (predict_with_file(tmp_path / "student.onnx") == LABELS).mean() == summary.accuracy
    exec(format_onnx_snippet(Run(tmp_path / summary.folder), "student.onnx"), {})
    assert capsys.readouterr().out.strip() in tuple("0123")

    dafl_core.export(summary, onnx="float32.onnx", precision="float32")
    student = dafl_core.load_student(summary, arch=options["arch"])
    expected = student(torch.from_numpy(IMAGES) / 255).argmax(dim=1)
    assert (predict_with_file(tmp_path / "float32.onnx") == expected.numpy()).all()

    exit_status, stdout, _ = invoke_cli("deploy", summary.run, "--json")
    teacher, own, *others = json.loads(stdout)["candidates"]
    assert (exit_status, teacher["agreement"], own["accuracy"]) == (0, 1, summary.accuracy)
    baseline = min(
        (item for item in others if item["variant"]["model"] == "teacher"),
        key=lambda item: item["variant"]["resolution"],
    )
    evaluation = dafl_core.export(
        summary,
        onnx="baseline.onnx",
        model="teacher",
        resolution=baseline["variant"]["resolution"][0],
        precision=baseline["variant"]["precision"],
    )
    assert evaluation.accuracy == baseline["accuracy"]


def test_int8_run_without_labels_finishes_on_images_learned_as_crops(options):
    options |= {"input_shape": (3, 160, 160), "precision": "int8", "eval": "none"}
    summary = dafl_core.distill(**options, steps=2)
    assert (summary.state, summary.message) == ("finished", "")
    assert 0 <= summary.synthetic_agreement <= 1
    assert summary.estimated_agreement_low < summary.estimated_agreement_high


def test_max_drop_selects_on_one_half_and_reports_on_the_other(options, store, tmp_path):
    summary = dafl_core.distill(**options, max_drop=2, steps=10, eval="test.npz")
    assert (summary.selected_on_real_data, summary.data_free) == (True, False)
    assert (summary.eval_size, summary.eval_name) == (100, "test.npz, held-out half")
    assert summary.accuracy >= summary.teacher_accuracy - 0.05
    assert dafl_core.evaluate(summary, "test.npz").eval_size == 100
    assert "Selected on real data" in get_html(open_page("overview", run=summary.run, lang="en"))
    dafl_core.export(summary, onnx="student.onnx")
    student = dafl_core.load_student(summary, arch=options["arch"])
    expected = student(torch.from_numpy(IMAGES) / 255).argmax(dim=1).numpy()
    assert (predict_with_file(tmp_path / "student.onnx") == expected).mean() > 0.95


def test_max_drop_of_zero_without_images_keeps_the_teacher():
    summary = dafl_core.distill(max_drop=0, steps=5, eval="none")
    assert (summary.state, summary.steps, summary.precision) == ("finished", 0, "float32")
    assert summary.data_free and summary.estimated_agreement_low > 0.999 and not summary.warnings
    assert summary.student_parameters == summary.teacher_parameters
    for page_name in ("overview", "distil", "generated", "filters", "try_it", "your_model"):
        open_page(page_name, run=summary.run)
    dafl_core.report(summary, "report.html")
    assert 0.9 < dafl_core.export(summary, onnx="int8.onnx", precision="int8").low < 1


def test_unreachable_speedup_says_what_can_be_reached_and_leaves_no_student():
    summary = dafl_core.distill(speedup=1000, precision="float32", steps=5, eval="none")
    assert summary.state == "failed" and "The fastest student is" in summary.message
    with pytest.raises(DaflError, match="before it had a student"):
        dafl_core.export(summary, onnx="student.onnx")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("distill --speedup 2 --student 0.25", "Give one of them"),
        ("distill --speedup 2 --max-drop 0", "Give one of them"),
        ("distill --speedup 0.5", "from 1 to 1,000"),
        ("distill --speedup 2 --recipe dafl", "--init inherit"),
        ("deploy recorded-fast --latency-threads 0", "from 1 to 256"),
        ("export recorded-fast --torch a.pt2 --precision int8", "file of --onnx"),
        ("export recorded-fast --onnx a.onnx --resolution 99", "from 1 to 32"),
        ("export recorded-fast --onnx a.onnx --resolution 20", "does not run at 20×20"),
    ],
)
def test_invalid_request_is_refused(arguments, expected, invoke_cli, store, tmp_path):
    exit_status, _, stderr = invoke_cli(*arguments.split())
    assert (exit_status, expected in stderr) == (1, True), stderr
    assert not store.list_runs() and not list(tmp_path.glob("a.*"))


def test_int8_of_a_run_without_probe_images_learns_them(store, tmp_path):
    ignore = shutil.ignore_patterns("probes.npz", "*.int8.onnx", "deployment.json")
    run = Run(shutil.copytree(DEMO_RUN.directory, store.runs_directory / "old", ignore=ignore))
    evaluation = dafl_core.export("old", onnx="int8.onnx", precision="int8")
    assert evaluation.accuracy == pytest.approx(run.get_primary_evaluation().accuracy, abs=0.005)
    assert (tmp_path / "int8.onnx").stat().st_size < len(
        run.read_model_file(ModelFile.STUDENT_ONNX)
    ) / 2

    app = open_page("deploy", run="old", lang="en")
    assert_no_exception(click_button(app, "Measure").run())
    assert "Student, float32, 32 px: " in get_html(app)
    app = open_page("deploy", run="old", lang="en", view="layers", file="teacher-int8-32")
    assert "Baseline without training, int8, 32 px: " in get_html(app)
    assert "<td>conv3</td><td>120</td>" in get_html(app)
