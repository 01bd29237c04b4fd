"""Classifies and parses the cells of a table, as spreadsheets write them."""

import unicodedata

_MISSING_VALUES = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-")


def parse_number(cell: str) -> float | None:
    """None if `cell` is not a number. Accepts a decimal comma and a percentage."""
    text = unicodedata.normalize("NFKC", cell).replace(",", ".").replace("−", "-")
    try:
        return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        return None


def is_number(cell: str) -> bool:
    return parse_number(cell) is not None


def is_fraction(cell: str) -> bool:
    number = parse_number(cell)
    return number is not None and number % 1 > 0


def is_missing(cell: str) -> bool:
    return cell.casefold() in _MISSING_VALUES


def is_text(cell: str) -> bool:
    return not is_missing(cell) and not is_number(cell)
