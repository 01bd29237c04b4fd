"""Requests from the dashboard to an active run: loss weights, pause and single steps."""

from copy import replace
from typing import Any

from dafl_core.storage.run import Run
from dafl_core.storage.schema import RunControl

_CONTROL_FILE = "control.json"


def read_control(run: Run) -> RunControl:
    return run.read_optional_json(_CONTROL_FILE, RunControl) or RunControl()


def update_control(run: Run, **changes: Any) -> None:
    """`changes` are RunControl fields. A run that has ended is left unchanged."""
    if run.status.state.is_active:
        run.write_json(_CONTROL_FILE, replace(read_control(run), **changes))


def request_step(run: Run) -> None:
    """Pauses the run after one more generator update."""
    update_control(run, is_paused=True, step_count=read_control(run).step_count + 1)
