"""Selects the image files and the label table that make up one split of a directory or a zip."""

import os
import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice, takewhile
from pathlib import Path
from typing import IO

from dafl_core.config import limits
from dafl_core.data.image_decoding import IMAGE_SUFFIXES
from dafl_core.data.label_table import ImageIndex, LabelTable, parse_label_table
from dafl_core.data.splits import (
    format_split_name,
    list_split_warnings,
    parse_exact_split,
    parse_split,
    select_split,
)
from dafl_core.data.text_tables import (
    WORKBOOK_SUFFIXES,
    create_workbook_error,
    decode_text,
    iterate_rows,
)
from dafl_core.errors import DaflError, Message, format_truncated_list, summarize_exception

TABLE_SUFFIXES = (".csv", ".tsv")
# Files that commonly accompany images, and whose omission needs no warning.
_SIDECAR_SUFFIXES = (
    *TABLE_SUFFIXES, ".txt", ".md", ".json", ".jsonl", ".xml", ".yaml", ".yml", ".db", ".ini",
    ".py", ".ipynb", ".html", ".cache", ".xmp", ".aae", "license", "readme", ":zone.identifier",
)  # fmt: skip
_LABEL_TABLE_PATTERN = re.compile("label|annotation|metadata|ground.?truth|_classes", re.IGNORECASE)
_MAX_LABEL_TABLE_BYTES = 256 * 1024**2

type FileOpener = Callable[[str], IO[bytes]]


@dataclass(frozen=True)
class FileContainer:
    """A directory or a zip, and the relative paths of its files that are not hidden."""

    path: Path
    file_names: list[str]

    @contextmanager
    def open_files(self) -> Iterator[FileOpener]:
        if self.path.is_dir():
            yield lambda name: (self.path / name).open("rb")
            return
        try:
            with zipfile.ZipFile(self.path) as archive:
                yield archive.open
        except (zipfile.BadZipFile, zlib.error, RuntimeError) as error:
            raise DaflError(
                t"{self.path.name} cannot be unpacked: {summarize_exception(error)}."
            ) from error


@dataclass(frozen=True, kw_only=True)
class FileSelection:
    name: str  # of the dataset and its split
    image_names: list[str]
    label_table: LabelTable | None  # its rows are in the order of `image_names`
    # Without `label_table`: why the file that should hold the labels gives none.
    label_table_error: DaflError | None
    warnings: list[Message]


def scan_directory(path: Path) -> FileContainer:
    """Follows symbolic links, except one that leads back to a directory above it."""
    file_names: list[str] = []
    for directory_name, subdirectories, files in os.walk(path, followlinks=True):
        directory = Path(directory_name)
        ancestors = {ancestor.resolve() for ancestor in (directory, *directory.parents)}
        subdirectories[:] = [
            name
            for name in subdirectories
            if not _is_hidden(name) and (directory / name).resolve() not in ancestors
        ]
        prefix = "".join(f"{part}/" for part in directory.relative_to(path).parts)
        file_names += [prefix + file for file in files if not _is_hidden(file)]
        limits.check_limit(len(file_names), limits.MAX_IMAGE_COUNT, path.name, "files")
    return FileContainer(path, sorted(file_names))


def scan_zip(path: Path, members: Sequence[str]) -> FileContainer:
    limits.check_limit(len(members), limits.MAX_IMAGE_COUNT, path.name, "files")
    file_names = [
        name
        for name in members
        if not name.endswith(("/", "\\")) and not any(map(_is_hidden, split_path(name)))
    ]
    return FileContainer(path, sorted(file_names))


def split_path(name: str) -> list[str]:
    # Some Windows tools write backslashes into a zip.
    return [part for part in name.replace("\\", "/").split("/") if part not in ("", ".")]


def find_common_prefix(paths: Iterable[Sequence[str]]) -> list[str]:
    levels = takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))
    return [parts[0] for parts in levels]


def select_files(
    container: FileContainer, split: str, table_name: str | None = None
) -> FileSelection:
    """`table_name` is a label table in `container` that the user gave as the dataset."""
    dataset_name = table_name or container.path.name
    images = [name for name in container.file_names if name.lower().endswith(IMAGE_SUFFIXES)]
    if not images:
        raise DaflError(
            t"{container.path.name} contains no images. Use one subdirectory of images for each "
            t"class, and extract any archive inside it."
        )
    images_by_split = _group_by_split(images)
    table_names = [name for name in container.file_names if name.lower().endswith(TABLE_SUFFIXES)]
    if table_name and (table_split := parse_split(table_name)) in images_by_split:
        images_by_split = {table_split: images_by_split[table_split]}

    def find_table(image_split: str | None) -> LabelTable | None:
        image_names = images_by_split[image_split]
        candidates = (
            [table_name]
            if table_name
            else _list_tables(table_names, image_names, image_split, split)
        )
        index = ImageIndex(image_names if candidates else [])
        for name in candidates:
            table = parse_label_table(_read_text(container, name), name, index, split, image_split)
            if table and table.rows:
                return table
        return None

    selected_split = select_split(dataset_name, images_by_split, split)
    table = find_table(selected_split)
    # The test split of a competition has no labels.
    is_unlabeled = table is None and _is_flat(images_by_split[selected_split])
    if is_unlabeled and selected_split == "test" and "val" in images_by_split:
        selected_split, table = "val", find_table("val")
    image_names = images_by_split[selected_split]
    table_error = None
    if table_name and table is None:
        raise _diagnose_table(container, table_name)
    if table is None and _is_flat(image_names):
        workbooks = [n for n in container.file_names if n.lower().endswith(WORKBOOK_SUFFIXES)]
        unused_names = _list_tables(table_names + workbooks, image_names, selected_split, split)
        table_error = _diagnose_table(container, unused_names[0]) if unused_names else None
    if table:
        table_split = table.split or parse_split(split_path(table.name)[-1])
        selected_split = selected_split or select_split(table.name, [table_split], split)
        warnings = _list_table_warnings(table, image_names, selected_split)
    else:
        warnings = _list_skipped_file_warnings(container, image_names)
    return FileSelection(
        name=format_split_name(dataset_name, selected_split, images_by_split),
        image_names=list(table.rows) if table else image_names,
        label_table=table,
        label_table_error=table_error,
        warnings=warnings + list_split_warnings(dataset_name, selected_split, split),
    )


