"""--speedup, --max-drop, --precision and `deploy`, through the API, the CLI and the page."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors import safe_open

import dafl_core
from dafl_core import DaflError
from dafl_core.jobs.run_job import RunCallback
from dafl_core.models.hooks import list_layer_names
from dafl_core.models.profiling import count_flops
from dafl_core.onnx_graphs.session import create_onnx_predictor
from dafl_core.search import constraints, timing
from dafl_core.storage.arrays import ImageSplits, read_arrays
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


def test_speedup_student_is_scored_on_the_exported_file(options, tmp_path, invoke_cli):
    summary = dafl_core.distill(
        **options, speedup=1.3, precision="int8", latency_batch=16, steps=4, eval="test.npz"
    )
    assert (summary.precision, summary.data_free) == ("int8", True)
    assert summary.state == ("finished" if summary.speedup >= 0.95 * 1.3 else "failed")
    dafl_core.export(summary, onnx="student.onnx")
    assert b"QuantizeLinear" in (tmp_path / "student.onnx").read_bytes()
    assert (predict_with_file(tmp_path / "student.onnx") == LABELS).mean() == summary.accuracy
    assert summary.student_bytes == (tmp_path / "student.onnx").stat().st_size

    dafl_core.export(summary, onnx="float32.onnx", precision="float32")
    student = dafl_core.load_student(summary, arch=options["arch"])
    expected = student(torch.from_numpy(IMAGES) / 255).argmax(dim=1)
    assert (predict_with_file(tmp_path / "float32.onnx") == expected.numpy()).all()

    exit_status, stdout, _ = invoke_cli("deploy", summary.run, "--json")
    teacher, own, *others = json.loads(stdout)["candidates"]
    assert (exit_status, teacher["agreement"], own["accuracy"]) == (0, 1, summary.accuracy)
    assert [item["recall"] for item in own["recall_by_class"]] == [
        item.recall for item in summary.recall_by_class
    ]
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


def test_int8_run_without_labels_finishes_on_images_synthesized_as_crops(options):
    options |= {"input_shape": (3, 160, 160), "precision": "int8", "eval": "none"}
    summary = dafl_core.distill(**options, steps=2)
    assert (summary.state, summary.message) == ("finished", "")
    assert summary.synthetic_agreement > 0.4  # chance is 0.25
    assert summary.estimated_agreement_low < summary.estimated_agreement_high


def test_max_drop_selects_on_one_half_and_reports_on_the_other(options, store, tmp_path):
    summary = dafl_core.distill(**options, max_drop=5, steps=4, eval="test.npz")
    assert (summary.selected_on_real_data, summary.data_free) == (True, False)
    assert (summary.eval_size, summary.eval_name) == (100, "test.npz, held-out half")
    assert summary.accuracy >= summary.teacher_accuracy - 0.05
    np.savez("reversed.npz", images=IMAGES[::-1], labels=LABELS[::-1])
    assert dafl_core.evaluate(summary, "reversed.npz").eval_size == 100
    assert len(store.open_run(summary.run).list_evaluations()) == 1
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
    assert (
        0.9
        < dafl_core.export(summary, onnx="int8.onnx", precision="int8").estimated_agreement_low
        < 1
    )
    with pytest.raises(DaflError, match="nothing to train"):
        dafl_core.resume(summary, steps=5)


def test_unreachable_speedup_is_forecast_and_keeps_the_fastest_student(invoke_cli):
    arguments = ["distill", "--speedup=1000", "--precision=float32", "--steps=5", "--eval=none"]
    exit_status, stdout, _ = invoke_cli(*arguments, "--dry-run", "--strict")
    assert (exit_status, "--speedup 1000 cannot be reached" in stdout) == (3, True)
    exit_status, stdout, stderr = invoke_cli(*arguments, "--json")
    summary = json.loads(stdout)
    assert (exit_status, summary["state"], summary["steps"]) == (1, "failed", 5)
    assert stderr.count("--speedup 1000 was missed by 99.") == 1 and "--student" not in stderr
    assert summary["student_parameters"] < 0.2 * summary["teacher_parameters"]
    result = dafl_core.export(summary["run"], onnx="student.onnx", samples="samples.npz")
    assert summary["message"] in result.warnings


def test_forced_int8_beyond_max_drop_fails_and_is_kept():
    summary = dafl_core.distill(max_drop=0, precision="int8", steps=5, eval="none")
    assert (summary.state, summary.precision) == ("failed", "int8")
    assert "more than the 0 of --max-drop" in summary.message
    assert dafl_core.evaluate(summary, "mnist-sample").accuracy > 0.99


@pytest.mark.parametrize("stage", ["sensitivity", "search"])
def test_stop_ends_a_search_and_keeps_the_teacher(stage, store, monkeypatch):
    monkeypatch.setattr(constraints, "select_by_speedup", pytest.fail)

    class StopInStage(RunCallback):
        def on_progress(self, progress):
            if progress.stage == stage:
                store.list_runs()[0].request_stop()

    summary = dafl_core.distill(speedup=2, steps=5, callback=StopInStage())
    assert (summary.state, summary.agreement) == ("stopped", 1)
    assert store.open_run(summary.run).has_model_file(ModelFile.STUDENT_ONNX)


@pytest.mark.parametrize("is_onnx", [False, True])
def test_searched_student_has_the_flops_and_keeps_the_accuracy(
    is_onnx, options, store, tmp_path, monkeypatch
):
    """FLOPs stand in for the measured latency, so the machine's speed changes nothing."""

    def measure_ratio(timer, model, *_):
        return count_flops(model) / count_flops(timer.teacher)

    def profile_precisions(timer, _pool):
        names = list_layer_names(timer.teacher)[1:-1]  # the blocks' six equal convolutions
        return {"float32": timing.PrecisionProfile(latency_fractions=dict.fromkeys(names, 0.15))}

    monkeypatch.setattr(timing.CandidateTimer, "measure_latency_ratio", measure_ratio)
    monkeypatch.setattr(timing.CandidateTimer, "profile_precisions", profile_precisions)
    monkeypatch.setattr("dafl_core.search.search_space.list_resolutions", lambda own: [own])
    options = photographs.save_onnx_teacher(tmp_path) if is_onnx else options
    summary = dafl_core.distill(
        **options, speedup=2, precision="float32", steps=60, eval="test.npz"
    )
    run = store.open_run(summary.run)
    frontier, flop_ratio = (
        run.read_frontier(),
        run.profile.student.flops / run.profile.teacher.flops,
    )
    (selected,) = (point for point in frontier.points if point.spec == frontier.selected)
    assert flop_ratio <= 1 / (0.99 * 2) and selected.spec.removed_blocks
    assert (selected.flop_ratio, selected.measured_latency_ratio) == pytest.approx([flop_ratio] * 2)
    # The ONNX file has no BatchNorm statistics, so its images are worse. Chance is 0.25.
    assert summary.steps == 60 and summary.accuracy > (0.75 if is_onnx else 0.95)
    assert {point.spec.model for point in frontier.points} == {"teacher", "pruned", "student"}

    if is_onnx:
        continued = dafl_core.resume(summary, steps=2)
        assert continued.student_parameters == summary.student_parameters
        assert continued.accuracy > 0.7


