"""Translations. Each file in `messages/` maps `section.key` to [English, Korean] templates."""

import re
import tomllib
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from dafl_core.errors import FLAG_PATTERN, DaflError, Message, format_template

LANGUAGES = {"en": "English", "ko": "한국어"}
_MESSAGES_DIRECTORY = Path(__file__).with_name("messages")
_FLAG_LIST_PATTERN = re.compile(r"--[a-z-]+(, --[a-z-]+)*")
_CATALOGS_DIRECTORY = Path(__file__).with_name("catalogs")


@cache
def load_messages() -> dict[str, list[str]]:
    """The templates by `section.key`, in the order of LANGUAGES."""
    # Parsed as one document, so that a section defined in two files is a TOML error.
    paths = sorted(_MESSAGES_DIRECTORY.glob("*.toml"))
    sections = tomllib.loads("\n".join(path.read_text("utf-8") for path in paths))
    return {
        f"{section}.{key}": templates
        for section, table in sections.items()
        for key, templates in table.items()
    }


@cache
def load_field_labels() -> dict[str, list[str]]:
    """What a page calls each RunConfig field, in the order of LANGUAGES."""
    return tomllib.loads((_CATALOGS_DIRECTORY / "fields.toml").read_text("utf-8"))


@cache
def load_message_catalog(language: str) -> dict[str, str]:
    """Translations of `errors.Message` templates, which are English, by template."""
    if language == "en":
        return {}
    return tomllib.loads((_CATALOGS_DIRECTORY / f"{language}.toml").read_text("utf-8"))


@dataclass(frozen=True)
class Translator:
    """Formats a message as plain text; `reporting.html` escapes it."""

    language: str

    def __post_init__(self) -> None:
        if self.language not in LANGUAGES:
            raise DaflError(
                t"--language: expected one of {', '.join(LANGUAGES)}; got {self.language!r}."
            )

    def __call__(self, key: str, /, **values: object) -> str:
        return load_messages()[key][self._language_index].format(**values)

    def format_message(self, message: DaflError | str) -> str:
        """An error, warning or note in this language, with each flag replaced by a field label."""
        message = message.message if isinstance(message, DaflError) else Message(message)
        catalog = load_message_catalog(self.language)
        # English has no catalog, and its phrases are the keys of any other.
        labels, phrases = load_field_labels(), catalog or load_message_catalog("ko")

        def get_label(flag: re.Match[str]) -> str:
            translations = labels.get(flag[1].replace("-", "_"))
            return f"“{translations[self._language_index]}”" if translations else flag[0]

        def translate_value(value: str) -> str:
            """A value is the user's text, unless it is a message, a catalog phrase or a flag."""
            is_message = isinstance(value, Message) and value.values
            is_translatable = is_message or value in phrases or _FLAG_LIST_PATTERN.fullmatch(value)
            return self.format_message(value) if is_translatable else value

        # A flag in backticks is part of a command to type.
        parts = catalog.get(message.template, message.template).split("`")
        parts[::2] = [FLAG_PATTERN.sub(get_label, part) for part in parts[::2]]
        template = "`".join(parts)
        return format_template(template, list(map(translate_value, message.values)))

    @property
    def _language_index(self) -> int:
        return list(LANGUAGES).index(self.language)
