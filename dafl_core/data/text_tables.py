"""Decodes text files and splits them into rows, in the CSV dialects of spreadsheets."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator

from dafl_core.errors import DaflError

type NumberedRow = tuple[int, list[str]]  # line number, cells

_SAMPLE_CHARACTERS = 1024**2
_SAMPLE_LINES = 200
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers")
# A zip, as .xlsx and .ods are, and the compound file of .xls.
_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def decode_text(content: bytes, name: str) -> str:
    if content.startswith(_WORKBOOK_SIGNATURES):
        raise create_workbook_error(name)
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = len(error.object[: error.end].splitlines())
        raise DaflError(
            t"{name} is not UTF-8 text (line {line}). Save it again as “CSV UTF-8” in a "
            t"spreadsheet, or with the encoding UTF-8 in a text editor."
        ) from error


def create_workbook_error(name: str) -> DaflError:
    return DaflError(
        t"{name} is a workbook or an archive, not text. Open it, save the sheet as “CSV UTF-8”, "
        t"and use that file."
    )


def detect_delimiter(text: str) -> str:
    """The delimiter of most lines. In a line with tabs or semicolons, a comma is not one."""
    lines = re.sub(r'"[^"]*"', "x", text[:_SAMPLE_CHARACTERS]).splitlines()[:_SAMPLE_LINES]
    counts = Counter(
        next((delimiter for delimiter in "\t;,|" if delimiter in line.strip(" ")), " ")
        for line in lines
        if re.search(r"[\t;,|]|\S +\S", line)
    )
    # Titles and notes contain spaces too, so a space needs a clear majority.
    return max("\t;,| ", key=lambda delimiter: counts[delimiter] / (4 if delimiter == " " else 1))


def iterate_rows(text: str, name: str, delimiter: str | None = None) -> Iterator[NumberedRow]:
    """The rows that are not empty, with whitespace stripped from each cell."""
    reader = csv.reader(
        io.StringIO(text, newline=""),
        delimiter=delimiter or detect_delimiter(text),
        skipinitialspace=True,
    )
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield reader.line_num, cells
    except csv.Error as error:
        raise DaflError(t"Line {reader.line_num} of {name} is not CSV: {error}.") from error
