"""Writes the files that a user asks for, by default replacing only what an export wrote."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from dafl_core.errors import DaflError
from dafl_core.storage.job_directory import write_atomically
from dafl_core.storage.run import ModelFile, is_run_directory
from dafl_core.storage.store import RunStore

_STORED_SUFFIXES = (".json", ".jsonl", ".npz")
_RUN_SUBDIRECTORIES = ("snapshots", "layers")


def resolve_output_paths(
    store: RunStore,
    paths: Mapping[str, str | Path],
    input_paths: Iterable[Path],
    *,
    force: bool = False,
) -> dict[str, Path]:
    """Validates every destination, by flag, so that either all or none of them are written.

    `force` allows replacing any file except a run's own files and its inputs.
    """
    inputs = {path.resolve() for path in input_paths}
    flags_by_path: dict[Path, str] = {}
    for flag, text in paths.items():
        path = Path(os.path.expanduser(text))
        if path.is_symlink() or (path.exists() and not path.is_file()):
            raise DaflError(
                t"{flag}: {path} is a directory, a link or a device. Give the path of a new file."
            )
        path = path.resolve()
        if path in flags_by_path:
            raise DaflError(t"{flags_by_path[path]} and {flag} both name {path}. Give two files.")
        if path in inputs or _is_stored_file(path):
            raise DaflError(t"{flag}: {path} belongs to a run, or is its input. Give another path.")
        has_content = path.exists() and path.stat().st_size
        if has_content and not force and not _is_unchanged_export(store, path):
            raise DaflError(
                t"{flag}: {path} exists and is not an earlier export, so it is not replaced. "
                t"Give another path, or delete the file."
            )
        flags_by_path[path] = flag
    return {flag: path for path, flag in flags_by_path.items()}


def write_output(store: RunStore, path: Path, content: bytes) -> None:
    """Writes a path from `resolve_output_paths`, and records it so that it can be replaced."""
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content)
    record_path = _get_record_path(store, path)
    # With a read-only store, the export succeeds and only its replacement is refused.
    with suppress(OSError):
        record_path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(record_path, hashlib.sha256(content).digest())


def _is_stored_file(path: Path) -> bool:
    is_reserved_name = path.name in ModelFile or path.suffix in _STORED_SUFFIXES
    is_nested = path.parent.name in _RUN_SUBDIRECTORIES
    return is_reserved_name and is_run_directory(path.parents[is_nested])


def _is_unchanged_export(store: RunStore, path: Path) -> bool:
    record_path = _get_record_path(store, path)
    if not record_path.exists():
        return False
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest() == record_path.read_bytes()


def _get_record_path(store: RunStore, path: Path) -> Path:
    return store.root_directory / "exports" / hashlib.sha256(bytes(path)).hexdigest()
