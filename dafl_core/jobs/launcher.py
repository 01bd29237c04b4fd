"""Starts worker processes, which outlive the dashboard page that requested them."""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path

from dafl_core import jobs
from dafl_core.config.run_config import RunConfig
from dafl_core.config.sweep_config import SweepConfig
from dafl_core.errors import DaflError
from dafl_core.jobs import worker
from dafl_core.jobs.run_job import RunRequest, execute_run, profile_run
from dafl_core.jobs.sweep_job import execute_sweep
from dafl_core.storage.job_directory import JobDirectory
from dafl_core.storage.run import Run
from dafl_core.storage.schema import Deployment, Evaluation, LatencySetting, RunProfile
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
    request = RunRequest(config=config.with_absolute_paths(), queued_run=run, parent=parent)
    _start_job(run, partial(execute_run, store, request))
    return run


def launch_sweep(store: RunStore, config: SweepConfig) -> Sweep:
    """Starts or resumes the sweep, unless it is already active."""
    sweep = store.locate_sweep(config)
    if not sweep.exists():
        sweep.create(config)
    elif sweep.status.state.is_active:
        return sweep
    sweep.mark_queued()
    _start_job(sweep, partial(execute_sweep, store, config, output_directory=sweep.directory))
    return sweep


def profile_in_worker(store: RunStore, config: RunConfig) -> RunProfile:
    config = config.with_absolute_paths()
    return _call_in_worker(partial(profile_run, store, config, measures_latency=False))


def evaluate_in_worker(
    store: RunStore, run: Run, data: str, classes: str | None = None
) -> Evaluation:
    return _call_in_worker(partial(jobs.evaluation_job.evaluate_run, store, run, data, classes))


def deploy_in_worker(
    store: RunStore, run: Run, data: str | None, setting: LatencySetting
) -> Deployment:
    task = partial(jobs.deployment_job.measure_deployment, store, run, data, setting)
    return _call_in_worker(task)


def _start_job(job: JobDirectory, task: Callable[[], object]) -> None:
    process = _acquire_worker()
    job.register_worker(process.pid)
    assert process.stdin is not None
    pickle.dump(partial(worker.execute_with_log, task, job.log_path), process.stdin)
    process.stdin.flush()
    # Closes the pipes and reaps the process.
    threading.Thread(target=process.communicate, daemon=True).start()


def _call_in_worker[Result](task: Callable[[], Result]) -> Result:
    process = _acquire_worker()
    output, _ = process.communicate(pickle.dumps(task))
    if process.returncode:
        raise DaflError(
            t"The worker process exited with status {process.returncode}. "
            t"Its output is in the dashboard's terminal."
        )
    response: Result | DaflError = pickle.loads(output)
    if isinstance(response, DaflError):
        raise response
    return response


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
