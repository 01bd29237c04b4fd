"""The entry point of a worker process: one request on stdin, one response on stdout."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from dafl_core import jobs, pipeline
from dafl_core.config.run_config import RunConfig
from dafl_core.config.sweep_config import SweepConfig
from dafl_core.errors import DaflError, describe_os_error
from dafl_core.jobs import protocol
from dafl_core.jobs.process import run_process
from dafl_core.jobs.run_job import RunRequest, execute_run, profile_run
from dafl_core.jobs.sweep_job import execute_sweep
from dafl_core.storage.job_directory import JobDirectory
from dafl_core.storage.run import Run
from dafl_core.storage.schema import decode_json, encode_json
from dafl_core.storage.store import RunStore

PRELOAD_FLAG = "--preload"


def handle_request(request: protocol.WorkerRequest) -> object:
    store = RunStore(Path(request.store_directory))
    match request:
        case protocol.ExecuteRunRequest():
            run = Run(Path(request.run_directory))
            parent = Run(Path(request.parent_directory)) if request.parent_directory else None
            _redirect_output_to_log(run)
            config = RunConfig.from_mapping(request.config)
            execute_run(store, RunRequest(config=config, queued_run=run, parent=parent))
        case protocol.ExecuteSweepRequest():
            sweep = store.open_sweep(Path(request.sweep_directory))
            _redirect_output_to_log(sweep)
            execute_sweep(store, SweepConfig.from_mapping(request.config), None, sweep.directory)
        case protocol.EstimateRequest():
            return profile_run(
                store, RunConfig.from_mapping(request.config), measures_latency=False
            )
        case protocol.EvaluateRequest():
            run = Run(Path(request.run_directory))
            return jobs.evaluation_job.evaluate_run(store, run, request.data, request.classes)
        case protocol.DeployRequest():
            run = Run(Path(request.run_directory))
            return jobs.deployment_job.measure_deployment(store, run, request.data, request.setting)
    return None


def main() -> None:
    # A user's model may print, so the response gets stdout to itself.
    response_descriptor = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    if PRELOAD_FLAG in sys.argv:
        _ = pipeline.RunRecorder  # imports torch and the training engine
    if not (line := sys.stdin.readline()):
        return  # the launcher exited without using this worker
    request_type: Any = protocol.WorkerRequest
    try:
        result = handle_request(decode_json(line, request_type))
        response = protocol.WorkerResponse(result_json=encode_json(result))
    except DaflError as error:
        response = protocol.WorkerResponse(error_message=error.message)
    except OSError as error:
        response = protocol.WorkerResponse(error_message=describe_os_error(error))
    # A run or a sweep may outlive its launcher.
    with suppress(BrokenPipeError), open(response_descriptor, "w", encoding="utf-8") as pipe:
        pipe.write(encode_json(response))


def _redirect_output_to_log(job: JobDirectory) -> None:
    with job.log_path.open("ab") as log_file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log_file.fileno(), stream.fileno())


if __name__ == "__main__":
    run_process(main)
