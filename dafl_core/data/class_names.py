"""Reads the value of --classes: a list of names, or a text, CSV or JSON file."""

import ast
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path

from dafl_core.config import limits
from dafl_core.config.specs import is_existing_path
from dafl_core.data.file_validation import read_file_header
from dafl_core.data.text_tables import decode_text, detect_delimiter, iterate_rows
from dafl_core.errors import DaflError, format_truncated_list, summarize_exception

_HEADING_PATTERN = re.compile(
    r"(class|label|category|display|sign)?[ _]?(e?s|names?)?|categories|클래스", re.I
)
# The start of JSON or of a Python literal, unlike that of `[background]` or `{0: cat}`.
_LITERAL_PATTERN = re.compile(r"""[\[{]\s*(\d+\s*:\s*)?(u?["']|[\[{]|[\]}]?$)""")
_STRING_PATTERN = re.compile(r""" "(?:[^"\\]|\\.)*" | '(?:[^'\\]|\\.)*' """, re.VERBOSE)
_NAMES_KEYS = ("id2label", "label2id", "class_to_idx", "classes", "class_names", "names", "labels")
_INDEX = r"""["']?(?P<index>\d{1,9})(?:\.0)?["']?"""
_INDEXED_LINE_PATTERNS = (
    re.compile(_INDEX + r"(?:\s*[,;:|\t]|[.)]?\s)\s*(?P<name>.+)"),
    re.compile(r"(?P<name>.+[,;:|\t]) ?" + _INDEX),
)


def resolve_class_names(source: str, class_count: int) -> tuple[str, ...]:
    """The value of --classes. `alphabetical` is ImageFolder's order of numbers: 0, 1, 10, 11, 2."""
    if source == "alphabetical":
        return tuple(sorted(map(str, range(class_count))))
    class_names = read_class_names(source)
    if len(class_names) == class_count + 1 and _HEADING_PATTERN.fullmatch(class_names[0]):
        return class_names[1:]
    if len(class_names) != class_count:
        raise DaflError(
            t"--classes: got {len(class_names)} names ({format_truncated_list(class_names)}) for a "
            t"teacher with {class_count} classes. Give one name for each class, in the teacher's "
            t"order."
        )
    return class_names


def read_class_names(source: str) -> tuple[str, ...]:
    """`source` is a comma-separated list, or a file of names with or without their indices."""
    is_list = "," in source and not is_existing_path(source)
    names = _parse_list(source) if is_list else _read_file(Path(source))
    if not any(names):
        raise DaflError(
            t"--classes: {Path(source).name} is empty: it has no class names. Write one name on "
            t"each line, in the teacher's order, or leave this setting out."
        )
    return names


def _read_file(path: Path) -> tuple[str, ...]:
    if path.is_file() and not path.stat().st_size:
        return ()
    read_file_header(path, limits.MAX_TABLE_BYTES)
    text = decode_text(path.read_bytes(), path.name)
    if text.strip() and (path.suffix.lower() == ".json" or _LITERAL_PATTERN.match(text.strip())):
        return _extract_names(_parse_literal(text, path.name), path.name)
    lines = [
        line for raw_line in text.splitlines() if (line := raw_line.strip().strip(",;").strip())
    ]
    if len(lines) == 1:
        names = _parse_list(lines[0])
        is_header = all(
            _HEADING_PATTERN.fullmatch(name) or name.lower() in ("id", "index") for name in names
        )
        return () if is_header else names
    indexed_names = _parse_table(text, path.name) or _parse_indexed_lines(lines, path.name)
    return indexed_names or tuple(map(_unquote, lines))


def _parse_list(text: str) -> tuple[str, ...]:
    text = re.sub(r"^\[(.*)\]$", r"\1", text.strip())
    rows = iterate_rows(text, "--classes", ",")
    return tuple(_unquote(cell) for _, cells in rows for cell in cells if cell)


