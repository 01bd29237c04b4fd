"""The messages between the launcher and a worker process, as one line of JSON each.

A config arrives through this pipe and is never read from the run's directory, so that a stored
run cannot name code to execute.
"""

from typing import Any

from msgspec import Struct

from dafl_core.errors import Message
from dafl_core.storage.schema import LatencySetting


class _Request(Struct, frozen=True, kw_only=True, tag=True):
    store_directory: str


class ExecuteRunRequest(_Request, frozen=True, kw_only=True):
    config: dict[str, Any]
    run_directory: str
    parent_directory: str | None


class ExecuteSweepRequest(_Request, frozen=True, kw_only=True):
    config: dict[str, Any]
    sweep_directory: str


class EstimateRequest(_Request, frozen=True, kw_only=True):
    config: dict[str, Any]


class EvaluateRequest(_Request, frozen=True, kw_only=True):
    run_directory: str
    data: str
    classes: str | None = None


class DeployRequest(_Request, frozen=True, kw_only=True):
    run_directory: str
    data: str | None
    setting: LatencySetting


type WorkerRequest = (
    ExecuteRunRequest | ExecuteSweepRequest | EstimateRequest | EvaluateRequest | DeployRequest
)


class WorkerResponse(Struct, frozen=True, kw_only=True):
    result_json: str = "null"
    error_message: Message | None = None
