"""Warnings, stored evaluations, a continued run's history, the sized budget and live modules."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import dafl_core
from dafl_core.config import budgets
from dafl_core.config.bundled import BUNDLED_TEACHERS
from dafl_core.models.architectures import LeNet5
from dafl_core.storage.run_summary import count_real_images, summarize_run


@pytest.fixture
def user_teacher(tmp_path):
    return shutil.copy(BUNDLED_TEACHERS["mnist"].weights_path, tmp_path / "teacher.safetensors")


def test_good_student_has_no_warning(finished_run):
    assert summarize_run(finished_run).warnings == []


def test_poor_student_has_a_warning_in_every_output(invoke_cli):
    _, stdout, stderr = invoke_cli("sweep", "--student=0.02", "--steps=20", "--json")
    (warning,) = json.loads(stdout)[0]["warnings"]
    assert "far below the teacher's 99.4%" in warning
    assert warning in stderr and warning in invoke_cli("runs")[1]
    assert dafl_core.list_runs()[0].warnings == [warning]


def test_without_labels_the_warnings_follow_synthetic_images(monkeypatch):
    monkeypatch.setattr(budgets, "MIN_USEFUL_STEPS", 120)
    (poor,) = dafl_core.sweep(student="0.05", steps=20, eval="none")
    (good,) = dafl_core.sweep(steps=budgets.MIN_USEFUL_STEPS, eval="none")
    assert "synthetic images that it did not train on" in poor.warnings[0]
    assert (good.accuracy, good.warnings) == (None, [])
    assert good.synthetic_agreement > 0.8 > 0.6 > poor.synthetic_agreement


def test_evaluations_are_stored_and_decide_the_warnings(tmp_path, mnist_subset):
    (summary,) = dafl_core.sweep(steps=60, eval="none")
    assert "no labelled images were given" in summary.warnings[0]
    np.savez(tmp_path / "other.npz", images=mnist_subset[0], labels=mnist_subset[1])
    results = [
        dafl_core.evaluate(summary, data) for data in ("mnist-sample", tmp_path / "other.npz")
    ]
    (stored,) = dafl_core.list_runs()
    assert (stored.accuracy, stored.warnings) == (results[0].accuracy, [])
    dafl_core.report(summary, tmp_path / "report.html")
    report = (tmp_path / "report.html").read_text("utf-8")
    assert all(
        result.eval_name in report and f"{result.accuracy:.2%}" in report for result in results
    )


def test_continued_run_reports_its_whole_history(store):
    (first,) = dafl_core.sweep(recipe="real", data="mnist-sample", steps=3, eval="none")
    second = dafl_core.resume(first, recipe="fast", steps=2)
    store.delete_run(store.open_run(first.run))
    (summary,) = dafl_core.list_runs()
    assert (summary.steps, summary.total_steps) == (2, 5)
    assert summary.total_seconds == pytest.approx(first.seconds + second.seconds)
    assert (summary.data_free, summary.real_images) == (False, 5000)
    assert count_real_images(2 * store.open_run(summary.run).list_history()) == 5000
    assert store.open_run(summary.run).is_from_scratch


def test_only_a_users_teacher_gets_a_sized_budget(user_teacher, store, monkeypatch):
    monkeypatch.setattr(budgets, "compute_default_seconds", lambda *_: 0.5)
    assert dafl_core.forecast(eval="none").budget_seconds == 10
    assert dafl_core.forecast(teacher=user_teacher, seconds=7).budget_seconds == 7
    summaries = [dafl_core.distill(teacher=user_teacher), *dafl_core.sweep(teacher=user_teacher)]
    assert [store.open_run(summary.run).config.seconds for summary in summaries] == [0.5, 0.5]


@pytest.mark.parametrize(("step_seconds", "expected"), [(0.001, 10), (0.1, 110), (3.0, 900)])
def test_sized_budget_follows_the_step(step_seconds, expected):
    assert budgets.compute_default_seconds(1.0, step_seconds) == expected


def test_live_module_is_distilled_and_left_unchanged():
    module = LeNet5(1, 10)
    module.load_state_dict(state_dict := load_file(BUNDLED_TEACHERS["mnist"].weights_path))
    options = {"input_shape": (1, 32, 32), "mean": 0.1307, "std": 0.3081, "eval": "mnist-sample"}
    summary = dafl_core.distill(teacher=module, steps=30, **options)
    assert (summary.state, summary.message) == ("finished", "") and summary.accuracy > 0.9
    assert module.training and all(parameter.requires_grad for parameter in module.parameters())
    assert all(torch.equal(state_dict[k].float(), v) for k, v in module.state_dict().items())
    with pytest.raises(dafl_core.DaflError, match="teacher="):
        dafl_core.load_student(summary)
    assert dafl_core.load_student(summary, teacher=module)(torch.rand(2, 1, 32, 32)).shape == (
        2,
        10,
    )


def test_onnx_teacher_is_distilled_and_its_student_is_rebuilt(tmp_path):
    dafl_core.export("recorded-fast", onnx=tmp_path / "teacher.onnx", model="teacher")
    (summary,) = dafl_core.sweep(teacher=tmp_path / "teacher.onnx", eval="mnist-sample", steps=60)
    (tmp_path / "teacher.onnx").unlink()
    assert summary.teacher_accuracy == pytest.approx(0.9942, abs=5e-4)
    assert summary.accuracy > 0.93 and summary.student_parameters < 0.3 * summary.teacher_parameters
    evaluation = dafl_core.evaluate(summary, "mnist-sample")
    assert evaluation.accuracy == pytest.approx(summary.accuracy, abs=5e-4)
