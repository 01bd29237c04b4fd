import json
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from safetensors.torch import load_file
from timm.models import save_for_hf

import dafl_core
from dafl_core.config.bundled import BUNDLED_TEACHERS, get_sample_path
from dafl_core.config.run_config import RunConfig
from dafl_core.data.preprocessing import preprocess_images
from dafl_core.jobs.run_job import profile_run
from dafl_core.pipeline.model_files import create_run_predictor
from dafl_core.storage.arrays import read_last_snapshot
from dafl_core.storage.run import ModelFile
from tests.helpers import user_models
from tests.helpers.paths import REPOSITORY_ROOT
from tests.helpers.processes import CLI_COMMAND, run_cli, wait_until


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("distill --seconds -3", "--seconds: expected a finite number from 0.1"),
        ("distill --alpha nan", "got nan"),
        ("distill --beta inf", "got inf"),
        ("distill --recipe best", "expected one of fast"),
        ("distill --steps many", "--steps"),
        ("distill --steps 5 --seconds 5", "one of them"),
        ("distill --recipe proxy", "--data"),
        ("distill --mean 127", "--pixel-range"),
        ("distill --input-shape 32,32", "C,H,W"),
        ("distill --teacher mnsit", "'mnsit'"),
        ("distill --student 1.5", "--student"),
        ("distill --eval nowhere", "nowhere"),
        ("evaluate nothing --data x", "no run nothing"),
        ("export recorded-fast", "--onnx"),
        ("export recorded-fast --onnx /dev/null/x.onnx", "cannot be used"),
    ],
)
def test_invalid_input_prints_one_line_and_creates_no_run(store, arguments, message, invoke_cli):
    status, out, error = invoke_cli(*arguments.split())
    assert (status, out, error.count("\n")) == (1, "", 1)
    assert message in error
    assert store.list_runs() == []


@pytest.mark.parametrize(("command", "expected"), [("--help", "distill"), ("runs", "mnist-sample")])
def test_help_and_runs_import_neither_torch_nor_numpy(store, command, expected, finished_run):
    shutil.copytree(finished_run.directory, store.runs_directory / "run")
    arguments = [sys.executable, "-X", "importtime", "-m", "dafl_core", command]
    process = subprocess.run(arguments, capture_output=True, text=True, check=True)
    modules = process.stderr.split()
    assert expected in process.stdout and "dafl_core.api" in modules
    assert not {"torch", "numpy", "streamlit"} & set(modules)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_sigint_and_sigterm_keep_an_exportable_student(signal_number, tmp_path, invoke_cli):
    process = subprocess.Popen(
        [*CLI_COMMAND, "distill", "--seconds", "600", "--json", "--out", tmp_path / "run"],
        stdout=subprocess.PIPE,
    )
    wait_until((tmp_path / "run/events.jsonl").exists)
    process.send_signal(signal_number)
    result = json.loads(process.communicate()[0])
    assert (process.returncode, result["state"], result["run"]) == (130, "stopped", "run")
    assert invoke_cli("export", tmp_path / "run", "--onnx", tmp_path / "student.onnx")[0] == 0
    assert "is not empty" in invoke_cli("distill", "--out", tmp_path / "run")[2]


def test_onnx_export_reproduces_the_accuracy(finished_run, tmp_path, invoke_cli):
    invoke_cli("export", finished_run.directory, "--onnx", tmp_path / "out/student.onnx")
    assert [file.name for file in (tmp_path / "out").iterdir()] == ["student.onnx"]
    session = onnxruntime.InferenceSession(tmp_path / "out/student.onnx")
    with np.load(get_sample_path("mnist-sample")) as sample:
        (logits,) = session.run(
            None,
            {
                "pixels": preprocess_images(sample["images"][..., None], (1, 32, 32))
                / np.float32(255)
            },
        )
        assert (logits.argmax(axis=1) == sample["labels"]).mean() == pytest.approx(
            finished_run.status.final_metrics.accuracy, abs=3e-4
        )
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["mean"]) == [0.1307]
    assert json.loads(metadata["class_names"]) == list("0123456789")


def test_exports_contain_no_local_path(finished_run):
    for file in ("student.onnx", "student.pt2", "student.safetensors", "teacher.onnx"):
        assert not any(
            path.encode() in finished_run.read_file(file)
            for path in (str(REPOSITORY_ROOT), sys.prefix)
        )


def test_printed_snippet_loads_the_student_without_this_package(finished_run, tmp_path, invoke_cli):
    lines = invoke_cli("export", finished_run.directory, "--torch", tmp_path / "student.pt2")[
        1
    ].partition("\n\n")[2]
    code = f"import sys; sys.modules['dafl_core'] = None\n{lines}"
    code += "print(student(torch.zeros(5, 1, 32, 32))[0].tolist())"
    logits = json.loads(subprocess.check_output([sys.executable, "-c", code]))
    assert logits == pytest.approx(
        create_run_predictor(finished_run, ModelFile.STUDENT_ONNX)(np.zeros((1, 1, 32, 32)))[0],
        abs=1e-4,
    )


