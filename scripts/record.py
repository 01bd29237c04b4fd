"""Makes the recorded results that the dashboard ships with.

python -m scripts.record runs          # the Overview's run and its noise baseline
python -m scripts.record cifar10       # or cifar100: that teacher's run; up to half an hour
python -m scripts.record grid          # the α × β heat map; about a quarter of an hour
python -m scripts.record previews      # the Distil page's previews of the generator
python -m scripts.record experiments   # the tables and ablations; about an hour and a quarter

It reads MNIST, FashionMNIST, USPS and CIFAR from paths of those names in the working directory, or
downloads them. Sweeps are kept in the store, so an interrupted recording resumes.
"""

import shutil
import sys
from collections.abc import Callable
from copy import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import asdict

import dafl_core
from dafl_core.cli.console import format_sweep_results
from dafl_core.cli.progress import SweepProgress
from dafl_core.config.bundled import BUNDLED_TEACHERS
from dafl_core.config.run_config import RunConfig
from dafl_core.config.sweep_config import SweepConfig
from dafl_core.data.downloads import get_missing_test_set
from dafl_core.jobs.sweep_job import execute_sweep
from dafl_core.pipeline.calibration_images import synthesize_calibration_images
from dafl_core.storage.arrays import (
    ImageSplits,
    LayerComparison,
    NewestSnapshot,
    Predictions,
    RepresentationAnalysis,
    Samples,
    Snapshot,
    delete_arrays,
    read_arrays,
    write_arrays,
)
from dafl_core.storage.previews import PREVIEWS_DIRECTORY
from dafl_core.storage.run import DEMO_NOISE_RUN, DEMO_RUN, PHOTOGRAPH_RUNS, ModelFile, Run
from dafl_core.storage.run_summary import RunSummary
from dafl_core.storage.schema import State, encode_json
from dafl_core.storage.store import get_default_store
from dafl_core.storage.sweep_results import (
    RECORDED_RESULTS_DIRECTORY,
    SweepResults,
    collect_sweep_results,
)
from dafl_core.teachers.loading import load_teacher
from scripts.preview_grid import compute_preview_grid

ALPHAS, BETAS, ONEHOTS, SEEDS = (0, 0.1, 1, 10), (0, 1, 5, 20), (0, 1), (0, 1, 2)
GRID_STEPS = 600
PHOTOGRAPH_SECONDS = {"cifar10": 900, "cifar100": 1800}
SPLIT_UPDATE_COUNT, SPLIT_SIZE = 160, 96
# What a recording of photographs keeps.
EVENT_COUNT, SAMPLE_COUNT, GALLERY_SIZE, MAX_EXAMPLE_COUNT = 8, 128, 3, 200
PREVIEW_UPDATE_COUNTS = {"dafl": 70, "fast": 40}
_MNIST = {"eval": "MNIST"}
_FASHION = {"teacher": "fashion", "eval": "FashionMNIST"}
_COMPARISON = _MNIST | {"kind": "comparison", "train": "MNIST", "proxy": "USPS"}
_CIFAR = {"kind": "comparison", "student": "resnet20", "seconds": 60, "seed": 0}
EXPERIMENTS: list[dict[str, Any]] = [
    _COMPARISON | {"teacher": "mnist-paper", "seconds": 20},
    _COMPARISON,
    _COMPARISON | {"teacher": "mnist-hinton"},
    _CIFAR | {"teacher": "cifar10", "train": "CIFAR10", "eval": "CIFAR10", "proxy": "CIFAR100"},
    _CIFAR | {"teacher": "cifar100", "train": "CIFAR100", "eval": "CIFAR100", "proxy": "CIFAR10"},
    _MNIST | {"kind": "losses", "seconds": 20},
    _MNIST | {"kind": "ingredients"},
    _FASHION | {"kind": "ingredients"},
    _MNIST | {"kind": "compression"},
    _MNIST | {"kind": "compression", "teacher": "mnist-hinton"},
    _FASHION | {"kind": "compression"},
]


def install_recording(summary: RunSummary, run: Run) -> None:
    shutil.rmtree(run.directory, ignore_errors=True)
    shutil.move(summary.folder, run.directory)
    run.unregister_worker()


def record_photograph_run(teacher: str) -> None:
    """The run sees no real image, so it stores none. It is scored afterwards."""
    run, directory = PHOTOGRAPH_RUNS[teacher], get_default_store().downloads_directory
    if not get_missing_test_set(RunConfig(teacher=teacher), directory):
        sys.exit("The run would use the downloaded test set. Set DAFL_HOME to an empty directory.")
    splits = synthesize_calibration_images(
        *load_teacher(RunConfig(teacher=teacher)), SPLIT_UPDATE_COUNT
    )
    arrays = {name: a[:SPLIT_SIZE] if a.ndim else a for name, a in asdict(splits).items()}
    np.savez_compressed(BUNDLED_TEACHERS[teacher].image_splits_path, **arrays)
    summary = dafl_core.distill(
        teacher=teacher,
        name=teacher,
        student="resnet20",
        init="scratch",
        seconds=PHOTOGRAPH_SECONDS[teacher],
    )
    print(summary, dafl_core.evaluate(summary, teacher.upper()), flush=True)
    dafl_core.deploy(summary)
    install_recording(summary, run)
    delete_arrays(run, Predictions)  # it holds test images
    shrink_recording(run)


