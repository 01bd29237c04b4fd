"""Times every command, API call and page on a small input, and on one ten times as large.

python -m benchmarks.scaling [CASE ...]
"""

import multiprocessing
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import dafl_core
from benchmarks.commands import measure_command
from benchmarks.dashboard import PAGE_MARKERS, measure_page_changes, measure_until_text
from dafl_core.config.run_config import RunConfig
from tests.helpers.browser import open_browser_page, serve_dashboard


@dataclass(frozen=True)
class Case:
    class_count: int = 10
    input_side: int = 32
    image_count: int = 2000
    step_count: int = 30
    stored_run_count: int = 50


CASES = {
    "small": Case(),
    "classes": Case(class_count=100),
    "pixels": Case(input_side=102),
    "images": Case(image_count=20_000),
    "steps": Case(step_count=300),
    "stored": Case(stored_run_count=500),
}
_FACTORY_SOURCE = """from torch import nn
def create_network():
    stages = [layer for sizes in ((3, 16), (16, 32), (32, 64)) for layer in (
        nn.Conv2d(*sizes, 3, 2, 1), nn.BatchNorm2d(sizes[1]), nn.ReLU())]
    head = nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(256, 128), nn.ReLU()
    return nn.Sequential(*stages, *head, nn.Linear(128, {class_count}))
"""


def write_inputs(case: Case) -> None:
    """A teacher with random weights, and noise that it labels itself: only the time matters."""
    import torch  # noqa: PLC0415 - a child's peak memory starts from its parent's

    from dafl_core.models.architectures import create_model  # noqa: PLC0415

    Path("model.py").write_text(_FACTORY_SOURCE.format(class_count=case.class_count))
    network = (
        create_model("model.py:create_network", 3, case.class_count).eval().requires_grad_(False)
    )
    torch.save(network.state_dict(), "teacher.pth")
    images = torch.randint(
        256, (case.image_count, 3, case.input_side, case.input_side), dtype=torch.uint8
    )
    labels = torch.cat([network(batch / 127.5 - 1).argmax(1) for batch in images.split(256)])
    np.savez("test.npz", images=images.numpy(), labels=labels.numpy())


def create_settings(case: Case) -> dict[str, Any]:
    teacher = {"teacher": "teacher.pth", "arch": "model.py:create_network", "mean": 0.5, "std": 0.5}
    shape = (3, case.input_side, case.input_side)
    return teacher | {"input_shape": shape, "eval": "test.npz", "steps": case.step_count}


def time_commands(case: Case, run: Path) -> dict[str, str]:
    flags = RunConfig.from_mapping(create_settings(case)).to_cli_arguments()
    durations = {"`distill`": measure_command("distill", *flags, "--out", run)}
    for index in range(case.stored_run_count - 1):
        shutil.copytree(run, run.with_name(f"0-{index}"), copy_function=os.link)
    commands: dict[str, list[Any]] = {
        "runs": [],
        "continue": [run, "--arch=model.py:create_network"],
        "evaluate": [run, "--data=test.npz"],
        "export": [run, "--onnx=student.onnx", "--samples=samples.npz"],
        "report": [run, "--html=report.html"],
        "sweep": [*flags, "--seed=0,1"],
        "experiment": ["compression", *flags, "--seed=0"],
    }
    return durations | {
        f"`{name}`": measure_command(name, *arguments) for name, arguments in commands.items()
    }


def time_calls(case: Case, run: Path) -> dict[str, str]:
    """Excludes import time: a warm-up run comes first."""
    settings = create_settings(case)
    dafl_core.distill(steps=1, eval="none")
    calls: dict[str, Callable[[], object]] = {
        "forecast": partial(dafl_core.forecast, **settings),
        "distill": partial(dafl_core.distill, **settings),
        "list_runs": dafl_core.list_runs,
        "resume": partial(dafl_core.resume, run, arch="model.py:create_network"),
        "evaluate": partial(dafl_core.evaluate, run, "test.npz"),
        "export": partial(dafl_core.export, run, onnx="student.onnx", samples="samples.npz"),
        "report": partial(dafl_core.report, run, "report.html"),
        "sweep": partial(dafl_core.sweep, seed=[1, 2], **settings),
        "experiment": partial(dafl_core.experiment, "compression", seed=1, **settings),
    }
    durations = {}
    for name, call in calls.items():
        start_time = time.perf_counter()
        call()
        durations[f"`{name}()`"] = f"{time.perf_counter() - start_time:.2f}"
    return durations


def time_pages(run: Path) -> dict[str, str]:
    """Times the second visit to each page."""
    with serve_dashboard(run.parents[1]) as base_url, open_browser_page() as page:
        measure_until_text(
            page, partial(page.goto, f"{base_url}/?run={run.name}"), PAGE_MARKERS["Overview"]
        )
        measure_page_changes(page, tuple(PAGE_MARKERS), 1)
        page.wait_for_timeout(4000)  # for the preloaded worker to finish its imports
        seconds = measure_page_changes(page, tuple(PAGE_MARKERS), 1)
    return {title: f"{value:.2f}" for title, value in zip(PAGE_MARKERS, seconds, strict=True)}


def main() -> None:
    columns: dict[str, dict[str, str]] = {}
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])
    create_process_pool = partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"))
    for name in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as store_directory, chdir(store_directory):
            os.environ["DAFL_HOME"], run = store_directory, Path(store_directory, "runs", "first")
            with create_process_pool() as pool:
                pool.submit(write_inputs, CASES[name]).result()
            columns[name] = time_commands(CASES[name], run)
            with create_process_pool() as pool:
                columns[name] |= pool.submit(time_calls, CASES[name], run).result()
            columns[name] |= time_pages(run)
        print(name, columns[name], file=sys.stderr, flush=True)
    print(f"| seconds (peak MB) | {' | '.join(columns)} |\n|---|{'---|' * len(columns)}")
    for row in next(iter(columns.values())):
        print(f"| {row} | {' | '.join(column[row] for column in columns.values())} |")


if __name__ == "__main__":
    main()
