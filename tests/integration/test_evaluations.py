"""Evaluations are identified by content, can be removed, and repeat the teacher check."""

import json

import numpy as np
import pytest

import dafl_core
from dafl_core import DaflError
from dafl_core.storage.run_summary import summarize_run
from tests.helpers import training
from tests.helpers.stored_runs import copy_recorded_run


def save_images(path, images, labels):
    path.parent.mkdir(exist_ok=True)
    np.savez(path, images=images, labels=labels)
    return path


def test_sets_of_one_name_and_size_are_both_kept(store, tmp_path, mnist_subset, invoke_cli):
    run, (images, labels) = copy_recorded_run(store), mnist_subset
    own_evaluations = run.list_evaluations()
    first, second, shuffled = (
        dafl_core.evaluate(run.id, save_images(tmp_path / path, images[indices], labels[indices]))
        for path, indices in (
            ("a/test.npz", np.arange(0, 500, 2)),
            ("b/test.npz", np.arange(1, 500, 2)),
            ("a/copy.npz", np.arange(0, 500, 2)[::-1]),
        )
    )
    assert first.eval_id == shuffled.eval_id != second.eval_id
    assert run.list_evaluations() == [*own_evaluations, shuffled, second]
    assert [(item.name, item.count) for item in first.recall_by_class] == [
        (c, 25) for c in "0123456789"
    ]
    assert np.mean([item.recall for item in first.recall_by_class]) == pytest.approx(first.accuracy)

    wrong_path = save_images(tmp_path / "wrong.npz", images, np.roll(labels, 200))
    exit_status, stdout, _ = invoke_cli(
        "evaluate", run.id, "--data", wrong_path, "--json", "--strict"
    )
    assert exit_status == 3 and summarize_run(run).warnings
    eval_id = json.loads(stdout)["eval_id"]
    assert invoke_cli("evaluate", run.id, "--remove", eval_id, "--strict")[0] == 0
    assert summarize_run(run).warnings == [] and len(run.list_evaluations()) == 3
    with pytest.raises(DaflError, match=f"It has these: {first.eval_id}, {second.eval_id}"):
        dafl_core.remove_evaluation(run.id, eval_id)


def test_small_or_narrow_set_does_not_clear_a_warning(tmp_path, mnist_subset):
    (summary,) = dafl_core.sweep(steps=30, eval="none")
    images, labels = mnist_subset
    for indices in (np.array([0, 50, 100]), np.arange(100)):  # three images; two classes
        dafl_core.evaluate(
            summary, save_images(tmp_path / "a.npz", images[indices], labels[indices])
        )
        assert any("too few" in warning for warning in dafl_core.list_runs()[0].warnings)
    evaluation = dafl_core.evaluate(summary, save_images(tmp_path / "a.npz", images, labels))
    (stored,) = dafl_core.list_runs()
    assert (stored.eval_size, stored.accuracy) == (500, evaluation.accuracy)
    assert not any("too few" in warning for warning in stored.warnings)


def test_wrong_normalization_is_found_when_images_arrive(tmp_path):
    options, images, labels = training.train_rgb_teacher(tmp_path)
    summary = dafl_core.distill(**options | {"mean": 0, "std": 1}, steps=1)
    path = save_images(tmp_path / "test.npz", images[::2].transpose(0, 2, 3, 1), labels[::2])
    for result in (dafl_core.deploy(summary, data=path), dafl_core.evaluate(summary, path)):
        assert "--mean" in result.warnings[0] and "0.5" in result.warnings[0]
    assert result.warnings[0] in dafl_core.list_runs()[0].warnings
