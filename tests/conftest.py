import gc

import numpy as np
import pytest

import dafl_core
from dafl_core.cli.parser import main
from dafl_core.config.bundled import get_sample_path
from dafl_core.jobs.process import GC_THRESHOLD
from dafl_core.onnx_graphs import latency
from dafl_core.pipeline import export_stage
from dafl_core.search import timing
from dafl_core.storage.store import RunStore
from tests.helpers.fast_exports import cache_exports


def pytest_configure():
    gc.set_threshold(GC_THRESHOLD)
    cache_exports()
    # No test asserts a speed, so none needs a precise timing.
    export_stage._FINAL_TIMING_SECONDS = timing._TIMING_SECONDS = 0
    latency._MIN_ROUND_COUNT = 2


@pytest.fixture(autouse=True)
def store_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("DAFL_HOME", str(tmp_path / "store"))
    return tmp_path / "store"


@pytest.fixture
def store(store_directory):
    return RunStore(store_directory)


@pytest.fixture
def invoke_cli(capsys):
    """Runs a command in this process, and returns its exit status, stdout and stderr."""

    def invoke(*arguments):
        exit_status = main(list(map(str, arguments)))
        return exit_status, *capsys.readouterr()

    return invoke


@pytest.fixture(scope="session")
def mnist_subset():
    """Every tenth digit of the bundled sample: 50 of each class."""
    with np.load(get_sample_path("mnist-sample")) as sample:
        return sample["images"][::10], sample["labels"][::10]


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory):
    """A real run, for tests that only read it."""
    directory = tmp_path_factory.mktemp("finished_run")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DAFL_HOME", str(directory))
        return RunStore(directory).open_run(dafl_core.distill(steps=120).folder)
