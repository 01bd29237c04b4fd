"""Sweeps and experiments, with real runs."""

import csv
import io
import json
import os
import shlex
import shutil
import subprocess
import zipfile
from copy import replace

import numpy as np
import onnxruntime
import pytest

import dafl_core
from dafl_core import DaflError
from dafl_core.cli import parser as cli
from dafl_core.config.bundled import BUNDLED_TEACHERS
from dafl_core.config.run_config import RunConfig
from dafl_core.config.sweep_config import EXPERIMENTS, GRID, SweepConfig
from dafl_core.jobs.input_archive import create_input_archive
from dafl_core.jobs.sweep_job import SweepCallback, execute_sweep
from dafl_core.models.architectures import create_model
from dafl_core.reporting import sweep_charts
from dafl_core.reporting.i18n import Translator
from dafl_core.storage.run import PHOTOGRAPH_RUNS
from dafl_core.storage.schema import State
from dafl_core.storage.sweep_results import collect_sweep_results, read_recorded_results
from tests.helpers.processes import CLI_COMMAND, wait_until

FAST_SETTINGS = {"steps": 2, "student": "0.25", "eval": "none"}


def get_variant_configs(kind, has_batch_norm=False, **values):
    sweep_config = SweepConfig.from_mapping({"kind": kind, "seed": 0} | values)
    trials = sweep_config.create_trials(() if has_batch_norm else ("statistics", "blocks"))
    return {trial.variant_name: trial.config for trial in trials}


def test_killed_sweep_resumes_without_repeating_a_trial(store, store_directory, tmp_path, capsys):
    arguments = ["sweep", "--beta=0,5", "--seed=3,4", "--steps=10", "--json"]
    process = subprocess.Popen([*CLI_COMMAND, *arguments], stderr=subprocess.DEVNULL)
    (sweep,) = wait_until(lambda: store.list_sweeps(GRID))
    wait_until(lambda: sweep.status.progress.step >= 1)
    assert sweep.status.progress.remaining_seconds > 0
    assert cli.main(arguments) == 1
    assert "running already" in capsys.readouterr().err
    process.kill()
    process.wait()
    assert sweep.status.state == State.INTERRUPTED
    kept = {score.run for score in collect_sweep_results(sweep).scores}
    assert 1 <= len(kept) < 4

    assert cli.main([*arguments, f"--csv={tmp_path / 'cells.csv'}"]) == 0
    trials = json.loads(capsys.readouterr().out)
    assert [(trial["seed"], trial["beta"]) for trial in trials] == [(3, 0), (3, 5), (4, 0), (4, 5)]
    assert {(trial["state"], trial["steps"]) for trial in trials} == {("finished", 10)}
    assert kept < {trial["run"] for trial in trials}
    with (tmp_path / "cells.csv").open(encoding="utf-8-sig") as file:
        assert [float(row["accuracy"]) for row in csv.DictReader(file)] == [
            trial["accuracy"] for trial in trials
        ]
    statistics = collect_sweep_results(sweep).grid[0.1, 5]
    pair = sorted(trial["accuracy"] for trial in trials if trial["beta"] == 5)
    assert [statistics.minimum, statistics.maximum, statistics.mean] == pytest.approx(
        [*pair, np.mean(pair)]
    )

    before = store.list_runs()
    assert cli.main(arguments[:-1]) == 0
    assert "uses real data" in capsys.readouterr().out
    assert store.list_runs() == before


