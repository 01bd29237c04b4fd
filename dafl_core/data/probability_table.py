"""Parses tables of predicted probabilities, in the CSV dialects that spreadsheets produce."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dafl_core.config import limits
from dafl_core.data.label_interpretation import (
    HeadingKind,
    LabelInterpretation,
    LabelOptions,
    classify_heading,
    find_class_index,
    find_label_options,
    index_class_names,
)
from dafl_core.data.table_cells import is_fraction, is_missing, is_number, is_text, parse_number
from dafl_core.data.text_tables import NumberedRow, decode_text, iterate_rows
from dafl_core.errors import DaflError, format_truncated_list

_ID_HEADINGS = ("", "unnamed: 0", "filename", "path", "id", "index", "name", "file", "image")
_SUM_TOLERANCE = 0.002


@dataclass(frozen=True, kw_only=True)
class ProbabilityTable:
    """`predictions` and `targets` are [example, class]. An empty cell is NaN."""

    classes: tuple[str, ...]
    predictions: np.ndarray
    targets: np.ndarray
    target_headings: tuple[str, ...] = ()  # of the `target…` columns, in the order of `classes`
    ignored_headings: tuple[str, ...] = ()


@dataclass(frozen=True)
class ValidationIssue:
    """A cell that is not a probability, or a row (`column` is None) that does not sum to 1."""

    kind: str  # missing, negative, above_one or sum
    row: int
    column: int | None = None


def find_validation_issues(probabilities: np.ndarray) -> list[ValidationIssue]:
    masks = {
        "missing": np.isnan(probabilities),
        "negative": probabilities < 0,
        "above_one": probabilities > 1,
    }
    issues = [
        ValidationIssue(kind, *map(int, cell))
        for kind, mask in masks.items()
        for cell in np.argwhere(mask)
    ]
    is_in_range = np.asarray(((probabilities >= 0) & (probabilities <= 1)).all(axis=1))
    sums = np.where(is_in_range[:, None], probabilities, 0).sum(axis=1)
    has_invalid_sum = is_in_range & (np.abs(sums - 1) > _SUM_TOLERANCE)
    issues += [ValidationIssue("sum", int(row)) for row in np.flatnonzero(has_invalid_sum)]
    return sorted(issues, key=lambda issue: issue.row)


def read_probability_table(
    content: bytes,
    select_labels: Callable[[LabelOptions], LabelInterpretation] = LabelOptions.get_default,
) -> ProbabilityTable:
    """One row for each example: a column for each class, then `label` or `target…` columns.

    `select_labels` is called if the targets come from a label column.
    """
    limits.check_limit(len(content), limits.MAX_TABLE_BYTES, "The table", "bytes")
    header, rows = _split_header(_parse_rows(decode_text(content, "The table")))
    limits.check_limit(len(rows), limits.MAX_TABLE_ROWS, "The table", "rows")
    limits.check_limit(len(header), 2 * limits.MAX_TABLE_CLASSES, "The table", "columns")
    prediction_columns, target_columns, other_columns = _classify_columns(header, rows)
    if len(prediction_columns) < 2 or len(target_columns) not in (0, len(prediction_columns)):
        raise DaflError(
            t"The table has {len(prediction_columns)} prediction and {len(target_columns)} target "
            t"columns. Give two classes or more, with a `label` column or a `target…` column for "
            t"each."
        )
    classes = tuple(header[column] for column in prediction_columns)
    other_cells = {
        header[column]: [(line, cells[column]) for line, cells in rows] for column in other_columns
    }
    if len({*classes, *other_cells}) < len(classes) + len(other_columns):
        raise DaflError("Two columns of the table have the same heading. Rename one.")

    predictions = _parse_columns(rows, prediction_columns)
    targets = np.full_like(predictions, np.nan)
    if target_columns:
        target_columns = _order_targets(header, target_columns, classes)
        targets = _parse_columns(rows, target_columns)
    elif options := find_label_options(
        other_cells, classes, tuple(predictions.argmax(axis=1).tolist())
    ):
        labels = select_labels(options)
        targets = np.eye(len(classes))[list(labels.class_indices)]
        del other_cells[labels.heading]
    return ProbabilityTable(
        classes=classes,
        predictions=predictions,
        targets=targets,
        target_headings=tuple(header[column] for column in target_columns),
        ignored_headings=tuple(other_cells),
    )


def _classify_columns(
    header: list[str], rows: list[NumberedRow]
) -> tuple[list[int], list[int], list[int]]:
    """The columns of predictions, those of soft targets, and the others except identifiers."""
    columns = {
        column: [cells[column] for _, cells in rows]
        for column, heading in enumerate(header)
        if heading.casefold() not in _ID_HEADINGS
    }
    # A heading such as `true` is a class if it is above probabilities.
    fractional = {column for column, cells in columns.items() if any(map(is_fraction, cells))}
    others = {
        column
        for column in columns.keys() - fractional
        if classify_heading(header[column]) != HeadingKind.OTHER
    }
    targets = [
        column
        for column in columns
        if column not in others and header[column].casefold().startswith("target")
    ]
    values = [column for column in columns if column not in others and column not in targets]
    text = {column for column in values if _is_text_column(columns[column])}
    # Where the fractions already sum to 1, a column of integers holds labels or row numbers.
    sums = _sum_columns([columns[column] for column in values if column in fractional])
    if len(sums) and (np.abs(sums - 1) <= _SUM_TOLERANCE).all():
        others |= text | {
            column
            for column in values
            if column not in fractional and any(map(parse_number, columns[column]))
        }
    elif len(rows) > 1:  # in a single row, text may be a mistyped probability
        others |= text
    return [column for column in values if column not in others], targets, sorted(others)


def _is_text_column(cells: list[str]) -> bool:
    return any(map(is_text, cells)) and not any(map(is_number, cells))


def _sum_columns(columns: list[list[str]]) -> np.ndarray:
    """The sum of each row, in which text counts as 0."""
    rows = zip(*columns, strict=True)
    return np.array([sum(parse_number(cell) or 0 for cell in row) for row in rows])


def _order_targets(header: list[str], columns: list[int], classes: tuple[str, ...]) -> list[int]:
    """Matches `target_cat` to `cat` or `p_cat`. Numbered targets are in the order of `classes`."""
    suffixes = [header[column][len("target") :].strip(" _-.:()[]") for column in columns]
    indices = index_class_names(classes)
    matches = [find_class_index(suffix, indices) for suffix in suffixes]
    if set(matches) == set(range(len(classes))):
        return [columns[matches.index(index)] for index in range(len(classes))]
    if not any(suffixes):
        return columns
    if all(not suffix or suffix.isdecimal() for suffix in suffixes):
        ranks = [(len(suffix), suffix) for suffix in suffixes]
        return [column for _, column in sorted(zip(ranks, columns, strict=True))]
    raise DaflError(
        t"The target columns {format_truncated_list(header[column] for column in columns)} do not "
        t"match the classes {format_truncated_list(classes)}. Name each one target_ and its class."
    )


def _parse_rows(text: str) -> list[NumberedRow]:
    """Rows of equal length, without titles, notes, empty rows and empty columns."""
    rows = list(iterate_rows(text, "the table"))
    # A title or a note fills at most one cell.
    rows = [
        (line, cells)
        for line, cells in rows
        if sum(map(bool, cells)) > 1 or any(map(is_number, cells))
    ]
    if not rows:
        raise DaflError("The table has no numbers. Give one row of probabilities for each example.")
    column_count = max(len(cells) for _, cells in rows)
    limits.check_limit(column_count * len(rows), limits.MAX_TABLE_BYTES, "The table", "cells")
    rows = [(line, cells + [""] * (column_count - len(cells))) for line, cells in rows]
    columns = [column for column in range(column_count) if any(cells[column] for _, cells in rows)]
    return [(line, [cells[column] for column in columns]) for line, cells in rows]


def _split_header(rows: list[NumberedRow]) -> tuple[list[str], list[NumberedRow]]:
    """The header and the data rows. The default header is the column indices."""
    first_row = rows[0][1]
    index_header = [str(column) for column in range(len(first_row))]
    has_text = any(map(is_text, first_row))
    # `0,1` is also a valid row, but above rows of fractions it is the header that pandas writes.
    is_distinct = len(first_row) > 2 or any(
        not cell.isdecimal() for _, cells in rows for cell in cells
    )
    is_index_header = is_distinct and first_row in (index_header, ["", *index_header[:-1]])
    if not (has_text or is_index_header):
        return index_header, rows
    if all(cells == first_row for _, cells in rows):
        raise DaflError("The table has a header and no rows. Add a row for each example.")
    for column, heading in enumerate(first_row):
        if column and not heading:
            line = next(line for line, cells in rows if cells[column])
            raise DaflError(
                t"Line {line} has a value under no heading. Add the heading or, for decimal "
                t"commas, separate the columns with semicolons."
            )
    # Concatenated files repeat the header.
    return first_row, [row for row in rows[1:] if not has_text or row[1] != first_row]


def _parse_columns(rows: list[NumberedRow], columns: list[int]) -> np.ndarray:
    return np.array(
        [[_parse_cell(line, cells[column]) for column in columns] for line, cells in rows]
    )


def _parse_cell(line: int, cell: str) -> float:
    if is_missing(cell):
        return math.nan
    if (number := parse_number(cell)) is None:
        raise DaflError(
            t"Line {line} of the table: expected a number; got {cell[:40]!r}. Correct it, or "
            t"delete its column if that is not a class."
        )
    return number
