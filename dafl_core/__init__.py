"""DAFL Studio: distil an image classifier into a smaller one without its training data."""

from dafl_core import telemetry  # noqa: F401 - first, as it must precede the libraries' imports
from dafl_core.api import (
    deploy,
    distill,
    evaluate,
    experiment,
    export,
    forecast,
    list_runs,
    load_student,
    quantize,
    remove_evaluation,
    report,
    resume,
    sweep,
)
from dafl_core.errors import DaflError

__all__ = [
    "DaflError",
    "deploy",
    "distill",
    "evaluate",
    "experiment",
    "export",
    "forecast",
    "list_runs",
    "load_student",
    "quantize",
    "remove_evaluation",
    "report",
    "resume",
    "sweep",
]
