"""Typed access to a sweep's files: its config, its trials and each trial's run."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import filelock

from dafl_core.config.run_config import RunConfig
from dafl_core.config.sweep_config import SweepConfig, Trial
from dafl_core.errors import DaflError
from dafl_core.storage.fingerprint import compute_fingerprint
from dafl_core.storage.job_directory import JobDirectory
from dafl_core.storage.run import Run, generate_run_id
from dafl_core.storage.schema import (
    FORMAT_VERSION,
    BaselineResult,
    State,
    Status,
    SweepRecord,
    TrialRecord,
)

_CONFIG_FILE = "plan.json"
_TRIALS_FILE = "cells.json"
_TRIAL_RUN_FILE = "cells/{index}.json"
_BASELINES_FILE = "baselines.json"


@dataclass(frozen=True)
class Sweep(JobDirectory):
    """In its status, `progress.step` counts the trials that have ended."""

    job_type: ClassVar[str] = "sweep"

    runs_directory: Path

    def exists(self) -> bool:
        return self.has_file(_CONFIG_FILE)

    def create(self, config: SweepConfig) -> None:
        self.directory.mkdir(parents=True, exist_ok=True)
        self.mark_queued()
        record = SweepRecord(
            format_version=FORMAT_VERSION,
            fingerprint=compute_fingerprint(config),
            config=config.to_mapping(),
        )
        self.write_json(_CONFIG_FILE, record)

    def mark_queued(self) -> None:
        self.clear_stop_request()
        self.register_worker(os.getpid())
        self.set_status(Status(state=State.QUEUED))

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """One process executes a sweep at a time."""
        try:
            lock = filelock.FileLock(self.directory / "lock").acquire(timeout=0)
        except filelock.Timeout:
            raise DaflError(
                t"Sweep {self.id} is running already. Wait for it, or stop it."
            ) from None
        with lock:
            yield

    @cached_property
    def _record(self) -> SweepRecord:
        return self.read_versioned_json(_CONFIG_FILE, SweepRecord)

    @cached_property
    def config(self) -> SweepConfig:
        return SweepConfig.from_mapping(self._record.config)

    @property
    def fingerprint(self) -> str:
        return self._record.fingerprint

    def read_trials(self) -> list[Trial]:
        """Empty until the teacher has been loaded."""
        return [
            Trial(record.variant_name, RunConfig.from_mapping(record.config))
            for record in self.read_optional_json(_TRIALS_FILE, list[TrialRecord]) or []
        ]

    def write_trials(self, trials: list[Trial]) -> None:
        records = [
            TrialRecord(variant_name=trial.variant_name, config=trial.config.to_mapping())
            for trial in trials
        ]
        self.write_json(_TRIALS_FILE, records)

    def has_baselines(self) -> bool:
        return self.has_file(_BASELINES_FILE)

    def read_baselines(self) -> list[BaselineResult]:
        return self.read_optional_json(_BASELINES_FILE, list[BaselineResult]) or []

    def write_baselines(self, baselines: list[BaselineResult]) -> None:
        self.write_json(_BASELINES_FILE, baselines)

    def get_trial_run(self, index: int) -> Run | None:
        """The trial's latest run; None if there is none, or it was deleted or is damaged."""
        if not self.has_file(file_name := _TRIAL_RUN_FILE.format(index=index)):
            return None
        run = Run(self.runs_directory / Path(self.read_json(file_name, str)).name)
        return run if run.is_valid() else None

    def create_trial_run(self, index: int, config: RunConfig) -> Run:
        run = Run.create(self.runs_directory / generate_run_id(), config)
        self.write_json(_TRIAL_RUN_FILE.format(index=index), run.id)
        return run

    def list_runs(self) -> list[Run]:
        return list(filter(None, map(self.get_trial_run, range(len(self.read_trials())))))

    def list_unfinished_indices(self) -> list[int]:
        """Unattempted trials first, so that one that crashes the process cannot block them."""
        runs = list(map(self.get_trial_run, range(len(self.read_trials()))))
        indices = [
            index for index, run in enumerate(runs) if not run or run.status.state != State.FINISHED
        ]
        return sorted(indices, key=lambda index: runs[index] is not None)
