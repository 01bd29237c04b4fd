"""Size and signature checks that every reader runs before it parses a file."""

import zipfile
from pathlib import Path

from dafl_core.config.limits import check_limit
from dafl_core.errors import DaflError

_HEADER_BYTES = 512


def read_file_header(path: Path, max_bytes: int) -> bytes:
    """The first bytes of `path`. Rejects a file over `max_bytes`, and a failed download."""
    if not path.is_file():
        raise DaflError(t"There is no file {path}. Check the path.")
    check_limit(path.stat().st_size, max_bytes, path.name, "bytes")
    with path.open("rb") as file:
        header = file.read(_HEADER_BYTES)
    if not header:
        raise DaflError(t"{path.name} is empty. Copy or download it again.")
    if header.startswith(b"version https://git-lfs"):
        raise DaflError(t"{path.name} is a Git LFS pointer, not the file. Run `git lfs pull`.")
    if header.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        raise DaflError(t"{path.name} is an HTML page, not the file. Download the raw file.")
    return header


def list_archive_members(path: Path, max_bytes: int) -> list[str]:
    """The member names of a zip whose total unpacked size is at most `max_bytes`."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
    except (zipfile.BadZipFile, UnicodeDecodeError, NotImplementedError) as error:
        raise create_corruption_error(path.name) from error
    check_limit(sum(member.file_size for member in members), max_bytes, path.name, "bytes unpacked")
    return [member.filename for member in members]


def create_corruption_error(name: str) -> DaflError:
    return DaflError(t"{name} is truncated or corrupted. Copy or download it again.")
