"""Runs and sweeps that format 1's release stored open, score, export, continue and resume."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
from safetensors import safe_open

import dafl_core
from tests.helpers.paths import FORMAT_1_DIRECTORY

TRIAL_ID = "20270107-104426-e683"
SWEEP_ID = "grid-658fb33224"
RESIDUAL_FACTORY = f"{FORMAT_1_DIRECTORY / 'residual_model.py'}:create_model"


def read_json(path):
    return json.loads(path.read_bytes())


def list_key_paths(value, prefix=""):
    if isinstance(value, list):
        return {path for item in value for path in list_key_paths(item, prefix)}
    if not isinstance(value, dict):
        return {prefix}
    return {prefix} | {
        path for key, item in value.items() for path in list_key_paths(item, f"{prefix}.{key}")
    }


def read_stored_keys(path):
    match path.suffix:
        case ".json":
            return list_key_paths(read_json(path))
        case ".jsonl":
            return list_key_paths([json.loads(line) for line in path.read_bytes().splitlines()])
        case ".npz":
            with np.load(path) as arrays:
                return set(arrays)
        case ".safetensors":
            with safe_open(path, "np") as file:
                return {*file.keys(), *list_key_paths(json.loads(file.metadata()["card"]))}
        case ".onnx":
            return set(onnxruntime.InferenceSession(path).get_modelmeta().custom_metadata_map)
    return {path.stat().st_size > 0}


def test_stored_runs_are_listed_and_reported(released_store, tmp_path):
    summaries = {summary.run: summary for summary in dafl_core.list_runs()}
    assert {run_id: summary.state for run_id, summary in summaries.items()} == {
        "finished": "finished",
        "continued": "finished",
        "residual": "finished",
        "interrupted": "interrupted",
        TRIAL_ID: "finished",
    }
    stored_accuracy = read_json(released_store / "runs/finished/status.json")["outcome"]["accuracy"]
    assert (summaries["finished"].accuracy, summaries["finished"].steps) == (stored_accuracy, 30)
    for run_id in summaries:
        dafl_core.report(run_id, tmp_path / f"{run_id}.html")
    assert f"{stored_accuracy:.2%}" in (tmp_path / "finished.html").read_text("utf-8")


@pytest.mark.parametrize("run_id", ["finished", TRIAL_ID, "interrupted"])
def test_stored_run_is_scored_and_exported(run_id, released_store, tmp_path):
    directory = released_store / "runs" / run_id
    accuracy = dafl_core.evaluate(run_id, "mnist-sample").accuracy
    if outcome := read_json(directory / "status.json")["outcome"]:
        assert accuracy == pytest.approx(outcome["accuracy"], abs=5e-4)
    else:
        last_event = json.loads((directory / "events.jsonl").read_bytes().splitlines()[-1])
        assert accuracy == pytest.approx(last_event["accuracy"], abs=0.05)

    dafl_core.export(run_id, onnx=tmp_path / "a.onnx", safetensors=tmp_path / "a.safetensors")
    pixels = torch.rand(3, 1, 32, 32)
    (logits,) = onnxruntime.InferenceSession(tmp_path / "a.onnx").run(
        None, {"pixels": pixels.numpy()}
    )
    expected = dafl_core.load_student(run_id)(pixels).detach().numpy()
    np.testing.assert_allclose(logits, expected, atol=1e-3)


def test_interrupted_run_continues_from_its_last_student(released_store):
    events = (released_store / "runs/interrupted/events.jsonl").read_bytes().splitlines()
    summary = dafl_core.resume("interrupted", steps=2)
    profile = read_json(released_store / "runs" / summary.run / "forecast.json")
    assert (summary.state, summary.init, summary.seed) == ("finished", "continued", 1)
    assert profile["initial_accuracy"] == pytest.approx(
        json.loads(events[-1])["accuracy"], abs=0.02
    )


def test_student_of_a_custom_architecture_is_rebuilt_from_its_shapes(released_store):
    with pytest.raises(dafl_core.DaflError, match="Name it again"):
        dafl_core.load_student("residual")
    pixels = torch.rand(2, 3, 8, 8)
    student = dafl_core.load_student("residual", arch=RESIDUAL_FACTORY)
    session = onnxruntime.InferenceSession(released_store / "runs/residual/student.onnx")
    (expected,) = session.run(None, {"pixels": pixels.numpy()})
    np.testing.assert_allclose(student(pixels).detach().numpy(), expected, atol=1e-5)


def test_partial_sweep_resumes_in_place(released_store):
    summaries = dafl_core.sweep(steps=10, beta=[0, 5], onehot=0.5, seed=3)
    assert [summary.state for summary in summaries] == ["finished"] * 2
    assert summaries[0].run == TRIAL_ID
    assert [path.name for path in (released_store / "sweeps").iterdir()] == [SWEEP_ID]


def test_new_run_stores_every_released_file_and_key(finished_run):
    released_run = FORMAT_1_DIRECTORY / "runs/finished"
    for path in filter(lambda path: path.is_file(), released_run.rglob("*")):
        name = path.relative_to(released_run)
        if name.parent.name != "snapshots" or name.stem == "0":
            assert read_stored_keys(path) <= read_stored_keys(finished_run.directory / name), name


def test_new_sweep_stores_every_released_file_and_key(store_directory):
    dafl_core.sweep(steps=10, beta=[0, 5], onehot=0.5, seed=3)
    for path in (FORMAT_1_DIRECTORY / "sweeps" / SWEEP_ID).rglob("*.json"):
        name = path.relative_to(FORMAT_1_DIRECTORY)
        assert read_stored_keys(path) <= read_stored_keys(store_directory / name), name
    assert (store_directory / "turn.lock").exists()
