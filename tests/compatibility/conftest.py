import json
import shutil

import pytest

from tests.helpers.paths import FORMAT_1_DIRECTORY


@pytest.fixture
def released_store(store_directory):
    """The default store, filled with the runs and the sweep that format 1's release wrote."""
    for name in ("runs", "sweeps"):
        shutil.copytree(FORMAT_1_DIRECTORY / name, store_directory / name)
    return store_directory


@pytest.fixture(scope="session")
def released_names():
    return json.loads((FORMAT_1_DIRECTORY / "released_names.json").read_bytes())
