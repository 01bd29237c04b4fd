import socket
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

from dafl_core.storage.job_directory import JobDirectory
from dafl_core.storage.schema import Status

CLI_COMMAND = [sys.executable, "-m", "dafl_core"]
_TIMEOUT_SECONDS = 180


def run_cli(*arguments: object, **options: Any) -> subprocess.CompletedProcess[str]:
    command = [*CLI_COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def wait_until[Result](condition: Callable[[], Result]) -> Result:
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out after {_TIMEOUT_SECONDS} s"
        time.sleep(0.05)
    return result


def wait_until_inactive(job: JobDirectory) -> Status:
    wait_until(lambda: not job.status.state.is_active)
    return job.status


def find_free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return int(listener.getsockname()[1])
