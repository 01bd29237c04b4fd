"""Reads a CSV file that gives the label of each image file."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import PurePosixPath

import numpy as np

from dafl_core.config import limits
from dafl_core.config.metadata import ModelMetadata
from dafl_core.data.label_interpretation import HeadingKind, classify_heading
from dafl_core.data.labels import convert_labels_to_indices, map_names_to_indices, normalize_name
from dafl_core.data.splits import parse_split, select_split
from dafl_core.data.text_tables import iterate_rows
from dafl_core.errors import DaflError, format_truncated_list

_SAMPLE_ROWS = 50
_MAX_CELL_COUNT = 100_000_000
_EXTRA_LABEL_HEADINGS = ("y", "tag", "tags")
_FILE_HEADING_PATTERN = re.compile(r"file|image|img|path|^id$|파일")
_SPLIT_HEADINGS = ("split", "set", "subset", "usage", "partition")


class ImageIndex:
    """Finds an image by any suffix of its path, with or without the extension."""

    def __init__(self, image_names: Sequence[str]) -> None:
        self._names_by_key: dict[str, str | None] = {}  # None for an ambiguous key
        for name in image_names:
            parts = _split_reference(name)
            for start in range(len(parts)):
                key = "/".join(parts[start:])
                for alias in (key, key.rpartition(".")[0]):
                    if self._names_by_key.setdefault(alias, name) != name:
                        self._names_by_key[alias] = None

    def find_image(self, reference: str) -> str | None:
        """The leading directories of `reference` may be those of another machine."""
        parts = _split_reference(reference)
        keys = ("/".join(parts[start:]) for start in range(len(parts)))
        return next((self._names_by_key[key] for key in keys if key in self._names_by_key), None)


@dataclass(frozen=True, kw_only=True)
class LabelTable:
    name: str
    header: list[str] | None
    file_column: int
    rows: dict[str, tuple[int, list[str]]]  # line number and cells, by image name
    split: str | None  # selected from a split column
    skipped_row_count: int  # rows of other splits
    missing_files: list[str]


def parse_label_table(
    text: str, name: str, index: ImageIndex, split: str, image_split: str | None
) -> LabelTable | None:
    """None if no column names the images in `index`, which are those of `image_split`."""
    # A title or a note fills one cell, as does the row of an image that has no label.
    all_rows = [
        (line, cells)
        for line, cells in iterate_rows(text, name)
        if sum(map(bool, cells)) > 1 or index.find_image("".join(cells))
    ]
    limits.check_limit(len(all_rows), limits.MAX_IMAGE_COUNT, name, "rows")
    # The first rows may all belong to another split.
    sample = all_rows[:_SAMPLE_ROWS] + all_rows[:: max(1, len(all_rows) // _SAMPLE_ROWS)]
    file_column = _find_file_column([cells for _, cells in sample], index)
    if file_column is None:
        return None
    width = max(len(cells) for _, cells in sample)
    limits.check_limit(width * len(all_rows), _MAX_CELL_COUNT, name, "cells")
    for _, cells in all_rows:
        cells.extend([""] * (width - len(cells)))
    first_cell = all_rows[0][1][file_column]
    is_header = not index.find_image(first_cell) and not PurePosixPath(first_cell).suffix
    header = all_rows[0][1] if is_header else None
    all_rows = [row for row in all_rows if row[1] != header]

    headings = [heading.casefold() for heading in header or []]
    split_column = next((headings.index(key) for key in _SPLIT_HEADINGS if key in headings), None)
    selected_split = image_split
    if split_column is not None and image_split is None:
        available = {parse_split(cells[split_column]) for _, cells in all_rows}
        selected_split = select_split(name, available, split)
    rows_by_image: dict[str, tuple[int, list[str]]] = {}
    missing_files, skipped_row_count = [], 0
    for line, cells in all_rows:
        reference = cells[file_column]
        if split_column is None:
            row_split = parse_split("/".join(_split_reference(reference)[-2:-1]))
            is_selected = image_split is None or row_split in (None, image_split)
        else:
            is_selected = parse_split(cells[split_column]) == selected_split
        if not is_selected:
            skipped_row_count += 1
        elif (image_name := index.find_image(reference)) is None:
            missing_files.append(reference)
        elif rows_by_image.setdefault(image_name, (line, cells))[1] != cells:
            raise DaflError(
                t"Line {line} of {name} lists {reference} again with other values. "
                t"Use one row for each image."
            )
    return LabelTable(
        name=name,
        header=header,
        file_column=file_column,
        rows=rows_by_image,
        split=selected_split,
        skipped_row_count=skipped_row_count,
        missing_files=missing_files,
    )


def read_table_labels(table: LabelTable, metadata: ModelMetadata) -> np.ndarray:
    """In the order of `table.rows`, from one label column or a 0/1 column for each class."""
    rows = list(table.rows.values())
    if indicator_columns := _find_indicator_columns(table, metadata):
        indicators = [
            [_parse_indicator(table.name, line, cells[column]) for column in indicator_columns]
            for line, cells in rows
        ]
        return convert_labels_to_indices(np.array(indicators), metadata, table.name)

    # `class_id` and `class_name` may both be present, and must then agree.
    columns = _find_label_columns(table)
    labels_by_column = {}
    for column in columns:
        try:
            labels_by_column[column] = _read_label_column(table, column, metadata)
        except DaflError:
            # Only beside `label` can a column hold other things, such as superclasses.
            headings = [table.header[index].casefold() for index in columns] if table.header else []
            if "label" not in headings or headings[columns.index(column)] == "label":
                raise
    labels, *others = labels_by_column.values()
    if not all(np.array_equal(labels, other) for other in others):
        raise _create_ambiguity_error(table, list(labels_by_column))
    return labels


def _read_label_column(table: LabelTable, column: int, metadata: ModelMetadata) -> np.ndarray:
    rows = list(table.rows.values())
    if metadata.multi_label:
        label_lists = [_split_labels(cells[column], metadata.class_names) for _, cells in rows]
        indices = map_names_to_indices(chain(*label_lists), metadata.class_names, table.name)
        targets = np.zeros((len(rows), metadata.class_count), bool)
        for target, names in zip(targets, label_lists, strict=True):
            target[[indices[name] for name in names]] = True
        return targets
    if line := next((line for line, cells in rows if not cells[column]), None):
        raise DaflError(t"Line {line} of {table.name} has no label. Add it, or delete the row.")
    # pandas writes an integer column as floats if it ever held a missing value.
    names = [re.sub(r"^(\d+)[.,]0+$", r"\1", cells[column]) for _, cells in rows]
    indices = map_names_to_indices(names, metadata.class_names, table.name)
    return np.array([indices[name] for name in names])


def _find_file_column(rows: list[list[str]], index: ImageIndex) -> int | None:
    matches = {
        (column, image_name)
        for cells in rows
        for column, cell in enumerate(cells)
        if cell and (image_name := index.find_image(cell))
    }
    match_counts = Counter(column for column, _ in matches)

    def rank_column(column: int) -> tuple[bool, bool, int, int]:
        # Where the files are named by number, a row number or a label matches them too.
        has_extension = any(re.search(r"\.[A-Za-z]", "".join(row[column:][:1])) for row in rows)
        heading = "".join(rows[0][column:][:1]).casefold()
        is_named = bool(_FILE_HEADING_PATTERN.search(heading))
        return has_extension, is_named, match_counts[column], -column

    return max(match_counts, key=rank_column, default=None)


def _find_indicator_columns(table: LabelTable, metadata: ModelMetadata) -> list[int] | None:
    """A column for each class, in the teacher's order."""
    header = {normalize_name(heading): column for column, heading in enumerate(table.header or [])}
    keys = [normalize_name(name) for name in metadata.class_names]
    if all(key in header for key in keys):
        return [header[key] for key in keys]
    return None


