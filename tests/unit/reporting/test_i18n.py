import re
from pathlib import Path
from string import Formatter

import pytest

from dafl_core.errors import DaflError
from dafl_core.reporting import i18n
from dafl_core.reporting.i18n import LANGUAGES, Translator, load_messages


def list_placeholders(template):
    return {(name, spec) for _, name, spec, _ in Formatter().parse(template) if name}


def test_every_message_has_both_languages_with_equal_placeholders():
    for key, templates in load_messages().items():
        assert len(templates) == len(LANGUAGES) and all(templates), key
        english, korean = map(list_placeholders, templates)
        assert english == korean, key


def test_every_literal_key_in_the_package_is_defined():
    source = "".join(path.read_text("utf-8") for path in Path(i18n.__file__).parent.glob("*.py"))
    keys = set(re.findall(r'translate\(\s*"([\w.]+)"', source))
    assert keys
    assert keys - load_messages().keys() == set()


@pytest.mark.parametrize(("language", "expected"), [("en", "Overview"), ("ko", "개요")])
def test_translator_selects_the_language(language, expected):
    assert Translator(language)("page.overview") == expected


def test_braces_in_a_value_are_not_placeholders():
    assert "{size}" in Translator("en")("run.measured_on", name="{size}", size=3)


def test_unknown_language_error_names_the_parameter_and_the_value():
    with pytest.raises(DaflError, match="--language: expected one of en, ko; got 'fr'"):
        Translator("fr")