def test_quantize_is_a_run_of_the_unchanged_teacher(invoke_cli, tmp_path):
    exit_status, stdout, stderr = invoke_cli("quantize", "--steps=20", "--json", "--out=run")
    summary = json.loads(stdout)
    assert (exit_status, summary["precision"], summary["data_free"]) == (0, "int8", True)
    assert (summary["steps"], summary["student_parameters"]) == (0, summary["teacher_parameters"])
    assert summary["agreement"] > 0.995 and summary["student_bytes"] < summary["teacher_bytes"] / 3
    assert "100% generating images" in stderr and "\r" not in stderr

    (tmp_path / "a.onnx").write_bytes(b"the user's data")
    arguments = "export run --onnx a.onnx --runtime opencv --force --json"
    result = json.loads(invoke_cli(*arguments.split())[1])
    assert result["agreement"] > 0.995 and result["speedup"] > 0
    assert b"QLinearConv" in (content := (tmp_path / "a.onnx").read_bytes())
    (file,) = result["files"]
    assert (file["bytes"], file["output"]) == (
        len(content),
        "logits (float32 [N, 10]): logits of 10 classes",
    )


def test_resized_students_weights_state_their_input(options, tmp_path, monkeypatch, invoke_cli):
    def select_resized_teacher(points, *_):
        return next(p for p in points if (p.spec.model, p.spec.resolution) == ("teacher", (48, 48)))

    monkeypatch.setattr(constraints, "select_by_speedup", select_resized_teacher)
    summary = dafl_core.distill(**options, speedup=1, precision="float32", steps=2)
    arguments = [
        "--safetensors=w",
        "--torch=a.pt2",
        "--interface=original",
        "--arch",
        options["arch"],
    ]
    _, stdout, _ = invoke_cli("export", summary.run, *arguments)
    assert "[N, 3, 48, 48]" in stdout and "resize each 72×72 image to 48×48" in stdout
    with safe_open("w", "numpy") as file:
        assert json.loads(file.metadata()["card"])["network_input_shape"] == [3, 48, 48]
    pixels = torch.from_numpy(IMAGES[:4]) / 255
    torch.testing.assert_close(
        torch.export.load("a.pt2").module()((pixels - 0.5) / 0.25),
        dafl_core.load_student(summary, arch=options["arch"])(pixels),
        atol=1e-4,
        rtol=0,
    )


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("distill --speedup 2 --student 0.25", "Give one of them"),
        ("distill --speedup 2 --max-drop 0", "Give one of them"),
        ("distill --speedup 0.5", "from 1 to 1,000"),
        ("distill --speedup 2 --recipe dafl", "--init inherit"),
        ("distill --speedup 2 --without refit --steps 1", "does not use refit"),
        ("distill --teacher cifar10 --without mixing --steps 1", "does not use mixing"),
        ("quantize --speedup 2", "unrecognized arguments"),
        ("export recorded-fast --samples a.npz --interface original", "applies to the file of"),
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


