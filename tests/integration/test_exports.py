"""An export never destroys a file, and never contains a real training image."""

import os
import shutil

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

import dafl_core
from dafl_core import DaflError
from dafl_core.onnx_graphs.quantization import _run_static_quantizer
from dafl_core.onnx_graphs.runtimes import Int8Form
from dafl_core.onnx_graphs.session import create_onnx_predictor
from dafl_core.storage.arrays import ImageSplits, read_arrays
from dafl_core.storage.run import DEMO_NOISE_RUN, DEMO_RUN, ModelFile
from tests.helpers import onnx_teachers as teachers
from tests.helpers.stored_runs import copy_recorded_run


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "arguments",
    [
        "export recorded-fast --onnx new.onnx --safetensors existing",
        "export recorded-fast --samples existing",
        "report recorded-fast --html existing",
        "sweep --steps 1 --csv existing",
    ],
)
def test_unrelated_file_is_not_replaced(arguments, tmp_path, invoke_cli):
    (tmp_path / "existing").write_bytes(b"the user's data")
    exit_status, _, stderr = invoke_cli(*arguments.split())
    assert (exit_status, "is not an earlier export" in stderr) == (1, True)
    assert (tmp_path / "existing").read_bytes() == b"the user's data"
    assert not (tmp_path / "new.onnx").exists()


def test_earlier_export_is_replaced_until_the_user_changes_it(tmp_path):
    for run in (DEMO_RUN, DEMO_NOISE_RUN):
        dafl_core.export(run.id, onnx="a.onnx")
        assert (tmp_path / "a.onnx").read_bytes() == run.read_file("student.onnx")
    (tmp_path / "a.onnx").write_bytes(b"quantized by the user")
    with pytest.raises(DaflError, match="not an earlier export"):
        dafl_core.export(DEMO_RUN.id, onnx="a.onnx")


def test_export_that_became_the_runs_teacher_is_not_replaced():
    dafl_core.export(DEMO_RUN.id, safetensors="teacher.safetensors", model="teacher")
    (summary,) = dafl_core.sweep(teacher="teacher.safetensors", steps=1)
    with pytest.raises(DaflError, match="is its input"):
        dafl_core.export(summary, safetensors="teacher.safetensors")


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        ({"onnx": "x", "safetensors": "./x"}, "both name"),
        ({"onnx": "."}, "is a directory"),
        ({"onnx": os.devnull}, "a device"),
        ({"onnx": "link"}, "a link"),
        ({"onnx": "run/teacher.onnx"}, "belongs to a run"),
        ({"onnx": "run/name.json"}, "belongs to a run"),
        ({"samples": "run/snapshots/0.npz", "force": True}, "belongs to a run"),
    ],
)
def test_invalid_destination_is_refused(paths, expected, tmp_path):
    shutil.copytree(DEMO_RUN.directory, tmp_path / "run")
    (tmp_path / "link").symlink_to(tmp_path / "target")
    with pytest.raises(DaflError, match=expected):
        dafl_core.export(tmp_path / "run", **paths)
    assert {path.name for path in tmp_path.iterdir()} <= {"run", "link", "store"}


def test_tilde_is_the_home_directory(tmp_path, monkeypatch, invoke_cli):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert invoke_cli("export", DEMO_RUN.id, "--onnx=~/x.onnx")[0] == 0
    assert (tmp_path / "home/x.onnx").exists()


def test_real_training_images_are_not_exported(tmp_path, mnist_subset):
    np.savez(tmp_path / "data.npz", images=mnist_subset[0])
    (summary,) = dafl_core.sweep(recipe="proxy", data="data.npz", steps=1, eval="none")
    with pytest.raises(DaflError, match="real images"):
        dafl_core.export(summary, samples="samples.npz")
    dafl_core.report(summary, "report.html")
    dafl_core.report(DEMO_RUN.id, "generated.html")
    # An image of a class has that class's name as its description.
    for name, has_class_images in (("report.html", False), ("generated.html", True)):
        assert ('alt="7"' in (tmp_path / name).read_text("utf-8")) == has_class_images


def test_run_without_a_stored_interface_derives_it_from_the_teachers_file(tmp_path):
    """As a run of format 2 does."""
    ports = teachers.create_port("x", "n", *teachers.SHAPE), teachers.create_port("z", "n", 4)
    model = teachers.create_model(ports[0], [ports[1], teachers.create_port("features", "n", 16)])
    options = teachers.NORMALIZATION | {"teacher": teachers.save_model(model, tmp_path / "t.onnx")}
    summary = dafl_core.distill(**options, steps=1, out="run")
    assert "lacks these outputs of the teacher: features" in summary.warnings[0]
    for name in ("interface.json", "original.onnx"):
        (tmp_path / "run" / name).unlink()

    (tmp_path / "t.onnx").rename("moved.onnx")
    result = dafl_core.export(summary, onnx="a.onnx")
    assert result.files[0].interface == "pixels" and "cannot replace that" in result.warnings[-1]
    with pytest.raises(DaflError, match="does not exist any more"):
        dafl_core.export(summary, onnx="a.onnx", interface="original")
    (tmp_path / "moved.onnx").rename("t.onnx")
    assert dafl_core.export(summary, onnx="a.onnx").files[0].input.startswith("x (float32")
    dafl_core.export(summary, onnx="a.onnx", model="teacher")
    assert (tmp_path / "a.onnx").read_bytes() == model.SerializeToString()


def test_format_2_int8_graph_with_quantized_probabilities_is_quantized_again(store, tmp_path):
    run = copy_recorded_run(store)
    model = onnx.load_from_string(run.read_model_file(ModelFile.STUDENT_ONNX))
    model.graph.node[-1].output[0] = "z"
    model.graph.node.extend(
        [make_node("Softmax", ["z"], ["p"]), make_node("Log", ["p"], ["logits"])]
    )
    run.write_model_file(ModelFile.STUDENT_ONNX, model.SerializeToString())
    images = read_arrays(run, ImageSplits).calibration[:8]
    names = [node.name for node in model.graph.node]
    quantized = _run_static_quantizer(model, images, Int8Form(), names).SerializeToString()
    run.write_model_file(ModelFile.STUDENT_INT8_ONNX, quantized)
    assert np.isinf(create_onnx_predictor(quantized)(images)).any()
    dafl_core.export(run.id, onnx="a.onnx", precision="int8")
    assert np.isfinite(create_onnx_predictor((tmp_path / "a.onnx").read_bytes())(images)).all()
