"""Metadata of a RunConfig field: parsing, validation and the corresponding flag."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from dafl_core.errors import DaflError, Message


@dataclass(frozen=True, kw_only=True)
class Option:
    help: str
    parse: Callable[[str], Any] = str
    expected: str = "a number"  # completes "expected …" when `parse` fails
    metavar: str | None = None
    choices: tuple[str, ...] | None = None
    minimum: float | None = None
    maximum: float = math.inf

    def convert(self, name: str, value: Any) -> Any:
        """Parses `value`, which is a flag's text, a JSON value or a keyword argument."""
        if value is None:
            return None
        text = format_value(value)
        try:
            return self.parse(text)
        except ValueError:
            raise DaflError(
                t"{format_flag(name)}: expected {self.expected}; got {text!r}."
            ) from None

    def validate(self, name: str, value: Any) -> None:
        if value is None:
            return
        for item in value if isinstance(value, tuple) else (value,):
            if self.choices and str(item) not in self.choices:
                raise DaflError(
                    t"{format_flag(name)}: expected one of {', '.join(self.choices)}; got {item!r}."
                )
        if self.minimum is not None and not (
            math.isfinite(value) and self.minimum <= value <= self.maximum
        ):
            bounds = Message(t"of at least {self.minimum:g}")
            if math.isfinite(self.maximum):
                bounds = Message(t"from {self.minimum:g} to {self.maximum:,.0f}")
            raise DaflError(t"{format_flag(name)}: expected a finite number {bounds}; got {value}.")


def define_option(default: Any, help: str, **attributes: Any) -> Any:
    """A dataclass field that carries an Option in `metadata["option"]`."""
    return field(default=default, metadata={"option": Option(help=help, **attributes)})


def parse_floats(text: str) -> tuple[float, ...]:
    return tuple(map(float, _split_numbers(text)))


def parse_integers(text: str) -> tuple[int, ...]:
    return tuple(map(int, _split_numbers(text.lower().replace("x", ",").replace("×", ","))))


def _split_numbers(text: str) -> list[str]:
    """As they are copied from code: `[0.5, 0.5]`, `(3, 32, 32)`, `0.5,` or `0.5 0.5`."""
    return re.split(r"\s*,\s*|\s+", text.strip().strip("[]() ,"))


def parse_names(text: str) -> tuple[str, ...]:
    return tuple(part.strip() for part in text.split(","))


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def format_value(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