def shrink_recording(run: Run) -> None:
    """Photographs hardly compress, so the package keeps fewer of them, and no derived file."""
    for model_file in set(ModelFile) - {ModelFile.STUDENT_WEIGHTS}:
        (run.directory / model_file).unlink(missing_ok=True)
    delete_arrays(run, ImageSplits)
    delete_arrays(run, NewestSnapshot)
    samples, analysis = read_arrays(run, Samples), read_arrays(run, RepresentationAnalysis)
    write_arrays(run, Samples(**{name: a[:SAMPLE_COUNT] for name, a in asdict(samples).items()}))
    gallery = slice(GALLERY_SIZE)
    images, logits = analysis.gallery_images[gallery], analysis.gallery_logits[:, gallery]
    write_arrays(run, replace(analysis, gallery_images=images, gallery_logits=logits))
    for index in range(len(analysis.layer_names)):
        layer = read_arrays(run, LayerComparison, index)
        maps = {name: getattr(layer, name)[gallery] for name in ("teacher_maps", "student_maps")}
        write_arrays(run, replace(layer, **maps), index)
    events = run.read_events()
    indices = np.unique(np.linspace(0, len(events) - 1, EVENT_COUNT).round())
    kept = [(events[index], read_arrays(run, Snapshot, index)) for index in indices.astype(int)]
    for path in [run.directory / "events.jsonl", *(run.directory / "snapshots").iterdir()]:
        path.unlink()
    for index, (event, snapshot) in enumerate(kept):
        count = MAX_EXAMPLE_COUNT // len(snapshot.classes)
        examples, confidence = snapshot.examples[:, :count], snapshot.confidence[:, :count]
        write_arrays(run, replace(snapshot, examples=examples, confidence=confidence), index)
        run.append_event(event)


def record_runs() -> None:
    for run, recipe in ((DEMO_RUN, "fast"), (DEMO_NOISE_RUN, "noise")):
        summary = dafl_core.distill(recipe=recipe, init="inherit")
        print(summary)
        # In the store, because a recorded run is read-only.
        dafl_core.deploy(summary)
        install_recording(summary, run)
    # Noise does not compress, so its samples would add 4 MB to the package.
    delete_arrays(DEMO_NOISE_RUN, Samples)


def record_sweep(values: dict[str, Any]) -> SweepResults:
    """Writes the results into the package, without run IDs and without local paths."""
    sweep = execute_sweep(get_default_store(), SweepConfig.from_mapping(values), SweepProgress())
    results = collect_sweep_results(sweep)
    print(format_sweep_results(sweep, results), flush=True)
    if results is None or sweep.status.state != State.FINISHED:
        sys.exit(sweep.status.message)
    command = results.command
    for source in filter(None, map(values.get, ("eval", "train", "proxy"))):
        command = command.replace(f"={Path(source).resolve()}", f"={source}")
    portable_results = replace(
        results,
        command=command,
        eval_name=f"{values['eval']} test" if "eval" in values else results.eval_name,
        scores=[replace(trial, run=None) for trial in results.scores],
    )
    path = RECORDED_RESULTS_DIRECTORY / f"{results.kind}-{results.teacher}.json"
    path.write_text(encode_json(portable_results) + "\n", encoding="utf-8")
    return results


def record_experiments() -> None:
    for values in EXPERIMENTS:
        record_sweep(values)


def record_grid() -> None:
    axes = {"alpha": ALPHAS, "beta": BETAS, "seed": SEEDS}
    record_sweep({"recipe": "dafl", "steps": GRID_STEPS, **axes})


def record_previews() -> None:
    gray_teachers = [name for name in BUNDLED_TEACHERS if name not in PHOTOGRAPH_RUNS]
    for teacher, (recipe, update_count) in product(gray_teachers, PREVIEW_UPDATE_COUNTS.items()):
        grid = compute_preview_grid(
            RunConfig(teacher=teacher, recipe=recipe, device="cpu"),
            alphas=ALPHAS,
            betas=BETAS,
            onehots=ONEHOTS,
            update_count=update_count,
        )
        np.savez_compressed(path := PREVIEWS_DIRECTORY / f"{recipe}-{teacher}.npz", **vars(grid))
        print(path, flush=True)


COMMANDS: dict[str, Callable[[], None]] = {
    "runs": record_runs,
    **{name: partial(record_photograph_run, name) for name in PHOTOGRAPH_RUNS},
    "grid": record_grid,
    "previews": record_previews,
    "experiments": record_experiments,
}

if __name__ == "__main__":
    COMMANDS[sys.argv[1]]()
