"""Errors, warnings and notes that reach a user as one translatable message."""

import errno
import importlib
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from string.templatelib import Template, convert
from types import ModuleType
from typing import Any, Self

FLAG_PATTERN = re.compile(r"--([a-z][a-z-]*)")


class Message(str):
    """English text that keeps its template, so that a page can translate it."""

    template: str  # with {0}, {1}, … for `values`
    values: tuple[str, ...]  # formatted; one that is a Message is translated too
    field: str | None  # the RunConfig field that the message is about

    def __new__(cls, text: Template | str, field: str | None = None) -> Self:
        """`field` defaults to the flag with which `text` starts."""
        if isinstance(text, Message):
            return cls.from_parts(text.template, text.values, field or text.field)
        template = text if isinstance(text, Template) else Template(text)
        values = [
            item.value
            if isinstance(item.value, Message)
            else format(convert(item.value, item.conversion), item.format_spec)
            for item in template.interpolations
        ]
        return cls.from_parts(join_template_strings(template.strings), values, field)

    @classmethod
    def from_parts(cls, template: str, values: Sequence[str], field: str | None) -> Self:
        message = super().__new__(cls, format_template(template, values))
        flag = FLAG_PATTERN.match(message)
        message.template, message.values = template, tuple(values)
        message.field = field or (flag[1].replace("-", "_") if flag else None)
        return message

    def __reduce__(self) -> tuple[Any, ...]:
        return self.from_parts, (self.template, self.values, self.field)


class DaflError(Exception):
    """An error that the user can correct. The message names the cause and the remedy."""

    def __init__(self, message: Template | str, *, field: str | None = None) -> None:
        self.message = Message(message, field)
        super().__init__(self.message)


class NonFiniteLossError(DaflError):
    """A loss became NaN or infinite; the student is restored to its last finite weights."""


def join_template_strings(strings: Sequence[str]) -> str:
    """Puts {0}, {1}, … between the literal parts of a template."""
    return "".join(f"{text}{{{index}}}" for index, text in enumerate(strings[:-1])) + strings[-1]


def format_template(template: str, values: Sequence[str]) -> str:
    """Not `str.format`: a stored template is untrusted, and may hold other braces."""
    replacements = {f"{{{index}}}": value for index, value in enumerate(values)}
    return re.sub(r"\{\d+\}", lambda match: replacements.get(match[0], match[0]), template)


@contextmanager
def attribute_errors_to(field: str | None) -> Iterator[None]:
    """Sets `field` on a DaflError that has none, and converts an OSError into one."""
    try:
        yield
    except DaflError as error:
        error.message.field = error.message.field or field
        raise
    except OSError as error:
        raise DaflError(describe_os_error(error), field=field) from error


def summarize_exception(error: BaseException) -> str:
    """The first line of another library's error, truncated to fit in a one-line message."""
    lines = str(error).strip().splitlines()
    return lines[0][:200].rstrip(".") if lines else type(error).__name__


def format_truncated_list(items: Iterable[object]) -> str:
    """The first three items, followed by an ellipsis if there are more."""
    names = [str(item) for item in islice(items, 4)]
    return ", ".join(names[:3]) + (", …" if len(names) > 3 else "")


def import_optional_dependency(module_name: str, requirement: str | None = None) -> ModuleType:
    """Imports `module_name`, or raises a DaflError that gives the pip `requirement`."""
    try:
        return importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise DaflError(
            t"The optional dependency {module_name} is not installed. "
            t"Install it with: pip install {requirement or module_name}"
        ) from error


def describe_os_error(error: OSError) -> Message:
    path, reason = error.filename or "A file", error.strerror or error
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return Message(t"{path} cannot be written: {reason}. Free some disk space.")
    return Message(t"{path} cannot be used: {reason}.")
