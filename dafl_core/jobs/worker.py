"""The entry point of a worker process: a task on stdin, and its result or DaflError on stdout.

Both are pickled, and pass only through the pipes to the launcher. A config arrives in the task and
is never read from the run's directory, so that a stored run cannot name code to execute.
"""

import os
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from dafl_core import pipeline
from dafl_core.errors import DaflError, attribute_errors_to
from dafl_core.jobs.process import run_process

PRELOAD_FLAG = "--preload"


def main() -> None:
    # A user's model may print, so the response gets stdout to itself.
    response_descriptor = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    if PRELOAD_FLAG in sys.argv:
        _ = pipeline.RunRecorder  # imports torch and the training engine
    try:
        task = pickle.load(sys.stdin.buffer)
    except EOFError:
        return  # the launcher exited without using this worker
    try:
        with attribute_errors_to(None):
            response = task()
    except DaflError as error:
        response = error
    # A run or a sweep may outlive its launcher.
    with suppress(BrokenPipeError), open(response_descriptor, "wb") as pipe:
        pickle.dump(response, pipe)


def execute_with_log(task: Callable[[], object], log_path: Path) -> None:
    """Redirects this process's stdout and stderr to `log_path`, and calls `task`."""
    with log_path.open("ab") as log_file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log_file.fileno(), stream.fileno())
    task()


if __name__ == "__main__":
    run_process(main)
