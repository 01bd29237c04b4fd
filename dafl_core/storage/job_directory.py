"""The directory of a run or a sweep: atomic writes, status, worker liveness and stop requests."""

import os
import secrets
import socket
import threading
import time
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import replace
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import psutil

from dafl_core.errors import DaflError
from dafl_core.storage.schema import (
    FORMAT_VERSION,
    FormatHeader,
    State,
    Status,
    WorkerRecord,
    decode_json,
    encode_json,
)

STATUS_FILE = "status.json"
WORKER_FILE = "worker.json"
_STOP_FILE = "stop"
_RESERVED_BYTES = 64 * 1024
# The start time that the system reports for a process drifts when the clock is adjusted.
_START_TIME_TOLERANCE_SECONDS = 30
_REPLACE_TIMEOUT_SECONDS = 2
# A worker on another host counts as alive until its heartbeat is older than the timeout.
_HEARTBEAT_INTERVAL_SECONDS, _HEARTBEAT_TIMEOUT_SECONDS = 10, 300
_CORRUPTION_ERRORS = (
    OSError,
    EOFError,
    ValueError,
    NotImplementedError,  # zipfile: an unknown compression method
    zipfile.BadZipFile,
    zlib.error,
)


def write_atomically(path: Path, content: bytes) -> None:
    """A concurrent reader sees either the previous file or all of `content`."""
    temporary_path = path.with_name(f".{secrets.token_hex(4)}.partial")
    try:
        temporary_path.write_bytes(content)
        _replace_file(temporary_path, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        temporary_path.unlink(missing_ok=True)


def _replace_file(source: Path, destination: Path) -> None:
    # On Windows, replacing a file fails while another process is reading it.
    deadline = time.monotonic() + _REPLACE_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        with suppress(PermissionError):
            return os.replace(source, destination)
        time.sleep(0.01)
    return os.replace(source, destination)


def check_output_directory(directory: Path) -> None:
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise DaflError(t"--out: expected a new or empty directory; {directory} is not empty.")


@dataclass(frozen=True)
class JobDirectory:
    """Methods that take a `file_name` are for use inside `storage`."""

    job_type: ClassVar[str] = "directory"

    directory: Path

    @property
    def id(self) -> str:
        return self.directory.name

    @property
    def log_path(self) -> Path:
        return self.directory / "worker.log"

    @property
    def status(self) -> Status:
        """Read on each access. An active job whose worker has exited is INTERRUPTED."""
        status = self.read_json(STATUS_FILE, Status)
        if not status.state.is_active or self._is_worker_alive():
            return status
        # The worker may have finished between the two checks.
        status = self.read_json(STATUS_FILE, Status)
        return replace(status, state=State.INTERRUPTED) if status.state.is_active else status

    @property
    def modification_time(self) -> float:
        return (self.directory / STATUS_FILE).stat().st_mtime

    def set_status(self, status: Status) -> None:
        self.write_json(STATUS_FILE, status)

    def register_worker(self, pid: int) -> None:
        """Records the process that owns this directory while the job is active."""
        start_time = psutil.Process(pid).create_time()
        self.write_json(WORKER_FILE, WorkerRecord(pid, start_time, socket.gethostname()))

    @contextmanager
    def send_heartbeats(self) -> Iterator[None]:
        """Shows other hosts that share the store that this job's worker is alive."""
        is_done = threading.Event()

        def send_until_done() -> None:
            while not is_done.wait(_HEARTBEAT_INTERVAL_SECONDS):
                with suppress(OSError):
                    os.utime(self.directory / WORKER_FILE)

        threading.Thread(target=send_until_done, daemon=True).start()
        try:
            yield
        finally:
            is_done.set()

    def unregister_worker(self) -> None:
        (self.directory / WORKER_FILE).unlink(missing_ok=True)

    def request_stop(self) -> None:
        (self.directory / _STOP_FILE).touch()

    def clear_stop_request(self) -> None:
        (self.directory / _STOP_FILE).unlink(missing_ok=True)

    def is_stop_requested(self) -> bool:
        return self.has_file(_STOP_FILE)

    @contextmanager
    def reserve_disk_space(self) -> Iterator[None]:
        """Frees some space on exit, so that a status can be written after the disk has filled."""
        path = self.directory / "reserve"
        try:
            with suppress(OSError):  # the job's next write reports a full disk
                path.write_bytes(bytes(_RESERVED_BYTES))
            yield
        finally:
            path.unlink(missing_ok=True)

    def has_file(self, file_name: str) -> bool:
        return (self.directory / file_name).exists()

    def read_file(self, file_name: str) -> bytes:
        with self.report_corruption(file_name):
            return (self.directory / file_name).read_bytes()

    def write_file(self, file_name: str, content: bytes) -> None:
        (self.directory / file_name).parent.mkdir(exist_ok=True)
        write_atomically(self.directory / file_name, content)

    def read_json[Record](self, file_name: str, record_type: type[Record]) -> Record:
        with self.report_corruption(file_name):
            return decode_json(self.read_file(file_name), record_type)

    def read_optional_json[Record](
        self, file_name: str, record_type: type[Record]
    ) -> Record | None:
        return self.read_json(file_name, record_type) if self.has_file(file_name) else None

    def read_versioned_json[Record](self, file_name: str, record_type: type[Record]) -> Record:
        version = self.read_json(file_name, FormatHeader).format_version
        if not 1 <= version <= FORMAT_VERSION:
            raise DaflError(
                t"{self.job_type.capitalize()} {self.id} has format {version}, and this release "
                t"reads formats up to {FORMAT_VERSION}. Upgrade DAFL Studio."
            )
        return self.read_json(file_name, record_type)

    def write_json(self, file_name: str, record: object) -> None:
        self.write_file(file_name, encode_json(record, indent=1).encode())

    @contextmanager
    def report_corruption(self, file_name: str) -> Iterator[None]:
        """Converts a read or decode error into a DaflError that names `file_name`."""
        try:
            yield
        except _CORRUPTION_ERRORS as error:
            raise DaflError(
                t"{self.job_type.capitalize()} {self.id} is damaged: {file_name} cannot be read. "
                t"Restore it from a copy, or delete the {self.job_type}."
            ) from error

    def _is_worker_alive(self) -> bool:
        if (worker := self.read_optional_json(WORKER_FILE, WorkerRecord)) is None:
            return False
        if worker.host not in (None, socket.gethostname()):
            heartbeat_age = time.time() - (self.directory / WORKER_FILE).stat().st_mtime
            return heartbeat_age < _HEARTBEAT_TIMEOUT_SECONDS
        try:
            process = psutil.Process(worker.pid)
            time_difference = abs(process.create_time() - worker.start_time)
            return bool(
                time_difference < _START_TIME_TOLERANCE_SECONDS
                and process.status() != psutil.STATUS_ZOMBIE
            )
        except psutil.Error, ValueError:
            return False
