"""`--ray`, on a real Ray cluster that listens on loopback."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

from dafl_core.cli import parser as cli
from dafl_core.config.bundled import BUNDLED_TEACHERS
from dafl_core.config.sweep_config import GRID
from dafl_core.storage.arrays import read_last_snapshot
from tests.helpers.processes import CLI_COMMAND, find_free_port, wait_until

pytest.importorskip("ray")

RAY_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # loopback only, on every system
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
}


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def cluster(tmp_path):
    """Its head's process and its client address."""
    port = find_free_port()
    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as directory:
        flags = f"""start --head --block --num-cpus=1 --num-gpus=0 --node-ip-address=127.0.0.1
            --port={find_free_port()} --ray-client-server-port={port} --include-dashboard=false
            --object-store-memory=200000000 --temp-dir={directory}"""
        head = psutil.Popen(
            [sys.executable, "-m", "ray.scripts.scripts", *flags.split()],
            env=os.environ | RAY_ENVIRONMENT | {"DAFL_HOME": str(tmp_path / "never used")},
            cwd=directory,
            stdout=subprocess.DEVNULL,
        )
        try:
            wait_until(lambda: is_listening(port) or head.poll())
            assert head.poll() is None
            yield head, f"ray://127.0.0.1:{port}"
        finally:
            for process in [*head.children(recursive=True), head]:
                with suppress(psutil.Error):
                    process.kill()
            head.wait()


def find_busy_worker(head):
    for process in head.children(recursive=True):
        with suppress(psutil.Error):
            if "ray::execute_remote_trial" in " ".join(process.cmdline()):
                return process
    return None


def test_trials_return_without_a_shared_disk_after_a_worker_is_killed(
    store, cluster, tmp_path, mnist_subset
):
    head, address = cluster
    (inputs := tmp_path / "inputs").mkdir()
    shutil.copy(BUNDLED_TEACHERS["mnist"].weights_path, inputs / "teacher.safetensors")
    np.savez(inputs / "test.npz", images=mnist_subset[0], labels=mnist_subset[1])
    flags = "--teacher=inputs/teacher.safetensors --eval=inputs/test.npz --seed=0,1,2 --steps=30"
    process = subprocess.Popen(
        [*CLI_COMMAND, "sweep", *flags.split(), f"--ray={address}", "--json"],
        cwd=tmp_path,
        env=os.environ | RAY_ENVIRONMENT,
        stdout=subprocess.PIPE,
    )
    try:
        (sweep,) = wait_until(lambda: store.list_sweeps(GRID) or process.poll())
        # The workers can now have the files only from Ray.
        shutil.rmtree(inputs)
        wait_until(lambda: sweep.status.progress.step >= 1)
        wait_until(lambda: find_busy_worker(head)).kill()
        assert sweep.status.progress.step < 3
        trials = json.loads(process.communicate(timeout=240)[0])
    finally:
        process.kill()

    assert process.returncode == 0
    assert [(trial["seed"], trial["state"]) for trial in trials] == [
        (s, "finished") for s in range(3)
    ]
    assert sorted(run.id for run in store.list_runs()) == sorted(trial["run"] for trial in trials)
    for trial in trials:
        assert trial["accuracy"] > 0.9
        assert (trial["eval_name"], Path(trial["teacher"]).parent) == ("test.npz", inputs)
        assert read_last_snapshot(store.open_run(trial["run"])).counts.sum() > 0
    assert not (tmp_path / "never used").exists()


@pytest.mark.parametrize("address", ["ray://127.0.0.1:{port}", "127.0.0.1:{port}", "local", "a:b"])
def test_address_without_a_cluster_is_refused(address, store_directory, capsys):
    assert cli.main(["sweep", "--ray", address.format(port=find_free_port())]) == 1
    assert "no Ray cluster answers" in capsys.readouterr().err
    assert not (store_directory / "sweeps").exists()