def test_failed_trial_keeps_the_others_and_a_trial_exports(store, tmp_path, capsys):
    flags = ["--recipe=dafl", "--steps=6", "--eval=none", f"--out={tmp_path / 'out'}"]
    assert cli.main(["sweep", "--alpha=0.1,1e39", *flags, "--json"]) == 1
    printed = capsys.readouterr()
    good, bad = json.loads(printed.out)
    assert (good["state"], bad["state"]) == ("finished", "failed")
    assert "1 of 2 trials did not finish" in printed.err
    assert store.list_runs() == []

    dafl_core.export(good["folder"], onnx=tmp_path / "student.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "student.onnx")
    pixels = np.zeros((3, 1, 32, 32), np.float32)
    assert session.run(None, {session.get_inputs()[0].name: pixels})[0].shape == (3, 10)

    assert cli.main(["sweep", "--alpha=0.2", *flags]) == 1
    assert "other settings" in capsys.readouterr().err


def test_stop_ends_a_sweep_and_a_deleted_run_is_repeated(
    store,
):
    class StoppingCallback(SweepCallback):
        def on_sweep_start(self, sweep, profile):
            self.on_trial_end = lambda run: sweep.request_stop()

    sweep_config = SweepConfig.from_mapping(FAST_SETTINGS | {"seed": "0,1"})
    sweep = execute_sweep(store, sweep_config, StoppingCallback())
    assert (sweep.status.state, sweep.list_unfinished_indices()) == (State.STOPPED, [1])
    store.delete_run(sweep.get_trial_run(0))
    assert [trial.state for trial in dafl_core.sweep(seed=range(2), **FAST_SETTINGS)] == [
        "finished"
    ] * 2


def test_retrained_teacher_does_not_resume_the_old_sweep(store, tmp_path):
    teacher = shutil.copy(BUNDLED_TEACHERS["mnist"].weights_path, tmp_path / "teacher.safetensors")
    first = store.locate_sweep(SweepConfig.from_mapping({"teacher": teacher, "beta": "5,0,5.0"}))
    assert (
        store.locate_sweep(SweepConfig.from_mapping({"teacher": teacher, "beta": [0, 5]})) == first
    )
    shutil.copy(BUNDLED_TEACHERS["fashion"].weights_path, teacher)
    os.utime(teacher, (1, 1))
    assert (
        store.locate_sweep(SweepConfig.from_mapping({"teacher": teacher, "beta": [0, 5]})) != first
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("sweep --alpha 0,x", "got 'x'"),
        ("sweep --alpha 0,,1", "got ''"),
        ("sweep --beta 1,-1", "got -1"),
        ("sweep --seed 0.5", "got '0.5'"),
        ("sweep --seed " + ",".join(map(str, range(1001))) + " --beta 0,1", "limit is 2,000"),
        ("sweep --teacher nothing.pth", "nothing.pth"),
        ("sweep --csv .", "--csv"),
        ("experiment losses --eval none", "--eval"),
        ("experiment losses --train MNIST", "only by"),
        ("experiment comparison --proxy nothing.npz", "nothing.npz"),
    ],
    ids=lambda text: text[:32],
)
def test_invalid_input_is_refused_before_anything_is_stored(
    arguments, cause, store_directory, capsys
):
    assert cli.main(arguments.split()) == 1
    assert cause in capsys.readouterr().err
    assert not (store_directory / "sweeps").exists()
    assert not (store_directory / "runs").exists()


def test_variants_override_what_their_names_say():
    weights = {
        row: tuple(s.generator_loss_weights.values())
        for row, s in get_variant_configs("losses").items()
    }
    assert len(set(weights.values())) == 8
    assert (weights["none"], weights["onehot+entropy"]) == ((0, 0, 0), (1, 0, 5))

    rows = get_variant_configs("ingredients", has_batch_norm=True)
    assert len({settings.requested_recipe for settings in rows.values()}) == len(rows)
    assert rows.keys() - get_variant_configs("ingredients").keys() == {"statistics", "blocks"}

    assert list(get_variant_configs("comparison")) == ["noise", "dafl", "fast"]
    rows = get_variant_configs("comparison", train="MNIST", proxy="USPS")
    assert {row: (s.data, not s.trains_on_real_data) for row, s in rows.items() if s.data} == {
        "labels": ("MNIST", False),
        "real": ("MNIST", False),
        "proxy": ("USPS", True),
    }
    with pytest.raises(DaflError, match="sets --recipe"):
        get_variant_configs("losses", recipe="noise")


