"""Starts worker processes, which outlive the dashboard page that requested them."""

import os
import subprocess
import sys
import threading
from pathlib import Path

from dafl_core.config.run_config import RunConfig
from dafl_core.config.sweep_config import SweepConfig
from dafl_core.errors import DaflError
from dafl_core.jobs import protocol, worker
from dafl_core.storage.job_directory import JobDirectory
from dafl_core.storage.run import Run
from dafl_core.storage.schema import (
    Deployment,
    Evaluation,
    LatencySetting,
    RunProfile,
    decode_json,
    encode_json,
)
from dafl_core.storage.store import RunStore
from dafl_core.storage.sweep import Sweep

_preloaded_workers: list[subprocess.Popen[bytes]] = []
_preload_lock = threading.Lock()


def preload_worker() -> None:
    """Starts a worker that imports torch in advance, which saves the next request seconds."""
    with _preload_lock:
        if not _preloaded_workers:
            _preloaded_workers.append(_spawn_worker(worker.PRELOAD_FLAG))


def launch_run(store: RunStore, config: RunConfig, parent: Run | None = None) -> Run:
    """Returns the run at once, in state QUEUED."""
    run = store.create_run(config, parent=parent)
    request = protocol.ExecuteRunRequest(
        store_directory=str(store.root_directory),
        config=config.with_absolute_paths().to_mapping(),
        run_directory=str(run.directory),
        parent_directory=str(parent.directory) if parent else None,
    )
    _start_job(run, request)
    return run


def launch_sweep(store: RunStore, config: SweepConfig) -> Sweep:
    """Starts or resumes the sweep, unless it is already active."""
    sweep = store.locate_sweep(config)
    if not sweep.exists():
        sweep.create(config)
    elif sweep.status.state.is_active:
        return sweep
    sweep.mark_queued()
    request = protocol.ExecuteSweepRequest(
        store_directory=str(store.root_directory),
        config=config.to_mapping(),
        sweep_directory=str(sweep.directory),
    )
    _start_job(sweep, request)
    return sweep


def profile_in_worker(store: RunStore, config: RunConfig) -> RunProfile:
    request = protocol.EstimateRequest(
        store_directory=str(store.root_directory), config=config.with_absolute_paths().to_mapping()
    )
    return _run_worker_request(request, RunProfile)


def evaluate_in_worker(
    store: RunStore, run: Run, data: str, classes: str | None = None
) -> Evaluation:
    request = protocol.EvaluateRequest(
        store_directory=str(store.root_directory),
        run_directory=str(run.directory),
        data=data,
        classes=classes,
    )
    return _run_worker_request(request, Evaluation)


def deploy_in_worker(
    store: RunStore, run: Run, data: str | None, setting: LatencySetting
) -> Deployment:
    request = protocol.DeployRequest(
        store_directory=str(store.root_directory),
        run_directory=str(run.directory),
        data=data,
        setting=setting,
    )
    return _run_worker_request(request, Deployment)


def _start_job(job: JobDirectory, request: protocol.WorkerRequest) -> None:
    process = _acquire_worker()
    job.register_worker(process.pid)
    assert process.stdin is not None
    process.stdin.write(encode_json(request).encode() + b"\n")
    process.stdin.flush()
    # Closes the pipes and reaps the process.
    threading.Thread(target=process.communicate, daemon=True).start()


def _run_worker_request[Result](
    request: protocol.WorkerRequest, result_type: type[Result]
) -> Result:
    process = _acquire_worker()
    output, _ = process.communicate(encode_json(request).encode() + b"\n")
    if process.returncode:
        raise DaflError(
            t"The worker process exited with status {process.returncode}. "
            t"Its output is in the dashboard's terminal."
        )
    response = decode_json(output, protocol.WorkerResponse)
    if response.error_message is not None:
        raise DaflError(response.error_message)
    return decode_json(response.result_json, result_type)


def _acquire_worker() -> subprocess.Popen[bytes]:
    with _preload_lock:
        process = _preloaded_workers.pop() if _preloaded_workers else None
    return process if process and process.poll() is None else _spawn_worker()


def _spawn_worker(*flags: str) -> subprocess.Popen[bytes]:
    # The worker must import this copy of the package, which may be an uninstalled checkout.
    python_path = filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")])
    return subprocess.Popen(
        # -P: a `torch.py` or `numbers.py` in the working directory must not be imported.
        [sys.executable, "-P", "-m", worker.__name__, *flags],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(python_path), "TQDM_DISABLE": "1"},
    )
