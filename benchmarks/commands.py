"""Times one command as a process, with its peak memory.

python -m benchmarks.commands distill --seconds 10
"""

import os
import subprocess
import sys
import time
from typing import NamedTuple


class CommandResult(NamedTuple):
    output: bytes
    seconds: float
    peak_megabytes: float


def run_command(*arguments: object) -> CommandResult:
    start_time = time.perf_counter()
    command = [sys.executable, "-m", "dafl_core", *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    assert process.stdout is not None
    output = process.stdout.read()
    _, wait_status, usage = os.wait4(process.pid, 0)
    if wait_status:
        raise SystemExit(f"{' '.join(command)} failed with wait status {wait_status}.")
    return CommandResult(output, time.perf_counter() - start_time, usage.ru_maxrss * 1024 / 1e6)


def measure_command(*arguments: object) -> str:
    """The wall time in seconds and, in parentheses, the peak RSS in megabytes."""
    result = run_command(*arguments)
    return f"{result.seconds:.2f} ({result.peak_megabytes:,.0f})"


if __name__ == "__main__":
    print(measure_command(*sys.argv[1:]))