def test_compression_runs_on_a_users_teacher(tmp_path, mnist_subset):
    teacher = shutil.copy(BUNDLED_TEACHERS["mnist"].weights_path, tmp_path / "mine.safetensors")
    np.savez(tmp_path / "test.npz", images=mnist_subset[0], labels=mnist_subset[1])
    results = dafl_core.experiment(
        "compression", teacher=teacher, eval=tmp_path / "test.npz", seed=0, steps=2
    )
    sizes = {row: statistics.trials[0].bytes for row, statistics in results.rows.items()}
    assert sizes["0.25"] < sizes["half"] < sizes["0.75"] < results.teacher_bytes
    scored = {
        (baseline.method, baseline.setting): baseline.accuracy for baseline in results.baselines
    }
    assert {method for method, _ in scored} == {"pruning", "svd", "clustering", "binarised"}
    assert scored["clustering", "6 bits"] == pytest.approx(results.teacher_accuracy, abs=0.01)
    assert scored["pruning", "95%"] < scored["pruning", "50%"]


def test_custom_factory_trials_share_only_the_teachers_graph(tmp_path):
    factory = tmp_path / "model.py"
    factory.write_text(
        "from dafl_core.models.architectures import LeNet5\nmake = lambda: LeNet5(1, 10)"
    )
    teacher = shutil.copy(BUNDLED_TEACHERS["mnist"].weights_path, tmp_path / "mine.safetensors")
    trials = dafl_core.sweep(teacher=teacher, arch=f"{factory}:make", seed=[0, 1], steps=2)
    factory.unlink()
    scores = [dafl_core.evaluate(trial, "mnist-sample") for trial in trials]
    assert scores[0].teacher_accuracy == scores[1].teacher_accuracy > 0.99
    assert scores[0].accuracy != scores[1].accuracy


def test_heat_map_scale_is_valid_when_all_cells_are_equal():
    (results,) = read_recorded_results(GRID)
    level = replace(results, scores=[replace(score, accuracy=0.98) for score in results.scores])
    cells = sweep_charts.create_grid_heatmap(level, None, Translator("en")).data[0]
    assert (cells.zmin, cells.zmax) == pytest.approx((0.9702, 0.98))


@pytest.mark.parametrize("kind", [GRID, *EXPERIMENTS])
def test_recorded_results_cover_every_trial_of_their_command(kind):
    assert read_recorded_results(kind)
    for results in read_recorded_results(kind):
        assert "/" not in results.command
        flags = vars(cli.create_parser().parse_args(shlex.split(results.command)[1:]))
        non_config_names = ("handler", "as_json", "strict", "out", "ray", "csv")
        sweep_config = SweepConfig.from_mapping(
            {name: flags[name] for name in flags if name not in non_config_names}
        )
        trials = sweep_config.create_trials(("statistics", "blocks"))
        assert [(trial.variant_name, trial.config.seed) for trial in trials] == [
            (score.row, score.seed) for score in results.scores
        ]
        assert len(sweep_config.seed) == (1 if results.teacher in PHOTOGRAPH_RUNS else 3)
        assert all(results.hardware)


def test_input_archive_holds_only_the_modules_that_a_factory_imports(tmp_path):
    (tmp_path / "blocks_of_mine").mkdir()
    (tmp_path / "blocks_of_mine/head.py").write_text("from torch.nn import Identity")
    (tmp_path / "model.py").write_text("from blocks_of_mine.head import Identity as make")
    (tmp_path / "passwords.py").write_text("KEY = 1")
    create_model(f"{tmp_path / 'model.py'}:make", 1, 10)
    content, _ = create_input_archive([RunConfig(arch=f"{tmp_path / 'model.py'}:make")])
    names = zipfile.ZipFile(io.BytesIO(content)).namelist()
    assert sorted(names) == ["0/blocks_of_mine/head.py", "0/model.py"]
