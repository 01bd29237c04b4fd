"""Executes trials on a Ray cluster. Inputs and results travel through Ray's object store."""

import io
import logging
import socket
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

from dafl_core import jobs, pipeline
from dafl_core.config.run_config import RunConfig
from dafl_core.config.sweep_config import Trial
from dafl_core.errors import DaflError, Message, import_optional_dependency, summarize_exception
from dafl_core.jobs.run_job import RunRequest, execute_run
from dafl_core.storage.run import Run
from dafl_core.storage.schema import State, Status
from dafl_core.storage.store import RunStore
from dafl_core.storage.sweep import Sweep
from dafl_core.telemetry import TELEMETRY_VARIABLES

_CORES_PER_TRIAL = 2
_MAX_RETRIES = 3
_CONNECT_TIMEOUT_SECONDS = 5


@dataclass(frozen=True)
class RayExecutor:
    ray: Any
    input_archive: Any  # an ObjectRef to the zip file of the user's files
    archive_paths: dict[RunConfig, dict[str, str]]
    core_count: int
    has_gpu: bool

    def execute_trials(
        self,
        sweep: Sweep,
        configs: dict[int, RunConfig],
        should_stop: Callable[[], bool],
        on_progress: Callable[[], None],
    ) -> Iterator[Run]:
        pending_tasks = {self._submit_trial(config): index for index, config in configs.items()}
        while pending_tasks and not should_stop():
            ready_tasks, _ = self.ray.wait(list(pending_tasks), timeout=0.5)
            for task in ready_tasks:
                index = pending_tasks.pop(task)
                self._store_result(task, run := sweep.create_trial_run(index, configs[index]))
                yield run
            on_progress()
        for task in pending_tasks:
            self.ray.cancel(task, force=True)

    def _submit_trial(self, config: RunConfig) -> Any:
        remote_function = self.ray.remote(
            num_cpus=self.core_count,
            num_gpus=int(config.device != "cpu" and self.has_gpu),
            max_retries=_MAX_RETRIES,
        )(execute_remote_trial)
        return remote_function.remote(
            config, self.archive_paths[config], self.input_archive, self.core_count
        )

    def _store_result(self, task: Any, run: Run) -> None:
        try:
            run.extract_results(self.ray.get(task))
        except self.ray.exceptions.RayError as error:
            cause = summarize_exception(getattr(error, "cause", error))
            message = Message(t"The cluster could not run this trial: {cause}.")
            run.set_status(Status(state=State.FAILED, message=message))


def check_address(address: str) -> None:
    """Ray retries an unreachable address for minutes, and starts its own cluster for `local`."""
    _import_ray()
    if address == "auto":
        return
    try:
        url = urlsplit(address if "://" in address else f"//{address}")
        if not (url.hostname and url.port):
            raise ValueError("it has no host and port")
        socket.create_connection((url.hostname, url.port), _CONNECT_TIMEOUT_SECONDS).close()
    except (OSError, ValueError) as error:
        raise DaflError(
            t"--ray: no Ray cluster answers at {address}: {summarize_exception(error)}. "
            t"Give ray://HOST:10001, or HOST:PORT or auto on one of its nodes."
        ) from error


@contextmanager
def connect(address: str, trials: list[Trial]) -> Iterator[RayExecutor]:
    ray = _import_ray()
    input_archive, archive_paths = jobs.input_archive.create_input_archive(
        [trial.config for trial in trials]
    )
    try:
        _initialize_ray(ray, address)
    except Exception as error:
        raise DaflError(
            t"Ray could not connect to {address}: {summarize_exception(error)}."
        ) from error
    try:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        max_cores = int(max(node.get("CPU", 0) for node in nodes))
        # A head node without cores may be waiting for its autoscaler to add workers.
        core_count = min(_CORES_PER_TRIAL, max_cores) or _CORES_PER_TRIAL
        has_gpu = any("GPU" in node for node in nodes)
        yield RayExecutor(ray, ray.put(input_archive), archive_paths, core_count, has_gpu)
    except ConnectionError as error:
        raise DaflError(
            t"The connection to {address} was lost. Finished trials are kept: run this again."
        ) from error
    finally:
        ray.shutdown()


def execute_remote_trial(
    config: RunConfig, archive_paths: dict[str, str], input_archive: bytes, core_count: int
) -> bytes:
    """Runs on a Ray worker, in a temporary store. Returns the run's archive."""
    pipeline.set_thread_count(core_count)
    with tempfile.TemporaryDirectory() as directory:
        with zipfile.ZipFile(io.BytesIO(input_archive)) as archive:
            archive.extractall(directory)
        config = config.with_paths(
            {name: Path(directory, path) for name, path in archive_paths.items()}
        )
        store = RunStore(Path(directory))
        request = RunRequest(config=config, queued_run=store.create_run(config), is_trial=True)
        return execute_run(store, request, is_cancelled=lambda: False).create_archive()


def _import_ray() -> ModuleType:
    return import_optional_dependency("ray", "'ray[client]'")


def _initialize_ray(ray: Any, address: str, attempt_count: int = 3) -> None:
    """Ray Client starts a server process for each connection, which fails now and then."""
    try:
        ray.init(
            address,
            runtime_env={
                "py_modules": [str(Path(__file__).parents[1])],
                "env_vars": TELEMETRY_VARIABLES,
            },
            logging_level=logging.ERROR,
            log_to_driver=False,
        )
    except ConnectionAbortedError:
        if attempt_count == 1:
            raise
        ray.shutdown()
        _initialize_ray(ray, address, attempt_count - 1)
