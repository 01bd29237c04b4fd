"""Every released flag, API name and --json key exists, and the documented examples run."""

import inspect
import json
import re
from annotationlib import Format

import pytest

import dafl_core
from dafl_core.cli.parser import main
from dafl_core.config.run_config import OPTIONS
from tests.helpers.paths import REPOSITORY_ROOT


def read_python_examples(page):
    text = (REPOSITORY_ROOT / "docs" / page).read_text("utf-8")
    examples = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert examples
    return [re.sub(r"seconds=\d+", "steps=1", example) for example in examples]


def test_flags_and_choices(released_names, capsys):
    for command, flags in released_names["flags"].items():
        with pytest.raises(SystemExit):
            main([command, "--help"])
        assert set(flags) <= set(re.findall(r"--[\w-]+", capsys.readouterr().out)), command
    for name, choices in released_names["choices"].items():
        assert set(choices) <= set(OPTIONS[name].choices), name


def test_api_parameters(released_names):
    for name, parameters in released_names["api"].items():
        function = getattr(dafl_core, name)
        actual = inspect.signature(function, annotation_format=Format.STRING).parameters
        assert [parameter for parameter in actual if parameter in parameters] == parameters, name
    assert issubclass(dafl_core.DaflError, Exception)


def test_json_keys(released_names, released_store, invoke_cli):
    def read_output(*arguments):
        exit_status, stdout, _ = invoke_cli(*arguments, "--json")
        assert exit_status == 0
        return json.loads(stdout)

    def assert_has_keys(record, name):
        assert set(released_names[f"{name}_keys"]) <= set(record), name

    assert_has_keys(read_output("runs")[0], "run")
    assert_has_keys(read_output("continue", "finished", "--steps=1"), "run")
    assert_has_keys(read_output("evaluate", "finished", "--data=mnist-sample"), "run")
    assert_has_keys(read_output("sweep", "--steps=1")[0], "run")
    assert_has_keys(estimate := read_output("distill", "--dry-run"), "dry_run")
    assert_has_keys(estimate["student"], "profile")
    results = read_output("experiment", "compression", "--seed=0", "--steps=1")
    assert_has_keys(results, "experiment")
    assert_has_keys(results["scores"][0], "score")
    assert_has_keys(results["baselines"][0], "baseline")
    summary = dafl_core.list_runs()[0]
    assert all(hasattr(summary, key) for key in released_names["run_keys"])


def test_api_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,) = read_python_examples("command-line.md")
    exec(example, namespace := {})
    assert (namespace["run"].state, len(namespace["cells"])) == ("finished", 4)
    assert (tmp_path / "student.onnx").exists() and (tmp_path / "report.html").exists()


def test_pt2_example_runs(released_store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dafl_core.export("residual", torch="student.pt2")
    example = next(text for text in read_python_examples("export.md") if "student.pt2" in text)
    exec(example.replace("3, 32, 32", "3, 8, 8"), namespace := {})
    assert (namespace["logits"].shape, namespace["class_names"]) == ((1, 3), ["0", "1", "2"])
