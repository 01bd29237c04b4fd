"""A run's lifecycle, with real worker processes."""

import csv
import errno
import io
import json
import os
import resource
import shutil
import signal
from pathlib import Path

import pytest
import torch

import dafl_core
from dafl_core.config.run_config import RunConfig
from dafl_core.errors import DaflError
from dafl_core.jobs.launcher import launch_run, profile_in_worker
from dafl_core.jobs.run_job import RunCallback
from dafl_core.reporting import Translator, render_report
from dafl_core.storage.arrays import read_last_snapshot
from dafl_core.storage.run import Run
from dafl_core.storage.run_summary import encode_csv, summarize_run, summarize_store
from dafl_core.storage.schema import State
from tests.helpers.processes import run_cli, wait_until, wait_until_inactive


def copy_run(run, store_directory, name):
    return Run(shutil.copytree(run.directory, store_directory / "runs" / name))


def test_runs_queue_and_stop_keeps_a_student(store, tmp_path):
    first = launch_run(store, RunConfig(seconds=600))
    wait_until(first.read_events)
    second, third = (launch_run(store, RunConfig(seconds=1, name="--help")) for _ in range(2))
    third.request_stop()
    assert (wait_until_inactive(third).state, third.has_started) == (State.STOPPED, False)
    assert second.status.state == State.QUEUED
    with pytest.raises(DaflError, match="still active"):
        store.delete_run(first)

    first.request_stop()
    assert wait_until_inactive(first).state == State.STOPPED
    dafl_core.export(first.id, onnx=tmp_path / "student.onnx")
    assert wait_until_inactive(second).state == State.FINISHED
    # The run ends when over half of another step would exceed the budget.
    progress = second.status.progress
    assert progress.seconds * (1 + 1 / progress.step) >= 1
    assert len({first.directory, second.directory, third.directory}) == 3


def test_killed_worker_is_interrupted_and_its_last_student_exports(store, tmp_path):
    run = launch_run(store, RunConfig(seconds=600))
    wait_until(lambda: len(run.read_events()) > 1)
    os.kill(json.loads(run.read_file("worker.json"))[0], signal.SIGKILL)
    assert wait_until_inactive(run).state == State.INTERRUPTED
    with (run.directory / "events.jsonl").open("a") as events:
        events.write('{"step": 9')
    assert "It opens up to its last snapshot" in render_report(store, run, Translator("en"))
    assert dafl_core.evaluate(run.id, "mnist-sample").accuracy == pytest.approx(
        run.read_events()[-1].accuracy, abs=0.06
    )


def test_disk_that_is_full_at_the_start_fails_the_run_with_a_message(monkeypatch):
    write_bytes = Path.write_bytes

    def write_small_file(path, content):
        if len(content) > 10_000:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))
        return write_bytes(path, content)

    monkeypatch.setattr(Path, "write_bytes", write_small_file)
    summary = dafl_core.distill(steps=1, eval="none")
    assert (summary.state, "Free some disk space" in summary.message) == ("failed", True)


def test_full_disk_fails_the_run_with_a_message(store, tmp_path):
    def limit_file_size():
        # Room for weights and snapshots, and none for the samples at the end.
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))

    process = run_cli(
        "distill",
        "--recipe",
        "noise",
        "--steps",
        10,
        "--out",
        tmp_path / "run",
        preexec_fn=limit_file_size,
    )
    run = store.open_run(tmp_path / "run")
    assert process.returncode == 1 and "Traceback" not in process.stderr
    assert run.status.state == State.FAILED
    assert "Free some disk space" in run.status.message
    assert read_last_snapshot(run).counts.sum() > 0
    assert not list(run.directory.rglob("*.partial"))


def test_non_finite_loss_fails_the_run_and_keeps_a_student():
    summary = dafl_core.distill(alpha=1e39, steps=20)
    assert summary.state == "failed"
    assert "The generator loss or its gradient became NaN or infinite" in summary.message
    assert dafl_core.evaluate(summary, "mnist-sample").accuracy > 0.75


@pytest.mark.parametrize("content", [None, b"", b"{", b"[]", b'{"format": 1}', b"\xff"])
@pytest.mark.parametrize("file", ["config.json", "status.json"])
def test_damaged_run_does_not_hide_the_others(store, file, content, finished_run, store_directory):
    valid, damaged = (
        copy_run(finished_run, store_directory, "valid"),
        copy_run(finished_run, store_directory, "damaged"),
    )
    (damaged.directory / file).unlink() if content is None else damaged.write_file(file, content)
    assert summarize_store(store) == ([summarize_run(valid)], ["damaged"])


def test_newer_format_asks_for_an_upgrade(finished_run, store_directory):
    run = copy_run(finished_run, store_directory, "newer")
    run.write_json("config.json", {"format": 99})
    with pytest.raises(DaflError, match="Upgrade"):
        summarize_run(run)


@pytest.mark.parametrize(
    "name", ["<script>alert(1)</script>", "=cmd|' /C calc'!A0", "../../x", "**b** {0}"]
)
def test_run_name_is_escaped(store, name, finished_run, store_directory):
    run = copy_run(finished_run, store_directory, "named")
    run.rename(name)
    assert run.name == name
    assert [
        entry.name
        for entry in store_directory.rglob("*")
        if entry.parent == store_directory / "runs"
    ] == ["named"]
    assert "<script" not in render_report(store, run, Translator("ko"))
    (row,) = csv.DictReader(io.StringIO(encode_csv([summarize_run(run)]).decode("utf-8-sig")))
    assert row["name"] == ("'" + name if name.startswith("=") else name)


def test_ids_and_uploads_stay_inside_the_store(store, finished_run, store_directory):
    copy_run(finished_run, store_directory, "one")
    assert [
        store.find_run(run_id) for run_id in ("..", "../runs/one", str(finished_run.directory))
    ] == [None] * 3
    assert store.save_upload("../../evil.pt", b"x").parent.parent == store_directory / "uploads"


def test_unexpected_error_is_logged_with_its_traceback(store):
    class FailingCallback(RunCallback):
        def on_progress(self, progress):
            raise ZeroDivisionError("from the callback")

    summary = dafl_core.distill(steps=1, eval="none", callback=FailingCallback())
    assert (summary.state, "worker.log" in summary.message) == ("failed", True)
    assert "in on_progress" in store.open_run(summary.run).log_path.read_text("utf-8")


def test_failed_analysis_keeps_the_score_and_the_graphs(store, monkeypatch):
    monkeypatch.setattr("dafl_core.pipeline.recorder.analyze_representations", None)
    summary = dafl_core.distill(steps=1)
    run = store.open_run(summary.run)
    assert (summary.state, run.has_file("student.onnx")) == ("finished", True)
    assert summary.accuracy > 0.5
    assert "TypeError" in run.log_path.read_text("utf-8")


def test_worker_returns_an_input_error(store):
    with pytest.raises(DaflError, match=r"missing\.pt"):
        profile_in_worker(store, RunConfig(teacher="missing.pt"))


def test_loaded_student_is_trainable_and_has_no_side_effect(finished_run):
    files = set(finished_run.directory.rglob("*"))
    random_state = torch.get_rng_state()
    student = dafl_core.load_student(finished_run.directory)
    assert torch.equal(random_state, torch.get_rng_state())
    assert set(finished_run.directory.rglob("*")) == files
    student.train()(torch.rand(2, 1, 32, 32)).sum().backward()
    assert sum(parameter.grad.numel() for parameter in student.parameters()) == 15_738
