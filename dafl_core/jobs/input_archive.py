"""Packs the files that a sweep's configs name, for workers that share no file system."""

import io
import sys
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from dafl_core.config import limits
from dafl_core.config.run_config import RunConfig
from dafl_core.data.dataset_factory import list_dataset_files

# By RunConfig field name. Strings, because a WindowsPath cannot be unpickled on Linux.
type ArchivePaths = dict[str, str]

_DATASET_SPLITS = {"eval": "test", "data": "train"}
_MODEL_DIRECTORY_PATTERNS = ("*config.json", "*.safetensors*", "pytorch_model*.bin*")


def create_input_archive(configs: list[RunConfig]) -> tuple[bytes, dict[RunConfig, ArchivePaths]]:
    """A zip file, and for each config the location of its paths in that file."""
    paths_by_config = {config: config.get_paths() for config in configs}
    unique_paths = sorted({path for paths in paths_by_config.values() for path in paths.values()})
    splits: defaultdict[Path, set[str]] = defaultdict(set)
    for paths in paths_by_config.values():
        for name in paths.keys() & _DATASET_SPLITS.keys():
            splits[paths[name]].add(_DATASET_SPLITS[name])
    member_paths = {
        path: PurePosixPath(str(index), path.name) for index, path in enumerate(unique_paths)
    }
    files = {
        member_path.parent / file.relative_to(path.parent).as_posix(): file
        for path, member_path in member_paths.items()
        for file in _list_required_files(path, splits[path])
        if file.is_file()
    }
    total_bytes = sum(file.stat().st_size for file in files.values())
    limits.check_limit(total_bytes, limits.MAX_RAY_INPUT_BYTES, "The input for --ray", "bytes")
    with zipfile.ZipFile(content := io.BytesIO(), "w", strict_timestamps=False) as archive:
        for member_path, file in files.items():
            archive.write(file, str(member_path))
    return content.getvalue(), {
        config: {name: str(member_paths[path]) for name, path in paths.items()}
        for config, paths in paths_by_config.items()
    }


def _list_required_files(path: Path, splits: set[str]) -> list[Path]:
    """`splits` is empty unless `path` is a dataset."""
    if splits:
        return list_dataset_files(path, splits)
    if path.is_dir():
        return [file for pattern in _MODEL_DIRECTORY_PATTERNS for file in path.glob(pattern)]
    if path.suffix.lower() == ".py":
        return [path, *_list_imported_modules(path.parent)]
    # An ONNX file may keep its weights in a second file.
    return [path, path.with_name(f"{path.name}.data")]


def _list_imported_modules(directory: Path) -> Iterator[Path]:
    """The source files in a factory's `directory` that this process has imported."""
    for name, module in list(sys.modules.items()):
        path = Path(getattr(module, "__dict__", {}).get("__file__") or "")
        package = name.split(".")[0]
        if package != "dafl_core" and (
            directory / package in path.parents or path == directory / f"{package}.py"
        ):
            yield path
