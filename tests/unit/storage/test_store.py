import os
import shutil

import pytest

from dafl_core.config.run_config import RunConfig
from dafl_core.errors import DaflError, Message
from dafl_core.storage.job_directory import write_atomically
from dafl_core.storage.queries import create_noise_config
from dafl_core.storage.run import DEMO_RUN, Run
from dafl_core.storage.schema import Progress, State, Status, WorkerRecord


@pytest.fixture
def stored_run(store):
    return Run(shutil.copytree(DEMO_RUN.directory, store.runs_directory / "first"))


def test_deletion_can_be_undone_and_is_not_repeated(store, stored_run):
    store.delete_run(stored_run)
    assert store.list_runs() == []
    with pytest.raises(DaflError, match="deleted already"):
        store.delete_run(stored_run)
    store.restore_run("first")
    assert store.open_run("first").read_events() == DEMO_RUN.read_events()


def test_trash_is_emptied_after_a_week(store, stored_run):
    second_run = Run(shutil.copytree(stored_run.directory, store.runs_directory / "second"))
    store.delete_run(stored_run)
    os.utime(store.root_directory / "trash/runs/first", (0, 0))
    store.delete_run(second_run)
    with pytest.raises(DaflError, match="not in the trash"):
        store.restore_run("first")
    store.restore_run("second")


def test_worker_on_another_host_is_alive_while_its_heartbeat_is_recent(store):
    run = store.create_run(RunConfig())
    run.write_json("worker.json", WorkerRecord(2**22 + 1, 0.0, "another-host"))
    assert run.status.state == State.QUEUED
    with pytest.raises(DaflError, match="still active"):
        store.delete_run(run)
    os.utime(run.directory / "worker.json", (0, 0))
    assert run.status.state == State.INTERRUPTED


def test_replacing_a_file_is_retried_while_a_reader_holds_it(tmp_path, monkeypatch):
    replace_file, errors = os.replace, [PermissionError(13, "Access is denied")] * 2

    def replace_like_windows(source, destination):
        if errors:
            raise errors.pop()
        replace_file(source, destination)

    monkeypatch.setattr(os, "replace", replace_like_windows)
    write_atomically(tmp_path / "file", b"new")
    assert (tmp_path / "file").read_bytes() == b"new"


def test_noise_baseline_of_a_stopped_run_gets_the_time_that_was_spent(stored_run):
    assert create_noise_config(stored_run).seconds == 10
    stored_run.set_status(Status(state=State.STOPPED, progress=Progress(step=9, seconds=2.04)))
    assert create_noise_config(stored_run).seconds == 2


def test_stored_message_keeps_its_template_and_its_values_stay_text(stored_run):
    cause, name = Message(t"--mean: got {0.5:.2f}."), "{1} {0.__class__}"
    message = Message(t"{name} failed. {cause}", field="eval")
    stored_run.set_status(Status(state=State.FAILED, message=message))
    actual = stored_run.status.message
    assert actual == "{1} {0.__class__} failed. --mean: got 0.50."
    assert (actual.template, actual.field, actual.values[1].field) == (
        "{0} failed. {1}",
        "eval",
        "mean",
    )
