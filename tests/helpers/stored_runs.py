"""Stored runs for page tests, copied from the recorded one so that nothing is trained."""

import shutil

from dafl_core.storage.run import DEMO_RUN, Run


def copy_recorded_run(store, index=0, **settings):
    """Copies have equal settings and creation times unless `settings` override them."""
    directory = store.runs_directory / f"20270101-120000-{index:04x}"
    shutil.copytree(DEMO_RUN.directory, directory)
    record = Run(directory).read_json("config.json", dict)
    record["settings"] |= settings
    Run(directory).write_json("config.json", record)
    return Run(directory)
