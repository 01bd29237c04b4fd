"""Parses tables of predicted probabilities, in the CSV dialects that spreadsheets produce."""

import math
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass

import numpy as np

from dafl_core.config import limits
from dafl_core.data.text_tables import NumberedRow, decode_text, iterate_rows
from dafl_core.errors import DaflError, format_truncated_list

_LABEL_HEADINGS = ("label", "labels", "target", "true", "y_true", "class", "정답")
_ID_HEADINGS = ("", "unnamed: 0", "filename", "path", "id", "index", "name", "file", "image")
_MISSING_VALUES = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-")
_SUM_TOLERANCE = 0.002


@dataclass(frozen=True, kw_only=True)
class ProbabilityTable:
    """`predictions` and `targets` are [example, class]. An empty cell is NaN."""

    classes: tuple[str, ...]
    predictions: np.ndarray
    targets: np.ndarray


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


def read_probability_table(content: bytes) -> ProbabilityTable:
    """One row for each example: a column for each class, then `label` or `target…` columns."""
    limits.check_limit(len(content), limits.MAX_TABLE_BYTES, "The table", "bytes")
    header, rows = _split_header(_parse_rows(decode_text(content, "The table")))
    limits.check_limit(len(rows), limits.MAX_TABLE_ROWS, "The table", "rows")
    limits.check_limit(len(header), 2 * limits.MAX_TABLE_CLASSES, "The table", "columns")
    headings = dict(enumerate(heading.casefold() for heading in header))
    label_column = next(
        (column for column in headings if headings[column] in _LABEL_HEADINGS), None
    )
    value_columns = [
        column
        for column, heading in headings.items()
        if column != label_column and heading not in _ID_HEADINGS
    ]
    target_columns = [column for column in value_columns if headings[column].startswith("target")]
    prediction_columns = [column for column in value_columns if column not in target_columns]
    if target_columns or label_column is not None:
        # A column of nothing but text is a note. Without targets, it may be a misnamed label.
        prediction_columns = [
            column
            for column in prediction_columns
            if len(rows) == 1 or not all(_is_text(cells[column]) for _, cells in rows)
        ]
    if len(prediction_columns) < 2 or len(target_columns) not in (0, len(prediction_columns)):
        raise DaflError(
            t"The table has {len(prediction_columns)} prediction and {len(target_columns)} target "
            t"columns. Give two classes or more, with a `label` column or a `target…` column for "
            t"each."
        )
    classes = tuple(header[column] for column in prediction_columns)
    if len(set(classes)) < len(classes):
        raise DaflError("Two columns of the table have the same heading. Rename one.")

    predictions = _parse_columns(rows, prediction_columns)
    if target_columns:
        targets = _parse_columns(rows, _order_targets(header, target_columns, classes))
    elif label_column is not None:
        indices = _index_class_names(classes)
        labels = [
            _parse_label(line, cells[label_column], indices, len(classes)) for line, cells in rows
        ]
        targets = (np.array(labels)[:, None] == np.arange(len(classes))).astype(float)
    else:
        targets = np.full_like(predictions, np.nan)
    return ProbabilityTable(classes=classes, predictions=predictions, targets=targets)


def _order_targets(header: list[str], columns: list[int], classes: tuple[str, ...]) -> list[int]:
    """Matches `target_cat` to `cat` or `p_cat`. Numbered targets are in the order of `classes`."""
    suffixes = [header[column][len("target") :].strip(" _-.:()[]") for column in columns]
    # A prefix that ends in a separator, such as `prob_`, is not part of the class name.
    unprefixed = tuple(re.sub(r"^[^\W_]+[\W_]+", "", name).strip("()[]") for name in classes)
    for names in (classes, unprefixed):
        indices = _index_class_names(names)
        matches = [indices.get(suffix, indices.get(suffix.casefold(), -1)) for suffix in suffixes]
        if sorted(matches) == list(range(len(classes))):
            return [column for _, column in sorted(zip(matches, columns, strict=True))]
    if not any(suffixes):
        return columns
    if all(not suffix or suffix.isdecimal() for suffix in suffixes):
        ranks = [(len(suffix), suffix) for suffix in suffixes]
        return [column for _, column in sorted(zip(ranks, columns, strict=True))]
    raise DaflError(
        t"The target columns {format_truncated_list(header[column] for column in columns)} do not "
        t"match the classes {format_truncated_list(classes)}. Name each one target_ and its class."
    )


def _index_class_names(classes: tuple[str, ...]) -> dict[str, int]:
    """Each name, and its case-folded form where that is unique."""
    counts = Counter(name.casefold() for name in classes)
    indices = {name: index for index, name in enumerate(classes)}
    return {
        name.casefold(): indices[name] for name in classes if counts[name.casefold()] == 1
    } | indices


def _parse_rows(text: str) -> list[NumberedRow]:
    """Rows of equal length, without titles, notes, empty rows and empty columns."""
    rows = list(iterate_rows(text, "the table"))
    # A title or a note fills at most one cell.
    rows = [
        (line, cells)
        for line, cells in rows
        if sum(map(bool, cells)) > 1 or any(map(_is_number, cells))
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
    has_text = any(map(_is_text, first_row))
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


def _parse_number(cell: str) -> float:
    text = unicodedata.normalize("NFKC", cell).replace(",", ".").replace("−", "-")
    return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)


def _is_number(cell: str) -> bool:
    try:
        _parse_number(cell)
    except ValueError:
        return False
    return True


def _is_text(cell: str) -> bool:
    return cell.casefold() not in _MISSING_VALUES and not _is_number(cell)


def _parse_cell(line: int, cell: str) -> float:
    if cell.casefold() in _MISSING_VALUES:
        return math.nan
    if not _is_number(cell):
        raise DaflError(
            t"Line {line} of the table: expected a number; got {cell[:40]!r}. Correct it, or "
            t"delete its column if that is not a class."
        )
    return _parse_number(cell)


def _parse_label(line: int, cell: str, indices: dict[str, int], class_count: int) -> int:
    if (index := indices.get(cell, indices.get(cell.casefold()))) is not None:
        return index
    if _is_number(cell) and (number := _parse_number(cell)).is_integer():
        # A numeric heading takes precedence over an index, also for a label such as `1.0`.
        index = indices.get(str(int(number)), int(number))
        if 0 <= index < class_count:
            return index
    raise DaflError(
        t"Line {line} of the table has the label {cell[:40]!r}. Use a column's heading, or a "
        t"number from 0 to {class_count - 1}."
    )
