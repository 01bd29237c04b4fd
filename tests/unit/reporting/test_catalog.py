"""The Korean catalog has exactly the messages that the source can show on a page."""

import ast
import re
from functools import cache
from pathlib import Path

import pytest

from dafl_core.config.limits import check_limit
from dafl_core.config.run_config import OPTIONS
from dafl_core.errors import FLAG_PATTERN, DaflError, join_template_strings
from dafl_core.reporting.i18n import Translator, load_message_catalog

REPOSITORY_ROOT = Path(__file__).parents[3]
MESSAGE_TYPES = {"DaflError", "NonFiniteLossError", "Message"}
COMMAND_LINE_PATHS = (
    "dafl_core/cli/",
    "dafl_core/jobs/input_archive.py",
    "dafl_core/jobs/ray",
    "dafl_core/storage/exports.py",
)
# Passed as values, which `Translator.format_message` also looks up in the catalog.
VALUE_PHRASES = {
    *(option.expected for option in OPTIONS.values()),
    *("A file", "Run", "run", "Sweep", "sweep"),
}


@cache
def list_calls():
    """(file:line, function name, call) for each call outside COMMAND_LINE_PATHS."""
    calls = []
    for package in ("dafl_core", "pages"):
        for path in sorted((REPOSITORY_ROOT / package).rglob("*.py")):
            relative_path = path.relative_to(REPOSITORY_ROOT).as_posix()
            if not relative_path.startswith(COMMAND_LINE_PATHS):
                calls += [
                    (f"{relative_path}:{node.lineno}", ast.unparse(node.func).split(".")[-1], node)
                    for node in ast.walk(ast.parse(path.read_text("utf-8")))
                    if isinstance(node, ast.Call)
                ]
    return calls


def list_branches(node):
    if isinstance(node, ast.IfExp):
        return list_branches(node.body) + list_branches(node.orelse)
    return [node]


def extract_template(node):
    """None unless `node` is a string literal or a template string."""
    if isinstance(node, ast.Constant):
        return node.value
    if not isinstance(node, ast.TemplateStr):
        return None
    strings = [""]
    for part in node.values:
        if isinstance(part, ast.Constant):
            strings[-1] += part.value
        else:
            strings.append("")
    return join_template_strings(strings)


def list_text_arguments():
    """(file:line, expression, key prefix) for each message, and each limit's subject and unit."""
    arguments = []
    for location, name, call in list_calls():
        if name in MESSAGE_TYPES or name == "check_limit":
            nodes = call.args[2:] if name == "check_limit" else call.args[:1]
            for node, prefix in zip(nodes, ("", "{0} "), strict=False):
                arguments += [(location, branch, prefix) for branch in list_branches(node)]
    return arguments


def list_source_templates():
    templates = {
        prefix + template
        for _, node, prefix in list_text_arguments()
        if (template := extract_template(node))
    }
    return templates | VALUE_PHRASES


def test_no_message_is_formatted_before_translation():
    locations = [
        location
        for location, node, _ in list_text_arguments()
        if isinstance(node, ast.JoinedStr | ast.BinOp)
    ]
    assert locations == []


def test_catalog_has_exactly_the_source_templates():
    templates, keys = list_source_templates(), load_message_catalog("ko").keys()
    assert sorted(templates - keys) == [], "missing from catalogs/ko.toml"
    assert sorted(keys - templates) == [], "unused in catalogs/ko.toml"


@pytest.mark.parametrize("pattern", [r"\{\d+\}", FLAG_PATTERN, r"`[^`]+`"])
def test_translations_keep_placeholders_flags_and_commands(pattern):
    mismatches = [
        template
        for template, translation in load_message_catalog("ko").items()
        if set(re.findall(pattern, template)) != set(re.findall(pattern, translation))
    ]
    assert mismatches == []


def test_every_template_with_words_has_a_korean_translation():
    untranslated = [
        template
        for template, translation in load_message_catalog("ko").items()
        if re.search("[a-z]", template) and not re.search("[가-힣]", translation)
    ]
    assert untranslated == []


@pytest.mark.parametrize(
    ("subject", "expected_subject"), [("The table", "표"), ("images", "images")]
)
def test_limit_error_translates_its_unit_but_not_a_file_name(subject, expected_subject):
    with pytest.raises(DaflError) as raised:
        check_limit(1200, 1000, subject, "images")
    assert Translator("ko").format_message(raised.value) == (
        f"{expected_subject}: 한도를 넘었습니다. 현재: 이미지 1,200장, 한도: 이미지 1,000장."
    )