def test_int8_of_a_run_without_image_splits_synthesizes_them(store, tmp_path):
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


def test_non_finite_warmup_of_a_search_keeps_the_teacher(options):
    summary = dafl_core.distill(**options, speedup=2, alpha=1e39, steps=3, eval="none")
    assert summary.state == "failed" and "Lower --alpha" in summary.message
    assert summary.student_parameters == summary.teacher_parameters and summary.student_bytes


def test_search_on_real_images_stores_none_of_them(store, mnist_subset, monkeypatch):
    monkeypatch.setattr(constraints, "select_by_speedup", lambda points, *_: points[-1])
    np.savez("train.npz", images=np.pad(mnist_subset[0], [(0, 0), (2, 2), (2, 2)]))
    settings = {"recipe": "real", "data": "train.npz", "init": "inherit", "precision": "float32"}
    run = store.open_run(dafl_core.distill(**settings, speedup=1, steps=2, eval="none").run)
    calibration = read_arrays(run, ImageSplits).calibration
    assert len(calibration) == 256
    assert set(map(bytes, calibration)).isdisjoint(map(bytes, np.load("train.npz")["images"]))


def test_student_with_every_tensor_of_the_teacher_ends_without_a_step():
    summary = dafl_core.distill(student="lenet5", steps=2)
    assert (summary.state, summary.steps, summary.agreement) == ("finished", 0, 1)
