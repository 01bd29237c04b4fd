"""Opens a dataset with the reader for its format."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from dafl_core.config import limits
from dafl_core.config.metadata import ModelMetadata
from dafl_core.config.specs import DatasetKind, parse_dataset_spec
from dafl_core.data.array_readers import (
    GZIP_MAGIC,
    IDX_UINT8_MAGIC,
    find_idx_labels,
    open_idx,
    open_npz,
)
from dafl_core.data.cifar_reader import is_cifar_batch, open_cifar
from dafl_core.data.dataset import ImageDataset
from dafl_core.data.directory_readers import open_image_files
from dafl_core.data.downloads import download_split
from dafl_core.data.file_selection import (
    TABLE_SUFFIXES,
    FileContainer,
    create_empty_table_error,
    scan_directory,
    scan_zip,
    select_files,
)
from dafl_core.data.file_validation import list_archive_members, read_file_header
from dafl_core.data.image_decoding import IMAGE_SUFFIXES
from dafl_core.data.splits import format_split_name, list_split_warnings, parse_split, select_split
from dafl_core.data.text_tables import WORKBOOK_SUFFIXES, create_workbook_error
from dafl_core.errors import DaflError, Message, format_truncated_list

_IDX_IMAGES_PATTERN = re.compile("images.idx3")


@dataclass(frozen=True)
class _DatasetSource:
    """The files of one split, and the reader for them."""

    paths: list[Path]
    open_files: Callable[..., ImageDataset]  # takes the metadata and `read_labels`
    warnings: list[Message] = field(default_factory=list)


def open_dataset(
    source: str,
    metadata: ModelMetadata,
    download_directory: Path,
    *,
    split: str = "test",
    require_labels: bool = True,
) -> ImageDataset:
    """`split` is "train" or "test", for a source that has both. Labels are read if required."""
    spec = parse_dataset_spec(source)
    path = spec.path or download_split(download_directory, source, split)
    dataset_source = _locate_dataset(path.resolve(), split)
    dataset = dataset_source.open_files(metadata, read_labels=require_labels)
    dataset = replace(dataset, warnings=dataset.warnings + dataset_source.warnings)
    if spec.kind != DatasetKind.PATH:
        dataset = replace(dataset, name=path.stem)
    if require_labels and dataset.labels is None:
        raise DaflError(
            t"{dataset.name} has no labels. Add a `labels` array to the .npz file, or put the "
            t"IDX labels file in the same directory as the images."
        )
    return dataset


def list_dataset_files(path: Path, splits: Iterable[str] = ("test", "train")) -> list[Path]:
    """The files that `open_dataset` reads for any of `splits`. Raises if it can read none."""
    paths: set[Path] = set()
    errors = []
    for split in splits:
        try:
            paths.update(_locate_dataset(path, split).paths)
        except DaflError as error:
            errors.append(error)
    if errors and not paths:
        raise errors[0]
    return sorted(paths)


def _locate_dataset(path: Path, split: str) -> _DatasetSource:
    if path.is_dir():
        container = scan_directory(path)
        return _locate_array_files(container, split) or _locate_image_files(container, split)
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        raise create_workbook_error(path.name)
    is_table = path.suffix.lower() in TABLE_SUFFIXES
    if is_table and not path.stat().st_size:
        raise create_empty_table_error(path.name)
    header = read_file_header(path, limits.MAX_DATASET_BYTES)
    if is_table:
        return _locate_image_files(scan_directory(path.parent), split, path.name)
    if header.startswith(b"PK"):
        members = list_archive_members(path, limits.MAX_UNPACKED_BYTES)
        if members and all(member.endswith(".npy") for member in members):
            return _DatasetSource([path], partial(open_npz, path, members, split=split))
        return _locate_image_files(scan_zip(path, members), split)
    if is_cifar_batch(path.name) and not header.startswith((IDX_UINT8_MAGIC, GZIP_MAGIC)):
        return _DatasetSource([path], partial(open_cifar, path.name, [path]))
    return _locate_idx_files(path)


def _locate_idx_files(path: Path) -> _DatasetSource:
    paths = [path, *filter(None, [find_idx_labels(path)])]
    return _DatasetSource(paths, partial(open_idx, path))


def _locate_array_files(container: FileContainer, split: str) -> _DatasetSource | None:
    """IDX files or CIFAR batches, also in a subdirectory such as torchvision's `MNIST/raw`."""
    root, names = container.path, container.file_names
    paths = [root / name for name in names if _IDX_IMAGES_PATTERN.search(name.rpartition("/")[2])]
    is_idx = bool(paths)
    paths = paths or [root / name for name in names if is_cifar_batch(name.rpartition("/")[2])]
    if top_level_paths := [path for path in paths if path.parent == root]:
        paths = top_level_paths
    elif not paths or any(name.lower().endswith(IMAGE_SUFFIXES) for name in names):
        return None
    # Some archives unpack each IDX file into a directory of the same name.
    directories = {
        path.parent for path in paths if not _IDX_IMAGES_PATTERN.search(path.parent.name)
    }
    if len(directories) > 1:
        relative_paths = sorted(path.relative_to(root).as_posix() for path in directories)
        raise DaflError(
            t"{root.name} contains several datasets: {format_truncated_list(relative_paths)}. "
            t"Give the directory of one."
        )
    splits = {path: parse_split(path.name.replace("data_batch", "train")) for path in paths}
    selected_split = select_split(root.name, set(splits.values()), split)
    paths = [path for path in paths if splits[path] == selected_split]
    if is_idx:
        source = _locate_idx_files(paths[0])
    else:
        name = format_split_name(root.name, selected_split, set(splits.values()))
        source = _DatasetSource(paths, partial(open_cifar, name, paths))
    return replace(source, warnings=list_split_warnings(root.name, selected_split, split))


def _locate_image_files(
    container: FileContainer, split: str, table_name: str | None = None
) -> _DatasetSource:
    selection = select_files(container, split, table_name)
    names = selection.image_names + ([selection.label_table.name] if selection.label_table else [])
    root = container.path
    paths = [root / name for name in names] if root.is_dir() else [root]
    return _DatasetSource(paths, partial(open_image_files, container, selection))