def test_exported_samples_match_the_histogram(finished_run, tmp_path, invoke_cli):
    invoke_cli("export", finished_run.directory, "--samples", tmp_path / "samples.npz")
    with np.load(tmp_path / "samples.npz") as samples:
        images, labels = samples["images"], samples["labels"]
    assert (images.dtype, images.shape[1:]) == (np.uint8, (32, 32))
    assert len(np.unique(images, axis=0)) >= 2000
    assert (
        create_run_predictor(finished_run, ModelFile.TEACHER_ONNX)(images[:, None]).argmax(axis=1)
        == labels
    ).mean() > 0.999
    counts = read_last_snapshot(finished_run).counts
    assert np.bincount(labels) / len(labels) == pytest.approx(counts / counts.sum())


def test_custom_factory_run_is_usable_without_its_source_files(
    store, tmp_path, invoke_cli, mnist_subset
):
    shutil.copy(user_models.__file__, code := tmp_path / "user_model.py")
    shutil.copy(BUNDLED_TEACHERS["mnist"].weights_path, weights := tmp_path / "weights")
    np.savez(data := tmp_path / "digits.npz", images=mnist_subset[0], labels=mnist_subset[1])
    first = json.loads(
        invoke_cli(
            "distill", "--teacher", weights, "--arch", f"{code}:DictOutput", "--steps", 1, "--json"
        )[1]
    )
    weights.unlink()
    code.write_text("raise SystemExit('a stored run ran its code')")

    scores = json.loads(invoke_cli("evaluate", first["run"], "--data", data, "--json")[1])
    assert (first["accuracy"], scores["eval_size"]) == (None, 500)
    assert scores["teacher_accuracy"] > 0.98
    assert (
        invoke_cli(
            "export", first["run"], "--torch", tmp_path / "a.pt2", "--onnx", tmp_path / "a.onnx"
        )[0]
        == 0
    )
    assert "Name it again" in invoke_cli("continue", first["run"])[2]

    before = store.open_run(first["run"]).read_file("student.safetensors")
    second = dafl_core.resume(
        first["run"], arch=f"{user_models.__file__}:DictOutput", steps=100, eval=data
    )
    assert store.open_run(second.run).profile.initial_accuracy == pytest.approx(scores["accuracy"])
    assert second.accuracy > scores["accuracy"]
    assert store.open_run(first["run"]).read_file("student.safetensors") == before


def test_collapsed_run_prints_a_warning(invoke_cli):
    status, out, error = invoke_cli("distill", "--recipe", "dafl", "--beta", 0, "--steps", 120)
    assert status == 0
    assert "collapsed" in error and "Raise --beta" in error
    assert "mnist-sample (5,000 images)" in out


def test_training_on_real_images_is_marked_not_data_free(tmp_path, invoke_cli):
    trained = invoke_cli(
        "pretrain",
        "--data",
        "mnist-sample",
        "--eval",
        "mnist-sample",
        "--epochs",
        2,
        "--out",
        tmp_path / "t",
        "--json",
    )
    assert json.loads(trained[1])["accuracy"] > 0.8
    assert (
        "not data-free"
        in invoke_cli(
            "distill",
            "--teacher",
            tmp_path / "t",
            "--recipe",
            "real",
            "--data",
            "mnist-sample",
            "--steps",
            5,
        )[1]
    )
    assert dafl_core.list_runs()[0].real_images == 5000


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_cuda_without_a_gpu_prints_one_line():
    process = run_cli("distill", "--device", "cuda")
    assert (process.returncode, process.stderr.count("\n")) == (1, 1)


def test_report_and_weights_are_exported(finished_run, tmp_path, invoke_cli):
    run = finished_run.directory
    assert invoke_cli("report", run, "--html", tmp_path / "a.html", "--language=ko")[0] == 0
    assert '<html lang="ko"' in (tmp_path / "a.html").read_text("utf-8")
    for model, parameter_count in (("student", 15_738), ("teacher", 61_706)):
        invoke_cli("export", run, "--model", model, "--safetensors", tmp_path / model)
        assert sum(map(torch.numel, load_file(tmp_path / model).values())) == parameter_count


def test_class_names_are_read_from_a_file(store, tmp_path, invoke_cli):
    (tmp_path / "names.txt").write_text("\n".join("abcdefghij"))
    invoke_cli("sweep", "--classes", tmp_path / "names.txt", "--steps=1", "--eval=none")
    assert store.list_runs()[0].metadata.class_names == tuple("abcdefghij")


def test_timm_teacher_brings_its_own_metadata(store, tmp_path):
    network = timm.create_model("mobilenetv3_small_100.lamb_in1k")
    save_for_hf(network, tmp_path / "model", safe_serialization=True)
    config = RunConfig(teacher=f"timm:local-dir:{tmp_path / 'model'}")
    profile = profile_run(store, config, measures_latency=False)
    assert (profile.teacher.parameters, profile.teacher.resolution) == (2_542_856, (224, 224))


def test_help_prints_in_a_legacy_code_page():
    process = run_cli(
        "distill", "--help", env=os.environ | {"PYTHONIOENCODING": "cp1252"}, errors="replace"
    )
    assert (process.returncode, "--alpha" in process.stdout) == (0, True)


def test_unexpected_error_is_one_line_with_its_traceback_in_a_file(invoke_cli, store, monkeypatch):
    monkeypatch.setattr(dafl_core.api, "report", lambda *_, **__: 1 / 0)
    exit_status, _, stderr = invoke_cli("report", "recorded-fast", "--html=a.html")
    assert (exit_status, stderr.count("\n"), "ZeroDivisionError" in stderr) == (1, 1, True)
    assert "Traceback" in (store.root_directory / "error.log").read_text()
