"""RunStore: the directory that holds a user's runs, sweeps, uploads and downloads."""

import hashlib
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import filelock
import platformdirs

from dafl_core.config.run_config import RunConfig
from dafl_core.config.sweep_config import SweepConfig
from dafl_core.errors import DaflError
from dafl_core.storage.fingerprint import compute_fingerprint
from dafl_core.storage.job_directory import check_output_directory, write_atomically
from dafl_core.storage.run import RECORDINGS_DIRECTORY, Run, generate_run_id, is_run_directory
from dafl_core.storage.sweep import Sweep

_LOCK_TIMEOUT_SECONDS = 0.25
_TRASH_RETENTION_SECONDS = 7 * 24 * 3600


class StoppedWhileQueuedError(Exception):
    """A stop was requested before the store's lock was acquired."""


@dataclass(frozen=True)
class RunStore:
    root_directory: Path

    @property
    def runs_directory(self) -> Path:
        return self.root_directory / "runs"

    @property
    def sweeps_directory(self) -> Path:
        return self.root_directory / "sweeps"

    @property
    def downloads_directory(self) -> Path:
        return self.root_directory / "downloads"

    @contextmanager
    def acquire_lock(
        self,
        should_stop: Callable[[], bool] = lambda: False,
        on_wait: Callable[[], None] = lambda: None,
    ) -> Iterator[None]:
        """Serializes the store's runs, so that each has the whole machine for its budget.

        The system releases the lock of a process that dies. `on_wait` is called at most once.
        """
        self.root_directory.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.root_directory / "turn.lock")
        has_waited = False
        while not lock.is_locked:
            try:
                lock.acquire(timeout=_LOCK_TIMEOUT_SECONDS)
            except filelock.Timeout:
                if should_stop():
                    raise StoppedWhileQueuedError from None
                if not has_waited:
                    on_wait()
                has_waited = True
        try:
            yield
        finally:
            lock.release()

    def create_run(
        self, config: RunConfig, output_directory: Path | None = None, parent: Run | None = None
    ) -> Run:
        directory = output_directory or self.runs_directory / generate_run_id()
        return Run.create(directory, config, parent)

    def find_run(self, run_id: str) -> Run | None:
        """Accepts only an ID, so that a URL cannot address a path outside the store."""
        if not re.fullmatch(r"\w[\w .-]{0,120}", run_id):
            return None
        directories = (parent / run_id for parent in (self.runs_directory, RECORDINGS_DIRECTORY))
        return next((Run(directory) for directory in directories if directory.is_dir()), None)

    def open_run(self, reference: str | Path) -> Run:
        """`reference` is a run's directory or its ID."""
        if is_run_directory(reference):
            return Run(Path(reference).resolve())
        if run := self.find_run(str(reference)):
            return run
        raise DaflError(t"There is no run {reference}. `dafl runs` lists them.")

    def list_runs(self) -> list[Run]:
        """Newest first. No file is read, so a damaged run does not hide the others."""
        parent = self.runs_directory
        if not parent.is_dir():
            return []
        names = sorted((entry.name for entry in os.scandir(parent) if entry.is_dir()), reverse=True)
        return [Run(parent / name) for name in names if not name.startswith(".")]

    def delete_run(self, run: Run) -> None:
        if run.is_recorded or (run.is_valid() and run.status.state.is_active):
            raise DaflError(t"Run {run.id} is recorded or still active, and cannot be deleted.")
        self._move_to_trash(run.directory, self.runs_directory)

    def restore_run(self, run_id: str) -> None:
        self._restore_from_trash(run_id, self.runs_directory)

    def open_sweep(self, directory: Path) -> Sweep:
        """A sweep outside the store keeps its runs in its own directory."""
        directory = directory.resolve()
        is_in_store = directory.parent == self.sweeps_directory.resolve()
        return Sweep(directory, self.runs_directory if is_in_store else directory / "runs")

    def locate_sweep(self, config: SweepConfig, output_directory: Path | None = None) -> Sweep:
        """The sweep of `config`, which may not exist yet. Equal inputs give the same directory."""
        fingerprint = compute_fingerprint(config)
        sweep = self.open_sweep(
            output_directory or self.sweeps_directory / f"{config.kind}-{fingerprint[:10]}"
        )
        if not sweep.exists():
            if output_directory:
                check_output_directory(sweep.directory)
        elif sweep.fingerprint != fingerprint:
            raise DaflError(
                t"{sweep.directory} holds a sweep with other settings, or its files have changed. "
                t"Choose another --out."
            )
        return sweep

    def list_sweeps(self, kind: str) -> list[Sweep]:
        """The readable sweeps of `kind`, most recently active first."""
        sweeps = []
        for sweep in map(self.open_sweep, self.sweeps_directory.glob(f"{kind}-*")):
            with suppress(DaflError):
                if sweep.config and sweep.status:
                    sweeps.append(sweep)
        return sorted(sweeps, key=lambda sweep: -sweep.modification_time)

    def delete_sweep(self, sweep: Sweep) -> None:
        """Its runs stay in the store."""
        if sweep.status.state.is_active:
            raise DaflError(t"Sweep {sweep.id} is still active. Stop it first.")
        self._move_to_trash(sweep.directory, self.sweeps_directory)

    def restore_sweep(self, sweep_id: str) -> None:
        self._restore_from_trash(sweep_id, self.sweeps_directory)

    def save_upload(self, file_name: str, content: bytes) -> Path:
        """Stores `content` under its hash, so that no upload replaces another."""
        directory = self.root_directory / "uploads" / hashlib.sha256(content).hexdigest()[:16]
        path = directory / (re.sub(r"[^\w. -]", "_", file_name).lstrip(".")[-60:] or "upload")
        if not path.exists():
            directory.mkdir(parents=True, exist_ok=True)
            write_atomically(path, content)
        return path

    def write_error_log(self, text: str) -> Path:
        """For an unexpected error outside a run. It replaces the previous one."""
        self.root_directory.mkdir(parents=True, exist_ok=True)
        write_atomically(path := self.root_directory / "error.log", text.encode(errors="replace"))
        return path

    def _move_to_trash(self, directory: Path, parent: Path) -> None:
        """Also empties the trash of what was deleted more than a week ago."""
        if not directory.exists():
            raise DaflError(t"{directory.name} has been deleted already.")
        trash = self.root_directory / "trash" / parent.name
        trash.mkdir(parents=True, exist_ok=True)
        for entry in trash.iterdir():
            is_expired = time.time() - entry.stat().st_mtime > _TRASH_RETENTION_SECONDS
            if is_expired or entry.name == directory.name:
                shutil.rmtree(entry, ignore_errors=True)
        os.utime(shutil.move(directory, trash / directory.name))

    def _restore_from_trash(self, name: str, parent: Path) -> None:
        source = self.root_directory / "trash" / parent.name / Path(name).name
        if not source.is_dir() or (parent / source.name).exists():
            raise DaflError(t"{name} is not in the trash, or its name is in use again.")
        shutil.move(source, parent / source.name)


def get_default_store() -> RunStore:
    """The store in DAFL_HOME, or else in the user's data directory."""
    if directory := os.environ.get("DAFL_HOME"):
        return RunStore(Path(directory).expanduser().resolve())
    return RunStore(platformdirs.user_data_path("dafl-studio"))