def create_empty_table_error(name: str) -> DaflError:
    return DaflError(
        t"{name} is empty: it has no rows of labels. Add a row for each image, with its file name "
        t"and its label."
    )


def _group_by_split(image_names: list[str]) -> dict[str | None, list[str]]:
    """Splits are the sibling directories at the first level where the paths diverge."""
    directories = {tuple(split_path(name)[:-1]) for name in image_names}
    common_parts = find_common_prefix(directories)
    depth = len(common_parts)
    splits = {parts[depth]: parse_split(parts[depth]) for parts in directories if parts[depth:]}
    # `train` alone among other directories is a class, such as the vehicle.
    if len(set(splits.values()) - {None}) < 2:
        outer_parts = common_parts if splits else common_parts[:-1]
        return {
            next(filter(None, map(parse_exact_split, reversed(outer_parts))), None): image_names
        }
    groups: dict[str | None, list[str]] = defaultdict(list)
    for name in image_names:
        if image_split := splits.get(split_path(name)[depth]):
            groups[image_split].append(name)
    return dict(groups)


def _is_flat(image_names: list[str]) -> bool:
    return len({tuple(split_path(name)[:-1]) for name in image_names}) == 1


def _list_tables(
    table_names: list[str], image_names: list[str], image_split: str | None, split: str
) -> list[str]:
    """Candidates in order of preference. Beside class directories, only a named label table."""
    if not table_names:
        return []
    is_flat = _is_flat(image_names)
    held_out_first = [None, "test", "val", "train"]
    order = [None, "train", "val", "test"] if split == "train" else held_out_first
    order = [image_split, None] if image_split else order
    ranks = {
        name: (order.index(table_split), not is_named)
        for name in table_names
        if (table_split := parse_split(name)) in order
        and "submission" not in name.lower()
        and ((is_named := bool(_LABEL_TABLE_PATTERN.search(name))) or is_flat)
    }
    return sorted(ranks, key=ranks.__getitem__)


def _read_text(container: FileContainer, name: str) -> str:
    with container.open_files() as open_file, open_file(name) as file:
        content = file.read(_MAX_LABEL_TABLE_BYTES + 1)
    limits.check_limit(len(content), _MAX_LABEL_TABLE_BYTES, name, "bytes")
    return decode_text(content, name)


def _diagnose_table(container: FileContainer, name: str) -> DaflError:
    """The error for a table that labels no image."""
    if name.lower().endswith(WORKBOOK_SUFFIXES):
        return create_workbook_error(name)
    rows = [cells for _, cells in islice(iterate_rows(_read_text(container, name), name), 2)]
    if len(rows) < 2 and not any(cell.lower().endswith(IMAGE_SUFFIXES) for cell in chain(*rows)):
        return create_empty_table_error(name)
    return DaflError(
        t"No column of {name} names an image under {container.path.name}. "
        t"Give each row an image's file name and its label."
    )


def _list_table_warnings(
    table: LabelTable, image_names: list[str], selected_split: str | None
) -> list[Message]:
    warnings = []
    if table.missing_files:
        warnings.append(
            Message(
                t"{len(table.missing_files):,} rows of {table.name} match no single image and are "
                t"skipped: {format_truncated_list(table.missing_files)}."
            )
        )
    unlisted_names = [name for name in image_names if name not in table.rows]
    # The table of one split is expected to omit the images of the others.
    is_partial = table.skipped_row_count or (selected_split and not table.split)
    if unlisted_names and not is_partial:
        warnings.append(
            Message(
                t"{len(unlisted_names):,} images are not in {table.name} and are skipped: "
                t"{format_truncated_list(unlisted_names)}."
            )
        )
    return warnings


def _list_skipped_file_warnings(container: FileContainer, image_names: list[str]) -> list[Message]:
    """Counts the files of unknown formats in the class directories."""
    root = find_common_prefix({tuple(split_path(name)[:-1]) for name in image_names})
    min_depth = len(root) + (not _is_flat(image_names))
    skipped_names = [
        name
        for name in container.file_names
        if not name.lower().endswith(IMAGE_SUFFIXES + _SIDECAR_SUFFIXES)
        and len(parts := split_path(name)) > min_depth
        and parts[: len(root)] == root
    ]
    if not skipped_names:
        return []
    return [
        Message(
            t"{len(skipped_names):,} files in {container.path.name} are not in a supported image "
            t"format and are skipped: {format_truncated_list(skipped_names)}. Extract them, or "
            t"save them as PNG or JPEG."
        )
    ]


def _is_hidden(name: str) -> bool:
    return name == "__MACOSX" or name.startswith(".")
