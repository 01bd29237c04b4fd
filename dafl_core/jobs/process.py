"""Interpreter settings for the processes that this package owns, and not for an API caller's."""

import atexit
import gc
import os
import sys
from collections.abc import Callable
from typing import NoReturn

# torch and its exporters hold millions of objects, and each full collection visits all of them.
GC_THRESHOLD = 20_000


def run_process(main: Callable[[], int | None]) -> NoReturn:
    """Exits with the status that `main` returns, without the seconds of destroying torch's modules.

    Threads are still joined, and the exit handlers that `main` registered still run.
    """
    exit_status: int | None = None

    @atexit.register  # before `main`, so that it runs after those handlers
    def skip_teardown() -> None:
        if exit_status is not None:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(exit_status)

    gc.set_threshold(GC_THRESHOLD)
    exit_status = main() or 0
    sys.exit(exit_status)