def _find_label_columns(table: LabelTable) -> list[int]:
    """Those whose headings best fit true labels, or else the only column that is left."""
    rows = [cells for _, cells in table.rows.values()]
    kinds = {}
    for column in range(min(map(len, rows))):
        heading = (
            table.header[column].casefold() if table.header and column < len(table.header) else ""
        )
        is_excluded = table.header and heading in ("", *_SPLIT_HEADINGS)
        kind = HeadingKind.LABEL if heading in _EXTRA_LABEL_HEADINGS else classify_heading(heading)
        if column != table.file_column and not is_excluded and kind != HeadingKind.PREDICTED:
            kinds[column] = kind
    best_kind = min(kinds.values(), default=None)
    columns = [
        column
        for column, kind in kinds.items()
        if kind == best_kind and any(cells[column] for cells in rows)
    ]
    if not columns:
        raise DaflError(t"{table.name} has no labels. Put them in a column named `label`.")
    if best_kind == HeadingKind.OTHER and len(columns) > 1:
        raise _create_ambiguity_error(table, columns)
    return columns


def _create_ambiguity_error(table: LabelTable, columns: list[int]) -> DaflError:
    headings = (table.header[column] if table.header else column + 1 for column in columns)
    return DaflError(
        t"{table.name}: expected one label column; got {len(columns)} "
        t"({format_truncated_list(headings)}). Name the right one `true_label`, or give each "
        t"class a column whose heading is in --classes."
    )


def _parse_indicator(table_name: str, line: int, cell: str) -> bool:
    if re.fullmatch(r"[01]([.,]0+)?|true|false|", cell, re.IGNORECASE):
        return cell.lower().startswith(("1", "t"))
    raise DaflError(t"Line {line} of {table_name}: expected 0 or 1; got {cell[:40]!r}.")


def _split_labels(cell: str, class_names: Sequence[str]) -> list[str]:
    """`cat dog`, `cat|dog` or `['cat', 'dog']`."""
    if cell in class_names:
        return [cell]
    parts = re.split("[,;|]" if re.search(r"[,;|\[]", cell) else " ", cell.strip("[]"))
    return [name for part in parts if (name := part.strip(" '\""))]


def _split_reference(reference: str) -> list[str]:
    return re.findall(r"[^\\/]+", normalize_name(reference))
