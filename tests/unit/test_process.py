import subprocess
import sys

import pytest

_PROGRAM = """
import atexit, threading
from dafl_core.jobs.process import run_process

def main():
    atexit.register(print, "handler")
    threading.Timer(0.05, print, ["thread"]).start()
    return {result}

run_process(main)
"""


@pytest.mark.parametrize(("result", "expected_status"), [("None", 0), ("130", 130), ("1 / 0", 1)])
def test_exit_keeps_the_status_and_all_output(result, expected_status):
    command = [sys.executable, "-E", "-c", _PROGRAM.format(result=result)]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.returncode, process.stdout) == (expected_status, "thread\nhandler\n")