def _parse_literal(text: str, file_name: str) -> object:
    """JSON, or a list or dictionary as Python prints it."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        # Python joins two strings that have no comma between them.
        if not re.search(r'"\s*"', _STRING_PATTERN.sub('"', text)):
            with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
                return ast.literal_eval(text.strip())
        raise DaflError(
            t"--classes: {file_name} is not valid JSON: {summarize_exception(error)}. Correct it "
            t"there, or save a .txt file with one name on each line."
        ) from error


def _extract_names(content: object, file_name: str) -> tuple[str, ...]:
    """A list, a map from index to name or to [id, name], or a map from name to index."""
    if isinstance(content, dict):
        content = next(
            (content[key] for key in _NAMES_KEYS if isinstance(content.get(key), list | dict)),
            content,
        )
    if content in ([], {}):
        return ()
    items = [(str(k), v) for k, v in content.items()] if isinstance(content, dict) else []
    if isinstance(content, list) and all(isinstance(name, str | int) for name in content):
        return tuple(map(str, content))
    if items and all(isinstance(index, int) for _, index in items):
        return _sort_by_index([(index, name) for name, index in items], file_name)
    pairs = []
    for key, value in items:
        match value:
            case [str(identifier), str(name)] if key.isdecimal() and re.fullmatch(_INDEX, key):
                pairs.append((int(key), f"{name} ({identifier})"))
            case str(name) if key.isdecimal() and re.fullmatch(_INDEX, key):
                pairs.append((int(key), name))
    if not pairs or len(pairs) < len(items):
        raise DaflError(
            t"--classes: {file_name} is neither a JSON list of names nor a map between indices "
            t"and names. Save a .txt file with one name on each line."
        )
    return _sort_by_index(pairs, file_name)


def _parse_table(text: str, file_name: str) -> tuple[str, ...] | None:
    """A CSV file whose header has a column of names, and perhaps one of indices."""
    if (delimiter := detect_delimiter(text)) == " ":
        return None
    rows = [cells for _, cells in iterate_rows(text, file_name, delimiter) if len(cells) > 1]
    header, *rows = [cells for cells in rows if sum(map(bool, cells)) > 1] or [[]]
    columns = list(zip_longest(*(cells for cells in rows if cells != header), fillvalue=""))
    is_index = [all(re.fullmatch(r"\d{1,9}", cell) for cell in column) for column in columns]
    name_columns = [
        (not heading.lower().endswith("name"), column)
        for heading, column, is_numeric in zip(header, columns, is_index, strict=False)
        if heading and _HEADING_PATTERN.fullmatch(heading) and not is_numeric
    ]
    if not name_columns:
        return None
    _, names = min(name_columns, key=lambda candidate: candidate[0])
    if not any(is_index):
        return names
    indices = map(int, columns[is_index.index(True)])
    return _sort_by_index(list(zip(indices, names, strict=True)), file_name)


def _parse_indexed_lines(lines: Sequence[str], file_name: str) -> tuple[str, ...] | None:
    """Lines such as `0,cat`, `0: 'cat'` or `cat,0`. Titles, a header and notes are skipped."""
    for pattern in _INDEXED_LINE_PATTERNS:
        matches = [pattern.fullmatch(line.strip("{}")) for line in lines]
        pairs = [(int(match["index"]), match["name"].strip(",;:|\t")) for match in matches if match]
        indices = {index for index, _ in pairs}
        # Names such as `20 km/h` and `30 km/h` start with numbers that are not indices.
        is_dense = len(indices) > 1 and min(indices) <= 1 and max(indices) <= 2 * len(pairs)
        if is_dense and 2 * len(pairs) >= len(lines):
            return _sort_by_index([(index, _unquote(name)) for index, name in pairs], file_name)
    return None


def _sort_by_index(pairs: list[tuple[int, str]], file_name: str) -> tuple[str, ...]:
    indices, names = zip(*sorted(pairs), strict=True)
    for expected_index, index in enumerate(indices, start=int(indices[0] == 1)):
        if index != expected_index:
            raise DaflError(
                t"--classes: expected the index {expected_index} in {file_name}; got {index}. "
                t"List each class once."
            )
    return names


def _unquote(text: str) -> str:
    match = re.fullmatch(r"""(["'])(.*)\1""", text.strip())
    return (match[2].replace('""', '"') if match else text).strip()
