import json
import shutil

import pytest

from tests.helpers.paths import FORMAT_1_DIRECTORY, FORMAT_2_DIRECTORY


@pytest.fixture
def released_store(store_directory):
    """The default store, filled with the runs and the sweep that format 1's release wrote."""
    for name in ("runs", "sweeps"):
        shutil.copytree(FORMAT_1_DIRECTORY / name, store_directory / name)
    return store_directory


@pytest.fixture(scope="session")
def released_names():
    """The names of all releases."""
    first, second = (
        json.loads((directory / "released_names.json").read_bytes())
        for directory in (FORMAT_1_DIRECTORY, FORMAT_2_DIRECTORY)
    )
    return merge_names(first, second)


def merge_names(first, second):
    if isinstance(first, list):
        return [name for name in first if name not in second] + second
    return first | {
        key: merge_names(first.get(key, type(value)()), value) for key, value in second.items()
    }
