"""Runs that format 2's release stored open, score, export and continue."""

import json
import shutil

import numpy as np
import pytest
import torch

import dafl_core
from tests.helpers.app_testing import open_page
from tests.helpers.onnx_teachers import describe_ports, run_as_caller
from tests.helpers.paths import FORMAT_1_DIRECTORY, FORMAT_2_DIRECTORY

FACTORY = f"{FORMAT_1_DIRECTORY / 'residual_model.py'}:create_model"
RUN_IDS = ("searched", "selected", "steered", "continued")
with np.load(FORMAT_2_DIRECTORY / "test.npz") as arrays:
    IMAGES, LABELS = arrays["images"].transpose(0, 3, 1, 2), arrays["labels"]


@pytest.fixture(autouse=True)
def released_runs(store_directory, monkeypatch):
    """The working directory has the files that the runs name."""
    shutil.copytree(FORMAT_2_DIRECTORY, store_directory)
    monkeypatch.chdir(store_directory)


def read_stored_accuracy(store, run_id):
    status = json.loads((store.runs_directory / run_id / "status.json").read_bytes())
    return status["outcome"]["accuracy"]


def test_stored_runs_are_listed_with_their_history(store):
    summaries = {summary.run: summary for summary in dafl_core.list_runs()}
    for run_id in RUN_IDS:
        assert summaries[run_id].accuracy == read_stored_accuracy(store, run_id)
        dafl_core.report(run_id, f"{run_id}.html")
    searched, selected, steered, continued = map(summaries.get, RUN_IDS)
    assert (searched.precision, searched.resolution, round(searched.speedup, 2)) == (
        "int8",
        6,
        1.85,
    )
    assert (selected.selected_on_real_data, selected.eval_size) == (True, 60)
    assert (steered.state, steered.weight_changes) == ("stopped", 1)
    assert continued.total_steps == steered.steps + 10
    assert [item.eval_size for item in store.open_run("continued").list_evaluations()] == [120, 30]
    assert store.open_run("searched").read_deployment().candidates[1].accuracy == searched.accuracy
    for page_name in ("overview", "deploy", "filters", "your_model"):
        open_page(page_name, run="searched")


@pytest.mark.parametrize("run_id", RUN_IDS)
def test_stored_run_is_scored_and_exported(run_id, store, store_directory):
    evaluation = dafl_core.evaluate(run_id, "test.npz")
    assert evaluation.accuracy == read_stored_accuracy(store, run_id)
    assert evaluation.eval_size == (60 if run_id == "selected" else 120)

    dafl_core.export(run_id, onnx="a.onnx", interface="pixels", precision="float32")
    content = (store_directory / "a.onnx").read_bytes()
    arch = FACTORY if store.open_run(run_id).config.uses_custom_factory else None
    expected = dafl_core.load_student(run_id, arch=arch)(torch.from_numpy(IMAGES) / 255).detach()
    actual = torch.from_numpy(run_as_caller(content, IMAGES, {"mean": 0, "std": 1})["logits"])
    torch.testing.assert_close(actual.softmax(1), expected.softmax(1), atol=1e-4, rtol=0)


def test_int8_student_of_an_onnx_teacher_replaces_its_file(store_directory):
    dafl_core.export("continued", onnx="a.onnx")
    content, original = ((store_directory / n).read_bytes() for n in ("a.onnx", "teacher.onnx"))
    assert describe_ports(content) == describe_ports(original)
    probabilities = run_as_caller(content, IMAGES, {"mean": 0.5, "std": 0.25})["probabilities"]
    assert (probabilities.argmax(axis=1) == LABELS).all()


def test_stored_run_continues():
    summary = dafl_core.resume("continued", steps=2)
    assert (summary.state, summary.precision, summary.seed, summary.accuracy) == (
        "finished",
        "int8",
        2,
        1,
    )
